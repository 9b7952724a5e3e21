import asyncio
import sqlite3
import subprocess
import sys
import threading

import pytest

from unstall.report.database import Database, DatabaseError, Schema

ONE = Schema("notes", (("CREATE TABLE notes (text TEXT)",),))
TWO = Schema("notes", (*ONE.migrations, ("ALTER TABLE notes ADD COLUMN rank INTEGER DEFAULT 7",)))


def add(connection):
    connection.execute("INSERT INTO notes (text) VALUES ('a')")


def write(database, schema=ONE, work=add):
    async def main():
        try:
            return await database.write(schema, work)
        finally:
            await database.close()

    return asyncio.run(main())


def notes(database, schema=ONE):
    with database.connect(schema) as connection:
        return connection.execute("SELECT * FROM notes").fetchall()


def test_nothing_is_made_before_the_first_use_and_work_runs_off_the_loop(tmp_path):
    database = Database(tmp_path / "home")
    asyncio.run(database.close())
    assert not (tmp_path / "home").exists()
    assert write(database, work=lambda _: threading.current_thread()) is not threading.current_thread()
    assert database.path.parent.stat().st_mode & 0o077 == 0


def test_a_migration_keeps_the_rows(tmp_path):
    write(database := Database(tmp_path))
    assert notes(database, TWO) == [("a", 7)]


def test_a_newer_version_is_refused_unharmed_and_other_parts_carry_on(tmp_path):
    write(database := Database(tmp_path), TWO)
    before = database.path.read_bytes()
    for use in (write, notes):
        with pytest.raises(DatabaseError, match=r"notes version 2.*upgrade unstall"):
            use(database, ONE)
    assert database.path.read_bytes() == before
    assert write(database, Schema("other", (("CREATE TABLE other (x)",),)), lambda _: "done") == "done"


def test_a_migration_that_fails_leaves_the_old_version(tmp_path):
    write(database := Database(tmp_path))
    with pytest.raises(DatabaseError):
        notes(database, Schema("notes", (*TWO.migrations, ("nonsense",))))
    assert notes(database) == [("a",)]


def test_work_that_fails_is_rolled_back(tmp_path):
    with pytest.raises(ZeroDivisionError):
        write(database := Database(tmp_path), work=lambda connection: (add(connection), 1 / 0))
    assert notes(database) == []


def test_a_damaged_file_is_named_and_left_as_it_is(tmp_path):
    write(database := Database(tmp_path))
    database.path.write_bytes(b"not a database" * 100)
    with pytest.raises(DatabaseError, match=r"unstall\.db.*move it away"):
        write(database)
    assert database.path.read_bytes() == b"not a database" * 100


def test_a_file_deleted_under_a_running_proxy_is_made_again(tmp_path):
    database = Database(tmp_path)

    async def main():
        await database.write(ONE, add)
        for file in database.path.parent.iterdir():
            file.unlink()
        await database.write(ONE, add)
        await database.close()

    asyncio.run(main())
    assert notes(database) == [("a",)]


def test_processes_that_start_at_once_on_an_empty_home_lose_nothing(tmp_path):
    program = f"""
import asyncio, pathlib, sys
from unstall.report.database import Database, Schema
async def main():
    database = Database(pathlib.Path(sys.argv[1]))
    print(flush=True)
    sys.stdin.read()
    for _ in range(50):
        await database.write({ONE!r}, lambda connection: connection.execute("INSERT INTO notes VALUES ('a')").rowcount)
    await database.close()
asyncio.run(main())
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", program, tmp_path], **pipes) for _ in range(5)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait(60) for writer in writers] == [0] * 5
    assert len(notes(database := Database(tmp_path))) == 250
    assert sqlite3.connect(database.path).execute("PRAGMA journal_mode").fetchone() == ("wal",)
