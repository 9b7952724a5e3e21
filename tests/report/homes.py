"""Write records to a home's history, and read them back."""

import asyncio
from contextlib import asynccontextmanager

from tests.report.making import ScriptedLive
from unstall.report.database import Database
from unstall.report.history import query, summary, table
from unstall.reporting import Reporting
from unstall.settings.model import Settings


@asynccontextmanager
async def reporting_in(home, live=None, **settings):
    reporting = Reporting(Settings(home=home, notify_superset=False, **settings), live or ScriptedLive())
    async with reporting.running():
        yield reporting


def record(home, records, **settings):
    async def main():
        async with reporting_in(home, **settings) as reporting:
            for each in records:
                reporting.emit(each)

    asyncio.run(main())


def ask(home, **filters):
    with Database(home).connect(table.SCHEMA) as connection:
        asked = query.parse(filters)
        return (summary.summarise if asked.summary else query.latest)(connection, asked)


def read(home, work, *arguments):
    with Database(home).connect(table.SCHEMA) as connection:
        return work(connection, *arguments)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)
