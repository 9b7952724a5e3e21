"""The stored form of a finished request."""

import json
import math
import sqlite3
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from msgspec import Struct

from unstall.records.lifecycle import Finished, Step
from unstall.records.vocabulary import Outcome
from unstall.report.database import Schema
from unstall.report.text import encodable

SCHEMA = Schema(
    "history",
    (
        (
            """CREATE TABLE history (
                seq INTEGER PRIMARY KEY, id TEXT NOT NULL, at REAL NOT NULL,
                agent TEXT NOT NULL, session TEXT, parent TEXT,
                provider TEXT NOT NULL, host TEXT NOT NULL, dialect TEXT NOT NULL, model TEXT,
                outcome TEXT NOT NULL, category TEXT, kind TEXT, stalls INTEGER NOT NULL, attempts INTEGER NOT NULL,
                status INTEGER, error_code TEXT, provider_request_id TEXT,
                input_tokens INTEGER, output_tokens INTEGER, bytes INTEGER NOT NULL,
                duration_seconds REAL NOT NULL, first_content_seconds REAL, healthy_gap_seconds REAL,
                side INTEGER NOT NULL, drill INTEGER NOT NULL, previous_model TEXT, timeline TEXT NOT NULL
            )""",
            "CREATE INDEX history_by_time ON history (at)",
            "CREATE INDEX history_stalled ON history (at) WHERE stalls > 0",
            # It holds all that the summary reads, with each model's gaps in order, so nothing is sorted.
            "CREATE INDEX history_gaps ON history (provider, model, healthy_gap_seconds, at, outcome, stalls, drill)",
        ),
    ),
)
_SAME_MOMENT_SECONDS = 0.01
_LARGEST_INTEGER = (1 << 63) - 1


class Point(Struct, frozen=True):
    seconds: float
    what: str


class Entry(Struct, frozen=True, kw_only=True):
    """The fields are the table's columns."""

    id: str
    at: float
    agent: str
    session: str | None
    parent: str | None
    provider: str
    host: str
    dialect: str
    model: str | None
    outcome: str
    category: str | None
    kind: str | None
    stalls: int
    attempts: int
    status: int | None
    error_code: str | None
    provider_request_id: str | None
    input_tokens: int | None
    output_tokens: int | None
    bytes: int
    duration_seconds: float
    first_content_seconds: float | None
    healthy_gap_seconds: float | None
    """The longest silence, if the answer arrived whole."""
    side: bool
    drill: bool
    previous_model: str | None
    """Set on the request that changed its conversation's model."""
    timeline: tuple[Point, ...]


COLUMNS = ", ".join(Entry.__struct_fields__)


def entry(
    finished: Finished, *, side: bool = False, previous_model: str | None = None, silences: Sequence[float] = ()
) -> Entry:
    """`silences` has the length of the silence before each verdict."""
    request = finished.request
    whole = finished.outcome in (Outcome.OK, Outcome.RESCUED)
    return Entry(
        id=request.id,
        at=finished.at,
        agent=request.agent,
        session=request.session,
        parent=request.parent,
        provider=request.provider,
        host=request.host,
        dialect=request.dialect,
        model=request.model,
        outcome=finished.outcome,
        category=finished.category,
        kind=finished.kind,
        stalls=finished.stalls,
        attempts=finished.attempts,
        status=finished.status,
        error_code=finished.error_code,
        provider_request_id=finished.provider_request_id,
        input_tokens=finished.input_tokens,
        output_tokens=finished.output_tokens,
        bytes=finished.bytes,
        duration_seconds=finished.duration_seconds,
        first_content_seconds=finished.first_content_seconds,
        healthy_gap_seconds=finished.max_gap_seconds if whole else None,
        side=side,
        drill=request.drill,
        previous_model=previous_model,
        timeline=tuple(_timeline(finished.timeline, iter(silences))),
    )


def _timeline(steps: Iterable[Step], silences: Iterator[float]) -> Iterator[Point]:
    """Add where each stall began, since a verdict comes long after the last byte."""
    previous = 0.0
    for step in steps:
        if step.what.startswith("stall:") and previous < (began := step.seconds - next(silences, math.inf)):
            yield Point(round(began, 3), "last_byte")
        yield Point(round(step.seconds, 3), step.what)
        previous = step.seconds + _SAME_MOMENT_SECONDS


def insert(connection: sqlite3.Connection, entries: Iterable[Entry]) -> None:
    marks = ", ".join("?" * len(Entry.__struct_fields__))
    rows = ([_storable(value) for value in msgspec.structs.astuple(each)] for each in entries)
    connection.executemany(f"INSERT INTO history ({COLUMNS}) VALUES ({marks})", rows)


def prune(connection: sqlite3.Connection, *, before: float, keep: int, most: int) -> None:
    """Delete at most `most` rows for each limit, so that a lowered limit never holds the lock for long."""
    delete = "DELETE FROM history WHERE seq IN (SELECT seq FROM history WHERE {} LIMIT ?)"
    connection.execute(delete.format("at < ?"), (before, most))
    connection.execute(delete.format("seq <= (SELECT max(seq) FROM history) - ?"), (keep, most))


def from_row(row: Sequence[object]) -> Entry:
    fields = dict(zip(Entry.__struct_fields__, row, strict=True))
    timeline = [{"seconds": seconds, "what": what} for seconds, what in json.loads(str(fields["timeline"]))]
    return msgspec.convert(fields | {"timeline": timeline}, Entry, strict=False)


def _storable(value: object) -> object:
    """Nothing from the wire may make a whole batch fail."""
    if isinstance(value, str):
        return encodable(value)
    if isinstance(value, float):
        return round(value, 3)
    if isinstance(value, tuple):
        return msgspec.json.encode([(point.seconds, point.what) for point in value]).decode()
    if isinstance(value, int) and abs(value) > _LARGEST_INTEGER:
        return None
    return value
