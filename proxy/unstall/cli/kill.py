"""`unstall kill`"""

import sys
from typing import Annotated

import typer

from unstall.cli.options import with_settings
from unstall.errors import SetupError
from unstall.settings.model import Settings


def register(app: typer.Typer) -> None:
    app.command()(kill)


@with_settings("home", "admin", "admin_token")
def kill(
    settings: Settings, flow_id: Annotated[str, typer.Argument(metavar="ID", help="An id from `unstall flows`.")]
) -> None:
    """Treat one flow as stalled now. It is replayed, or ended so that its client retries."""
    from unstall.admin import client

    if not (flow_id.isascii() and flow_id.replace("-", "").isalnum()):
        raise SetupError(f"{flow_id!r} is no flow id; take one from `unstall flows`")
    if not (targets := client.targets(settings)):
        raise SetupError(client.nothing_running(settings))
    problems = []
    for target in targets:
        try:
            status, body = target.call("POST", f"/api/flows/{flow_id}/kill")
        except SetupError as problem:
            problems.append(problem)
            continue
        if body == {"killed": flow_id}:
            print(f"Flow {flow_id} is now treated as stalled.")
            return
        if status != 404:
            problems.append(target.unexpected(body))
    if problems:
        raise problems[0]
    print(f"unstall: no open flow has the id {flow_id}; see `unstall flows`", file=sys.stderr)
    raise typer.Exit(1)
