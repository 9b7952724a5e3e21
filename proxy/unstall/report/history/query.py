"""Read the history: the latest requests, or a summary for each provider and model."""

import math
import sqlite3
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from msgspec import Struct

from unstall.records.vocabulary import Outcome
from unstall.report.history.table import COLUMNS, Entry, from_row
from unstall.report.text import encodable
from unstall.settings import values

MAX_LIMIT = 10_000


class Query(Struct, frozen=True, kw_only=True):
    since: float | None = None
    until: float | None = None
    provider: str | None = None
    model: str | None = None
    outcome: str | None = None
    stalled: bool = False
    limit: int = 50
    summary: bool = False


class Summary(Struct, frozen=True, kw_only=True):
    """Drills are left out. The gaps are each whole answer's longest silence."""

    provider: str
    model: str | None
    requests: int
    stalled: int
    rescued: int
    stall_rate: float
    gap_p50_seconds: float | None
    gap_p99_seconds: float | None
    gap_max_seconds: float | None


def _moment(text: str) -> float:
    try:
        return time.time() - values.duration_or_zero(text)
    except ValueError:
        try:
            return datetime.fromisoformat(text).timestamp()
        except (ValueError, OverflowError):
            raise ValueError("use an age such as 90m or 7d, or a time such as 2026-03-01T09:00") from None


def _limit(text: str) -> int:
    if (limit := values.positive_count(text)) > MAX_LIMIT:
        raise ValueError(f"use at most {MAX_LIMIT}")
    return limit


_PARSERS: Mapping[str, Callable[[str], Any]] = {
    "since": _moment,
    "until": _moment,
    "provider": encodable,
    "model": encodable,
    "outcome": values.one_of(*Outcome),
    "stalled": values.switch,
    "limit": _limit,
    "summary": values.switch,
}


def parse(given: Mapping[str, str]) -> Query:
    """From flags or a query string. The ValueError starts with the name of what is wrong."""
    parsed = {}
    for name, text in given.items():
        if name not in _PARSERS:
            raise ValueError(f"{name!r} is no filter; use {', '.join(_PARSERS)}")
        try:
            parsed[name] = _PARSERS[name](text)
        except ValueError as error:
            raise ValueError(f"{name}: {text!r} is wrong; {error}") from None
    return Query(**parsed)


def answer(connection: sqlite3.Connection, query: Query) -> list[Entry] | list[Summary]:
    return summarise(connection, query) if query.summary else latest(connection, query)


def latest(connection: sqlite3.Connection, query: Query) -> list[Entry]:
    """Newest first."""
    where, arguments = _where(query)
    index = "history_stalled" if query.stalled else "history_by_time"
    select = f"SELECT {COLUMNS} FROM history INDEXED BY {index} WHERE {where} ORDER BY at DESC, seq DESC LIMIT ?"
    return [from_row(row) for row in connection.execute(select, (*arguments, query.limit))]


def summarise(connection: sqlite3.Connection, query: Query) -> list[Summary]:
    """The busiest first. Percentiles are exact, by nearest rank."""
    where, arguments = _where(query)
    source = f"FROM history INDEXED BY history_gaps WHERE {where} AND NOT drill"

    def gap(provider: str, model: str | None, count: int, fraction: float) -> float | None:
        if not count:
            return None
        select = (
            f"SELECT healthy_gap_seconds {source} AND provider = ? AND model IS ? AND healthy_gap_seconds NOT NULL "
            "ORDER BY healthy_gap_seconds DESC LIMIT 1 OFFSET ?"
        )
        longer = count - math.ceil(count * fraction)
        return float(connection.execute(select, (*arguments, provider, model, longer)).fetchone()[0])

    # One snapshot, or a write between two queries would shift the ranks.
    connection.execute("BEGIN")
    with connection:
        groups = connection.execute(
            "SELECT provider, model, count(*), sum(stalls > 0), sum(outcome = 'rescued'), count(healthy_gap_seconds) "
            f"{source} GROUP BY provider, model ORDER BY count(*) DESC, provider, model",
            arguments,
        ).fetchall()
        return [
            Summary(
                provider=provider,
                model=model,
                requests=requests,
                stalled=stalled,
                rescued=rescued,
                stall_rate=stalled / requests,
                gap_p50_seconds=gap(provider, model, whole, 0.5),
                gap_p99_seconds=gap(provider, model, whole, 0.99),
                gap_max_seconds=gap(provider, model, whole, 1),
            )
            for provider, model, requests, stalled, rescued, whole in groups
        ]


def _where(query: Query) -> tuple[str, list[object]]:
    tests = {
        "at >= ?": query.since,
        "at <= ?": query.until,
        "provider = ?": query.provider,
        "model = ?": query.model,
        "outcome = ?": query.outcome,
    }
    given = {test: value for test, value in tests.items() if value is not None}
    return " AND ".join(["stalls > 0" if query.stalled else "TRUE", *given]), list(given.values())
