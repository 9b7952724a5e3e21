"""What one request's fate means for the next: longer limits, a pause in replays, room to hold."""

from collections.abc import Callable
from dataclasses import dataclass

REPEAT_SECONDS = 900.0
MAX_FACTOR = 4
MAX_REPEATS = 4096
FAILURES_BEFORE_PAUSE = 5
PAUSE_SECONDS = 30.0

type Fingerprint = Callable[[], int]
"""Identifies a request by its URL and body. Hashing a large body takes time, so it is asked for only when needed."""


class Repeats:
    """A request that was slow but healthy would fail the same way again, so its next try gets longer."""

    def __init__(self) -> None:
        self._factors: dict[int, tuple[int, float]] = {}

    def factor(self, request: Fingerprint, now: float) -> int:
        factors = self._factors
        while factors and now - factors[oldest := next(iter(factors))][1] > REPEAT_SECONDS:
            del factors[oldest]
        return factors.get(request(), (1, now))[0] if factors else 1

    def timed_out(self, request: Fingerprint, now: float, factor: int) -> None:
        """`factor` is the one that the attempt ran with, so identical requests that stall together double once."""
        self._factors.pop(request(), None)
        self._factors[request()] = (min(factor * 2, MAX_FACTOR), now)
        if len(self._factors) > MAX_REPEATS:
            del self._factors[next(iter(self._factors))]

    def succeeded(self, request: Fingerprint) -> None:
        if self._factors:
            self._factors.pop(request(), None)


class ReplayPause:
    """During an outage, replays only add to the provider's load and the user's bill."""

    def __init__(self) -> None:
        self._failures: dict[str, int] = {}
        self._until: dict[str, float] = {}

    def paused(self, provider: str, now: float) -> bool:
        return now < self._until.get(provider, now)

    def failed(self, provider: str, now: float) -> None:
        self._failures[provider] = self._failures.get(provider, 0) + 1
        if self._failures[provider] >= FAILURES_BEFORE_PAUSE:
            del self._failures[provider]
            self._until[provider] = now + PAUSE_SECONDS

    def succeeded(self, provider: str) -> None:
        self._failures.pop(provider, None)


@dataclass(slots=True)
class Budget:
    """The bytes that all streams together may still keep back."""

    left: int
