"""A clock that stands still while this process cannot run, so that only the provider's silence is timed."""

import time
from collections.abc import Callable

# The ticker beats several times a second. A longer gap means that we were stopped, asleep or starved.
MAX_STEP_SECONDS = 0.5
SLEEP_SECONDS = 5.0


class AwakeClock:
    def __init__(self, monotonic: Callable[[], float] = time.monotonic, wall: Callable[[], float] = time.time) -> None:
        self._monotonic, self._wall = monotonic, wall
        self._beat_at, self._beat_wall = monotonic(), wall()
        self._awake_at_beat = self._awake = 0.0

    def now(self) -> float:
        step = self._monotonic() - self._beat_at
        if step < MAX_STEP_SECONDS:
            self._awake = self._awake_at_beat + step
        return self._awake

    def beat(self) -> bool:
        """Carry on, and tell whether we have slept. The monotonic clock can stop in sleep; the wall clock cannot."""
        self._awake_at_beat = self.now()
        monotonic, wall = self._monotonic(), self._wall()
        slept = max(monotonic - self._beat_at, wall - self._beat_wall) > SLEEP_SECONDS
        self._beat_at, self._beat_wall = monotonic, wall
        return slept
