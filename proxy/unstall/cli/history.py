"""`unstall history`"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from unstall.cli.options import with_settings
from unstall.cli.table import Column, Json, Watch, clock, seconds, show
from unstall.errors import SetupError
from unstall.settings.model import Settings

if TYPE_CHECKING:
    from unstall.report.history.query import Query
    from unstall.report.history.rows import StoredRequest
    from unstall.report.history.summary import Summary

_COLOURS = {"rescued": "green", "aborted": "red", "provider_error": "red", "cancelled": "dim"}


def _notes(entry: "StoredRequest") -> str:
    notes = (
        entry.drill and "drill",
        entry.side and "side request",
        entry.previous_model and f"model changed from {entry.previous_model}",
    )
    return ", ".join(note for note in notes if note)


_ENTRIES: list[Column["StoredRequest"]] = [
    Column("ENDED", lambda entry: clock(entry.at)),
    Column("ID", lambda entry: entry.id),
    Column("AGENT", lambda entry: entry.agent),
    Column("PROVIDER", lambda entry: entry.provider),
    Column("MODEL", lambda entry: entry.model),
    Column("OUTCOME", lambda entry: entry.outcome, colour=lambda entry: _COLOURS.get(entry.outcome)),
    Column("CAUSE", lambda entry: entry.category if entry.outcome == "provider_error" else entry.kind),
    Column("TOOK", lambda entry: seconds(entry.duration_seconds), right=True),
    Column("GAP", lambda entry: seconds(entry.healthy_gap_seconds), right=True),
    Column("IN", lambda entry: entry.input_tokens, right=True),
    Column("OUT", lambda entry: entry.output_tokens, right=True),
    Column("NOTE", _notes, optional=True),
]


def _exact(gap: float | None) -> str | None:
    """In seconds however long, as limits are chosen from it."""
    return None if gap is None else f"{gap:.1f}s"


_SUMMARIES: list[Column["Summary"]] = [
    Column("PROVIDER", lambda row: row.provider),
    Column("MODEL", lambda row: row.model),
    Column("REQUESTS", lambda row: row.requests, right=True),
    Column("STALLED", lambda row: row.stalled, right=True),
    Column("RESCUED", lambda row: row.rescued, right=True),
    Column("STALL RATE", lambda row: f"{row.stall_rate:.2%}", right=True),
    Column("GAP P50", lambda row: _exact(row.gap_p50_seconds), right=True),
    Column("GAP P99", lambda row: _exact(row.gap_p99_seconds), right=True),
    Column("GAP MAX", lambda row: _exact(row.gap_max_seconds), right=True),
]


def register(app: typer.Typer) -> None:
    app.command()(history)


@with_settings("home", "admin", "admin_token")
def history(
    settings: Settings,
    since: Annotated[str | None, typer.Option(metavar="WHEN", help="An age such as 2h, or an ISO time.")] = None,
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="Likewise.")] = None,
    provider: Annotated[str | None, typer.Option(metavar="NAME", help="Only this provider.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only this model.")] = None,
    outcome: Annotated[
        str | None, typer.Option(metavar="NAME", help="ok, rescued, aborted, provider_error or cancelled.")
    ] = None,
    stalled: Annotated[bool, typer.Option("--stalled", help="Only requests that stalled.")] = False,
    limit: Annotated[str, typer.Option(metavar="N", help="The most requests to list.")] = "50",
    summary: Annotated[bool, typer.Option("--summary", help="Stall rates and healthy gaps by model.")] = False,
    as_json: Json = False,
    watch: Watch = False,
) -> None:
    """Show finished requests, or a summary to choose limits by."""
    flags = {"since": since, "until": until, "provider": provider, "model": model, "outcome": outcome, "limit": limit}
    given = {name: value for name, value in flags.items() if value is not None}
    given |= {"stalled": str(stalled), "summary": str(summary)}
    _parse(given)
    columns: list[Column[Any]] = _SUMMARIES if summary else _ENTRIES
    show(lambda: _fetch(settings, given), columns, as_json=as_json, watch=watch, empty="No request matches.")


def _parse(given: Mapping[str, str]) -> "Query":
    from unstall.report.history.query import parse

    try:
        return parse(given)
    except ValueError as error:
        raise SetupError(f"--{error}") from None


def _fetch(settings: Settings, given: Mapping[str, str]) -> "list[StoredRequest] | list[Summary]":
    """The database outlives the proxies, so it is read directly unless `--admin` names one."""
    from urllib.parse import urlencode

    from unstall.admin import client
    from unstall.report.database import Database
    from unstall.report.history import query, rows, summary, table

    asked = _parse(given)
    if client.by_flag(settings):
        route = f"/api/history?{urlencode(given, errors='backslashreplace')}"
        if asked.summary:
            return client.gather(settings, route, summary.Summary)
        return client.gather(settings, route, rows.StoredRequest)
    database = Database(settings.home)
    if not database.exists():
        return []
    with database.connect(table.SCHEMA) as connection:
        if asked.summary:
            return summary.summarise(connection, asked)
        return query.latest(connection, asked)
