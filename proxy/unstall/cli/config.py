"""`unstall config`"""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, NamedTuple

import typer

from unstall.cli.options import with_settings
from unstall.settings.model import SPECS, Group, Settings
from unstall.settings.show import show
from unstall.text import scrub


class Row(NamedTuple):
    name: str
    value: str
    source: str


def register(app: typer.Typer) -> None:
    app.command()(config)


@with_settings(*Group)
def config(settings: Settings, as_json: Annotated[bool, typer.Option("--json", help="Print a list.")] = False) -> None:
    """Print the settings in force, and where each came from."""
    rows = list(_rows(settings))
    if as_json:
        print(json.dumps([row._asdict() for row in rows], indent=2))
        return
    width = max(len(row.name) for row in rows)
    for row in rows:
        print(f"{row.name:{width}}  {scrub(row.value) or '-':28}  {scrub(row.source)}")


def _rows(settings: Settings) -> Iterator[Row]:
    for name in SPECS:
        yield Row(name, show(name, getattr(settings, name)), settings.sources.get(name, "default"))
    for override in settings.overrides:
        limits = " ".join(f"{name}={value:g}s" for name, value in asdict(override.timeouts).items() if value)
        yield Row("override", f"host={override.host} model={override.model} {limits}", str(settings.config_file))
    for client in settings.clients:
        yield Row(
            "client", " ".join(f"{key}={value}" for key, value in asdict(client).items()), str(settings.config_file)
        )
