"""A clock that stands still while this process cannot run, so that only the provider's silence is timed."""

import time
from collections.abc import Callable

# The ticker beats several times a second. Of a longer gap, only the time that we spent working counts:
# for the rest we were stopped, asleep or starved.
MAX_STEP_SECONDS = 0.5
SLEEP_SECONDS = 5.0


class AwakeClock:
    def __init__(
        self,
        monotonic: Callable[[], float] = time.monotonic,
        wall: Callable[[], float] = time.time,
        cpu: Callable[[], float] = time.process_time,
    ) -> None:
        self._monotonic = monotonic
        self._wall = wall
        self._cpu = cpu
        self._awake = 0.0
        self._mark()

    def now(self) -> float:
        step = self._monotonic() - self._monotonic_at_beat
        if step < MAX_STEP_SECONDS:
            self._awake = self._awake_at_beat + step
        else:
            self._awake = max(self._awake, self._awake_at_beat + min(step, self._worked()))
        return self._awake

    def beat(self) -> bool:
        """Carry on, and tell whether we have slept. The monotonic clock can stop in sleep; the wall clock cannot."""
        self.now()
        gap = max(self._monotonic() - self._monotonic_at_beat, self._wall() - self._wall_at_beat)
        slept = gap - self._worked() > SLEEP_SECONDS
        self._mark()
        return slept

    def _worked(self) -> float:
        return self._cpu() - self._cpu_at_beat

    def _mark(self) -> None:
        self._awake_at_beat = self._awake
        self._monotonic_at_beat = self._monotonic()
        self._wall_at_beat = self._wall()
        self._cpu_at_beat = self._cpu()
