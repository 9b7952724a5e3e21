"""The SQLite file under `--home`, which several processes share.

Each part (history, the outbox) owns its tables and its own list of migrations, and `schema_versions` says how far
each has come. The row `PART` has the version that a release must know to use the part, and an older release refuses it
before anything is written. The row `PART.latest` has the last migration made, if that one only added things.
"""

import asyncio
import math
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from unstall.ca.home import PRIVATE, private_folder
from unstall.errors import SetupError

FILE_NAME = "unstall.db"
BUSY_SECONDS = 5.0
EXIT_BUSY_SECONDS = 1.0
# Nothing can interrupt SQLite's own wait for a lock, so it is given this much at a time.
_BUSY_STEP_SECONDS = 0.05
_READING_THREADS = 4
# After a burst, SQLite cuts its write-ahead log back to this size.
WAL_BYTES = 16 << 20


class DatabaseError(SetupError):
    """The database cannot be used just now. The message names the file, the cause and the fix."""


@dataclass(frozen=True, slots=True)
class Schema:
    part: str
    migrations: tuple[tuple[str, ...], ...]
    """The statements that lead to each version. Once released, an entry never changes: append another."""
    oldest_compatible: int | None = None
    """The later migrations only add things, so a release of this version can go on using the file beside us."""


class Database:
    """Nothing is opened before its first use. `write`, `read` and `connect` can raise DatabaseError."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self.path = home / PRIVATE / FILE_NAME
        self._worker: ThreadPoolExecutor | None = None
        # Not asyncio's default pool, which name lookups that hang can fill.
        self._readers = ThreadPoolExecutor(_READING_THREADS, "unstall-database-read")
        self._connection: sqlite3.Connection | None = None
        self._inode = 0
        self._exit_deadline = math.inf

    def exists(self) -> bool:
        return os.path.exists(self.path)

    async def write[T](self, schema: Schema, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` off the loop, in one transaction that holds the write lock. Calls run in order."""
        self._worker = self._worker or ThreadPoolExecutor(1, "unstall-database")
        write = partial(self._write, schema, work)
        return await asyncio.get_running_loop().run_in_executor(self._worker, self._once_unlocked, write)

    async def read[T](self, schema: Schema, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` off the loop, on a connection of its own, so that a long query holds up no write."""

        def read() -> T:
            with closing(self._open_migrated(schema)) as connection:
                return work(connection)

        return await asyncio.get_running_loop().run_in_executor(self._readers, self._once_unlocked, read)

    @contextmanager
    def connect(self, schema: Schema) -> Iterator[sqlite3.Connection]:
        """A blocking connection in autocommit mode, for commands."""
        connection = self._once_unlocked(partial(self._open_migrated, schema))
        with self._explained(), closing(connection):
            connection.execute(f"PRAGMA busy_timeout = {round(BUSY_SECONDS * 1000)}")
            yield connection

    def hurry(self) -> None:
        """The process is ending: all waits for a lock, present and future, share one short allowance."""
        self._exit_deadline = min(self._exit_deadline, time.monotonic() + EXIT_BUSY_SECONDS)

    async def close(self) -> None:
        """Wait for the writes that are under way."""
        if worker := self._worker:
            self._worker = None
            closed = asyncio.get_running_loop().run_in_executor(worker, self._disconnect)
            worker.shutdown(wait=False)
            await closed

    def _once_unlocked[T](self, use: Callable[[], T]) -> T:
        """This also covers the switch to WAL, for which SQLite does not wait, though new processes race to make it."""
        deadline = time.monotonic() + BUSY_SECONDS
        with self._explained():
            while True:
                try:
                    return use()
                except sqlite3.OperationalError as error:
                    out_of_time = time.monotonic() > min(deadline, self._exit_deadline)
                    if _code(error) != sqlite3.SQLITE_BUSY or out_of_time:
                        raise
                time.sleep(_BUSY_STEP_SECONDS / 5)

    def _write[T](self, schema: Schema, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            # SQLite would go on writing to a file that its user has deleted.
            if self._connection and not (self.exists() and self.path.stat().st_ino == self._inode):
                self._disconnect()
            if not self._connection:
                self._connection = self._open(schema)
                self._inode = self.path.stat().st_ino
            with _transaction(self._connection):
                self._migrate(self._connection, schema)
                return work(self._connection)
        except sqlite3.Error:
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _open(self, schema: Schema) -> sqlite3.Connection:
        try:
            private_folder(self._home)
        except SetupError as error:
            raise DatabaseError(str(error)) from error
        connection = sqlite3.connect(
            self.path, timeout=_BUSY_STEP_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            self._version(connection, schema)
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            connection.execute("PRAGMA synchronous = NORMAL")
            connection.execute(f"PRAGMA journal_size_limit = {WAL_BYTES}")
            # A container's root can be read-only, with no folder for temporary files.
            connection.execute("PRAGMA temp_store = MEMORY")
        except BaseException:
            connection.close()
            raise
        return connection

    def _open_migrated(self, schema: Schema) -> sqlite3.Connection:
        connection = self._open(schema)
        try:
            if self._version(connection, schema) < len(schema.migrations):
                with _transaction(connection):
                    self._migrate(connection, schema)
        except BaseException:
            connection.close()
            raise
        return connection

    def _version(self, connection: sqlite3.Connection, schema: Schema) -> int:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'schema_versions'").fetchall():
            return 0
        versions: dict[str, int] = dict(connection.execute("SELECT part, version FROM schema_versions"))
        required = versions.get(schema.part, 0)
        if required > len(schema.migrations):
            raise DatabaseError(
                f"{self.path} has {schema.part} version {required}, and this release reads up to "
                f"{len(schema.migrations)}; upgrade unstall, or use another --home"
            )
        return max(required, versions.get(f"{schema.part}.latest", 0))

    def _migrate(self, connection: sqlite3.Connection, schema: Schema) -> None:
        if not (pending := schema.migrations[self._version(connection, schema) :]):
            return
        connection.execute("CREATE TABLE IF NOT EXISTS schema_versions (part TEXT PRIMARY KEY, version INTEGER)")
        for migration in pending:
            for statement in migration:
                connection.execute(statement)
        latest = len(schema.migrations)
        versions = {schema.part: latest}
        if schema.oldest_compatible:
            versions = {schema.part: schema.oldest_compatible, f"{schema.part}.latest": latest}
        connection.executemany("REPLACE INTO schema_versions VALUES (?, ?)", versions.items())

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DatabaseError(f"cannot use {self.path}: {error.strerror}; choose a writable --home") from error
        except sqlite3.Error as error:
            raise DatabaseError(f"cannot use {self.path}: {error}; {_fix(error)}") from error


def _code(error: sqlite3.Error) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def _fix(error: sqlite3.Error) -> str:
    match _code(error):
        case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB:
            return "it is damaged, so move it away and a new one is made"
        case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
            return "free some disk space, or choose another --home"
        case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED:
            return "close the program that holds its lock"
    return "check its permissions, or choose another --home"


@contextmanager
def _transaction(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield
