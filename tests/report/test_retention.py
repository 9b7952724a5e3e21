"""The history outlives a wrong clock and a lock that is never given up."""

import asyncio
import sqlite3
import time
from contextlib import closing

from tests.report.homes import ask, record, reporting_in
from tests.report.making import finished, hedged, request, whole
from unstall.report import database
from unstall.report.database import Database

DAY = 86400


def write_at(home, monkeypatch, now, name):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now)
        record(home, [finished(request(id=name))])


def test_a_clock_that_is_40_days_ahead_for_a_moment_deletes_nothing(tmp_path, monkeypatch):
    now = time.time()
    record(tmp_path, hedged(request(id="before")))
    write_at(tmp_path, monkeypatch, now + 40 * DAY, "ahead")
    write_at(tmp_path, monkeypatch, now + 40 * DAY + 5, "still")
    write_at(tmp_path, monkeypatch, now + 10, "back")
    write_at(tmp_path, monkeypatch, now + 41 * DAY, "again")
    assert {entry.id for entry in ask(tmp_path)} == {"before", "ahead", "still", "back", "again"}
    assert ask(tmp_path, summary="true")[0].thresholds[0].samples == 2


def test_after_40_days_away_old_rows_go_once_the_clock_has_held(tmp_path, monkeypatch):
    now = time.time()
    record(tmp_path, hedged(request(id="before")))
    write_at(tmp_path, monkeypatch, now + 40 * DAY, "home")
    write_at(tmp_path, monkeypatch, now + 40 * DAY + 601, "later")
    assert [entry.id for entry in ask(tmp_path)] == ["later", "home"]
    assert ask(tmp_path, summary="true")[0].thresholds[0].samples == 0


def test_a_lock_is_not_waited_for_at_exit_and_the_loss_is_said(tmp_path, monkeypatch, caplog):
    """With the usual wait, this would run into the test's time limit."""
    monkeypatch.setattr(database, "BUSY_SECONDS", 3600)
    monkeypatch.setattr(database, "EXIT_BUSY_SECONDS", 0.05)
    record(tmp_path, whole())

    async def main():
        async with reporting_in(tmp_path, notify_command="false", notify_give_up=0.01) as reporting:
            for each in whole("auth"):
                reporting.emit(each)
            await asyncio.sleep(0)

    with closing(sqlite3.connect(Database(tmp_path).path)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        asyncio.run(main())
    assert "close the program that holds its lock" in caplog.text
    assert "missing from the history: 1" in caplog.text
    assert "is undelivered and could not be stored" in caplog.text
