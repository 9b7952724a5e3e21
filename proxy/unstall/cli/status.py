"""`unstall status`"""

import typer

from unstall.cli.options import with_settings
from unstall.cli.table import Column, Json, Watch, ago, show
from unstall.settings.model import Settings

_COLOURS = {"failed": "red", "retrying": "yellow", "quiet": "yellow", "working": "green", "idle": "dim"}


def register(app: typer.Typer) -> None:
    app.command()(status)


@with_settings("home", "admin", "admin_token")
def status(settings: Settings, as_json: Json = False, watch: Watch = False) -> None:
    """Show each agent's state, with those that need attention first."""
    from unstall.admin import client
    from unstall.report.status import AgentRow, by_attention

    def changed(row: AgentRow) -> str | None:
        if row.model_changed_at is None:
            return None
        return f"model changed from {row.previous_model}, {ago(row.model_changed_at)} ago"

    columns: list[Column[AgentRow]] = [
        Column("AGENT", lambda row: row.agent),
        Column("SESSION", lambda row: row.session),
        Column("PARENT", lambda row: _short(row.parent), optional=True),
        Column("STATE", lambda row: row.state, colour=lambda row: _COLOURS[row.state]),
        Column("CATEGORY", lambda row: row.category, colour=lambda row: row.category and "red"),
        Column("FOR", lambda row: ago(row.since), right=True),
        Column("PROVIDER", lambda row: row.provider),
        Column("MODEL", lambda row: row.model),
        Column("UNDELIVERED", lambda row: row.undelivered or None, right=True, colour=lambda _: "red", optional=True),
    ]
    show(
        lambda: sorted(client.gather(settings, "/api/status", AgentRow), key=by_attention),
        columns,
        as_json=as_json,
        watch=watch,
        empty=lambda: (
            "No agent has sent a request yet." if client.targets(settings) else client.nothing_running(settings)
        ),
        note=changed,
        footer=lambda: "\n".join(f"Page: http://{target.address}/" for target in client.targets(settings)),
    )


def _short(parent: str | None) -> str | None:
    """The parent's own row has the whole id."""
    return f"{parent[:13]}..." if parent and len(parent) > 16 else parent
