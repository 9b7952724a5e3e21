"""The SQLite file under `--home`, which several processes share.

Each part (history, the outbox) owns its tables and its own list of migrations, and `schema_versions` says how far
each has come. A part that a newer release has migrated is refused before anything is written.
"""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from unstall.ca.home import PRIVATE, private_folder
from unstall.errors import SetupError

FILE_NAME = "unstall.db"
BUSY_SECONDS = 5.0
# After a burst, SQLite cuts its write-ahead log back to this size.
WAL_BYTES = 16 << 20


class DatabaseError(SetupError):
    """The database cannot be used just now. The message names the file, the cause and the fix."""


@dataclass(frozen=True, slots=True)
class Schema:
    part: str
    migrations: tuple[tuple[str, ...], ...]
    """The statements that lead to each version. Once released, an entry never changes: append another."""


class Database:
    """Nothing is opened before its first use. Every method but `close` can raise DatabaseError."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self.path = home / PRIVATE / FILE_NAME
        self._worker: ThreadPoolExecutor | None = None
        self._connection: sqlite3.Connection | None = None
        self._inode = 0

    def exists(self) -> bool:
        return os.path.exists(self.path)

    async def write[T](self, schema: Schema, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` off the loop, in one transaction that holds the write lock. Calls run in order."""
        self._worker = self._worker or ThreadPoolExecutor(1, "unstall-database")
        return await asyncio.get_running_loop().run_in_executor(self._worker, self._write, schema, work)

    async def read[T](self, schema: Schema, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` off the loop, on a connection of its own, so that a long query holds up no write."""

        def run() -> T:
            with self.connect(schema) as connection:
                return work(connection)

        return await asyncio.to_thread(run)

    @contextmanager
    def connect(self, schema: Schema) -> Iterator[sqlite3.Connection]:
        """A blocking connection in autocommit mode, for commands."""
        with self._explained(), closing(self._open(schema)) as connection:
            if self._version(connection, schema) < len(schema.migrations):
                with _transaction(connection):
                    self._migrate(connection, schema)
            yield connection

    async def close(self) -> None:
        """Wait for the writes that are under way."""
        if worker := self._worker:
            self._worker = None
            closed = asyncio.get_running_loop().run_in_executor(worker, self._disconnect)
            worker.shutdown(wait=False)
            await closed

    def _write[T](self, schema: Schema, work: Callable[[sqlite3.Connection], T]) -> T:
        with self._explained():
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
        connection = sqlite3.connect(self.path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            self._version(connection, schema)
            _use_wal(connection)
            connection.execute("PRAGMA synchronous = NORMAL")
            connection.execute(f"PRAGMA journal_size_limit = {WAL_BYTES}")
            # A container's root can be read-only, with no folder for temporary files.
            connection.execute("PRAGMA temp_store = MEMORY")
        except BaseException:
            connection.close()
            raise
        return connection

    def _version(self, connection: sqlite3.Connection, schema: Schema) -> int:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'schema_versions'").fetchall():
            return 0
        rows = connection.execute("SELECT version FROM schema_versions WHERE part = ?", (schema.part,)).fetchall()
        version = int(rows[0][0]) if rows else 0
        if version > len(schema.migrations):
            raise DatabaseError(
                f"{self.path} has {schema.part} version {version}, and this release reads up to "
                f"{len(schema.migrations)}; upgrade unstall, or use another --home"
            )
        return version

    def _migrate(self, connection: sqlite3.Connection, schema: Schema) -> None:
        if not (pending := schema.migrations[self._version(connection, schema) :]):
            return
        connection.execute("CREATE TABLE IF NOT EXISTS schema_versions (part TEXT PRIMARY KEY, version INTEGER)")
        for migration in pending:
            for statement in migration:
                connection.execute(statement)
        connection.execute("REPLACE INTO schema_versions VALUES (?, ?)", (schema.part, len(schema.migrations)))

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


def _use_wal(connection: sqlite3.Connection) -> None:
    """SQLite's busy timeout does not cover the switch, which several new processes can try at once."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.02)


@contextmanager
def _transaction(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield
