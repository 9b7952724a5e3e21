"""The newest gaps of each host, model and wait, from which the thresholds for hedges are learned.

Each attempt keeps its own gaps too. These copies, one row for each key, make loading them as quick in a history of a
million requests as in one of a thousand.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable

import msgspec

from unstall.guard.shared.waits import MAX_KEYS, MAX_SAMPLES
from unstall.records.views import Sample, WaitKey
from unstall.records.vocabulary import Wait
from unstall.report.history.rows import StoredAttempt
from unstall.text import scrub

_SAMPLES = msgspec.json.Decoder(list[Sample])


def add(connection: sqlite3.Connection, attempts: Iterable[StoredAttempt], now: float) -> None:
    new: dict[WaitKey, list[Sample]] = defaultdict(list)
    providers = {}
    for attempt in attempts:
        for gap in attempt.gaps:
            key = WaitKey(scrub(attempt.host), attempt.port, scrub(attempt.model or ""), Wait(gap.wait))
            new[key].append(Sample(gap.seconds, gap.cut_short))
            providers[key] = scrub(attempt.provider)

    for key, samples in new.items():
        known = _select(connection, "(host, port, model, wait) = (?, ?, ?, ?)", *key).get(key, [])
        newest = (known + samples)[-MAX_SAMPLES:]
        # The row gets a new `seq`, so that column says which keys were used last.
        connection.execute(
            "REPLACE INTO recent_gaps (at, provider, host, port, model, wait, samples) VALUES (?, ?, ?, ?, ?, ?, ?)",
            (now, providers[key], *key, msgspec.json.encode(newest)),
        )
    connection.execute(
        "DELETE FROM recent_gaps WHERE seq IN (SELECT seq FROM recent_gaps ORDER BY seq DESC LIMIT -1 OFFSET ?)",
        (MAX_KEYS,),
    )


def load(connection: sqlite3.Connection) -> dict[WaitKey, list[Sample]]:
    """Oldest first, both the keys and each key's samples."""
    return _select(connection, "TRUE")


def of_model(connection: sqlite3.Connection, provider: str, model: str | None) -> dict[WaitKey, list[Sample]]:
    return _select(connection, "provider = ? AND model = ?", provider, model or "")


def _select(connection: sqlite3.Connection, where: str, *arguments: object) -> dict[WaitKey, list[Sample]]:
    select = f"SELECT host, port, model, wait, samples FROM recent_gaps WHERE {where} ORDER BY seq"
    return {
        WaitKey(host, port, model, Wait(wait)): _SAMPLES.decode(samples)
        for host, port, model, wait, samples in connection.execute(select, arguments)
    }
