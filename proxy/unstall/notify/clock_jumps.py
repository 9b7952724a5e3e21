"""Notice that the wall clock has been set. The outbox's times are wall times, as processes share them."""

import time
from collections.abc import Callable

MIN_JUMP_SECONDS = 60.0
# It has to count a laptop's sleep, which is no jump. On macOS CLOCK_MONOTONIC does.
_STEADY_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


class ClockJumps:
    def __init__(self, wall: Callable[[], float]) -> None:
        self._wall = wall
        self._offset = self._measure()

    def seen(self) -> bool:
        """True if the clock has jumped since the last call, in either direction."""
        before = self._offset
        self._offset = self._measure()
        return abs(self._offset - before) > MIN_JUMP_SECONDS

    def _measure(self) -> float:
        return self._wall() - time.clock_gettime(_STEADY_CLOCK)
