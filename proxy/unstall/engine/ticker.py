"""Runs the timers, and goes on whatever one of them raises."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from unstall.engine.net.clock import AwakeClock

TICK_SECONDS = 0.1
_IDLE_TICK_SECONDS = 0.4

type Sweep = Callable[[float, float], None]
"""Takes the time, and the seconds since it last ran."""


class Ticker:
    def __init__(
        self,
        clock: AwakeClock,
        sweeps: Sequence[Sweep],
        *,
        on_wake: Callable[[], None],
        idle: Callable[[], bool],
        note: Callable[[str, BaseException], None],
    ) -> None:
        self._clock = clock
        self._sweeps = (self._wake_up, *sweeps)
        self._on_wake = on_wake
        self._idle = idle
        self._note = note
        self._task: asyncio.Task[None] | None = None
        self._ticked_at = clock.now()
        self._failing = False

    @property
    def working(self) -> bool:
        return self._task is not None and not self._task.done() and not self._failing

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._task = asyncio.create_task(self._run())
        try:
            yield
        finally:
            self._task.cancel()
            await asyncio.wait([self._task])

    def tick(self) -> None:
        now = self._clock.now()
        elapsed = now - self._ticked_at
        self._ticked_at = now
        self._failing = False
        for sweep in self._sweeps:
            try:
                sweep(now, elapsed)
            except Exception as error:
                self._failing = True
                self._note("a bug in unstall keeps timers from running", error)

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(_IDLE_TICK_SECONDS if self._idle() else TICK_SECONDS)
            self.tick()

    def _wake_up(self, now: float, elapsed: float) -> None:
        if self._clock.beat():
            self._on_wake()
