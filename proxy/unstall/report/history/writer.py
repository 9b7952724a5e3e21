"""Write finished requests in batches, off the event loop. A database that fails costs no traffic."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from unstall.records.lifecycle import Finished, Record, Stalled
from unstall.report.database import Database, DatabaseError
from unstall.report.history import query, table
from unstall.report.status import Change, ModelChanged
from unstall.report.store import Store
from unstall.settings.model import Settings

logger = logging.getLogger(__name__)

MAX_WAITING = 10_000
"""Rows kept in memory while the database cannot take them. Later ones are dropped and counted."""
PAUSE_SECONDS = 0.2
RETRY_SECONDS = 5.0
PRUNE_ROWS = 2000


class History:
    def __init__(self, settings: Settings, store: Store, database: Database) -> None:
        self._settings = settings
        self._store = store
        self._database = database
        self._waiting: list[table.Entry] = []
        self._dropped = 0
        self._previous_models: dict[str, str] = {}
        self._silences: dict[str, list[float]] = {}
        """Both are by request id, and for open requests only."""
        self._work = asyncio.Event()
        self._stop = asyncio.Event()
        self._flushing = asyncio.Lock()
        self.problem: str | None = None
        """Why the last write failed."""
        self.stalled = 0
        """Stalled requests so far, which tells the page when to look again."""

    def on_change(self, change: Change) -> None:
        if isinstance(change, ModelChanged):
            self._previous_models[change.request.id] = change.previous

    def on_record(self, record: Record) -> None:
        if isinstance(record, Stalled):
            self._silences.setdefault(record.request.id, []).append(record.silent_seconds)
        if not isinstance(record, Finished):
            return
        previous_model = self._previous_models.pop(record.request.id, None)
        silences = self._silences.pop(record.request.id, [])
        if not self._settings.history_rows:
            return
        if len(self._waiting) >= MAX_WAITING:
            self._dropped += 1
            return
        side = self._store.is_side(record.request)
        self._waiting.append(table.entry(record, side=side, previous_model=previous_model, silences=silences))
        self.stalled += record.stalls > 0
        self._work.set()

    async def answer(self, asked: query.Query) -> list[table.Entry] | list[query.Summary]:
        """It includes every request that has finished. Raises DatabaseError."""
        await self._flush()
        if not self._database.exists():
            return []
        return await self._database.read(table.SCHEMA, lambda connection: query.answer(connection, asked))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        writer = asyncio.create_task(self._run())
        try:
            yield
        finally:
            self._stop.set()
            self._work.set()
            await writer
            await self._flush()
            self._dropped += len(self._waiting)
            self._report_dropped()

    async def _run(self) -> None:
        while await self._work.wait() and not self._stop.is_set():
            self._work.clear()
            await self._flush()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), RETRY_SECONDS if self.problem else PAUSE_SECONDS)

    async def _flush(self) -> None:
        async with self._flushing:
            if not (batch := self._waiting[:]):
                return
            try:
                await self._database.write(table.SCHEMA, lambda connection: self._write(connection, batch))
            except DatabaseError as error:
                if self.problem != str(error):
                    logger.error("history is not being written: %s", error, extra={"event": "history_failed"})
                self.problem = str(error)
                self._work.set()
                return
            except Exception:
                logger.exception("a bug lost a batch of history", extra={"event": "reporter_bug"})
            del self._waiting[: len(batch)]
            if self.problem:
                self.problem = None
                logger.info("history is being written again", extra={"event": "history_resumed"})
            self._report_dropped()

    def _write(self, connection: sqlite3.Connection, batch: list[table.Entry]) -> None:
        table.insert(connection, batch)
        before = time.time() - self._settings.history_age
        table.prune(connection, before=before, keep=self._settings.history_rows, most=len(batch) + PRUNE_ROWS)

    def _report_dropped(self) -> None:
        if dropped := self._dropped:
            self._dropped = 0
            extra = {"event": "history_lost", "fields": {"requests": dropped}}
            logger.error("requests missing from the history: %d", dropped, extra=extra)
