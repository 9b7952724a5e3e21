"""What all requests together may spend."""

from collections import deque
from dataclasses import dataclass

FREE_HEDGES = 3
WINDOW_SECONDS = 600.0
_MAX_REQUESTS = 100_000


@dataclass(slots=True)
class Budget:
    """The bytes that may still be kept back."""

    left: int


class HedgeBudget:
    """Hedges on a timer are a few, plus a share of recent requests, so that an incident does not double the load."""

    def __init__(self) -> None:
        self._requests: deque[float] = deque(maxlen=_MAX_REQUESTS)
        self._hedges: deque[float] = deque()

    def count_request(self, now: float) -> None:
        _forget_old(self._requests, now)
        self._requests.append(now)

    def has_room(self, now: float, share: float) -> bool:
        _forget_old(self._requests, now)
        _forget_old(self._hedges, now)
        return len(self._hedges) + 1 <= FREE_HEDGES + share * len(self._requests)

    def take(self, now: float, share: float) -> bool:
        if not self.has_room(now, share):
            return False
        self._hedges.append(now)
        return True

    def give_back(self, taken_at: float) -> None:
        """The hedge never got a connection."""
        if taken_at in self._hedges:
            self._hedges.remove(taken_at)


def _forget_old(times: deque[float], now: float) -> None:
    while times and now - times[0] > WINDOW_SECONDS:
        times.popleft()
