"""`unstall flows`"""

from typing import TYPE_CHECKING

import typer

from unstall.cli.options import with_settings
from unstall.cli.table import Column, Json, Watch, seconds, show
from unstall.report.text import duration, size
from unstall.settings.model import Settings

if TYPE_CHECKING:
    from unstall.records.views import Flow


def register(app: typer.Typer) -> None:
    app.command()(flows)


@with_settings("home", "admin", "admin_token")
def flows(settings: Settings, as_json: Json = False, watch: Watch = False) -> None:
    """Show open requests and tunnels, the longest silence first."""
    from unstall.admin import client
    from unstall.records.views import Flow

    def fetch() -> list[Flow]:
        found = client.gather(settings, "/api/flows", Flow)
        return sorted(found, key=lambda flow: (flow.phase == "tunnel", -flow.silent_seconds))

    columns: list[Column[Flow]] = [
        Column("ID", lambda flow: flow.id, colour=lambda _: "bold"),
        Column("AGENT", lambda flow: flow.agent),
        Column("PROVIDER", lambda flow: flow.host if flow.phase == "tunnel" else flow.provider),
        Column("MODEL", lambda flow: flow.model),
        Column("PHASE", lambda flow: flow.phase),
        Column("ATTEMPT", lambda flow: flow.attempt, right=True),
        Column("BYTES", lambda flow: size(flow.bytes), right=True),
        Column("SILENT", lambda flow: duration(flow.silent_seconds), right=True, colour=_urgency),
        Column("PROGRESS", lambda flow: seconds(flow.since_progress_seconds), right=True),
        Column("DEADLINE", _deadline, colour=_urgency),
    ]
    show(
        fetch,
        columns,
        as_json=as_json,
        watch=watch,
        empty=lambda: "No request is open." if client.targets(settings) else client.nothing_running(settings),
        note=_note,
    )


def _deadline(flow: "Flow") -> str | None:
    return f"{flow.deadline.kind} in {duration(flow.deadline.remaining_seconds)}" if flow.deadline else None


def _urgency(flow: "Flow") -> str | None:
    late = flow.deadline and flow.deadline.remaining_seconds < flow.deadline.limit_seconds / 2
    return "yellow" if late else None


def _note(flow: "Flow") -> str:
    parts = [flow.diagnosis]
    if tcp := flow.tcp:
        parts.append(
            f"TCP sent {duration(tcp.last_send_seconds)} ago, received {duration(tcp.last_receive_seconds)} ago, "
            f"{tcp.unacked} unacknowledged, {tcp.probes} probes"
        )
    if flow.guard_flag and flow.guard_flag not in flow.diagnosis:
        parts.append(f"guard it with {flow.guard_flag}")
    return "; ".join(filter(None, parts))
