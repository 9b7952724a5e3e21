"""`unstall doctor`"""

import os
from pathlib import Path

import typer

from unstall.cli.options import with_settings
from unstall.cli.table import Column, Json, show
from unstall.settings.model import Group, Settings

_COLOURS = {"ok": "green", "note": "dim", "warn": "yellow", "fail": "red"}


def register(app: typer.Typer) -> None:
    app.command()(doctor)


@with_settings(Group.FILES, Group.LISTENERS, Group.ROUTING, "keepalive", "hold")
def doctor(settings: Settings, as_json: Json = False) -> None:
    """Check the set-up and give a fix for each finding. It contacts no provider, and exits 1 on a failure."""
    from unstall.doctor.checks import examine
    from unstall.doctor.finding import Finding, Level

    findings = examine(settings, os.environ, Path.cwd())
    columns: list[Column[Finding]] = [
        Column("RESULT", lambda finding: finding.level, colour=lambda finding: _COLOURS[finding.level]),
        Column("CHECK", lambda finding: finding.check),
        Column("FINDING", lambda finding: finding.message),
    ]
    show(lambda: findings, columns, as_json=as_json, watch=False, note=lambda each: each.fix and f"fix: {each.fix}")
    if any(finding.level is Level.FAIL for finding in findings):
        raise typer.Exit(1)
