"""A request that was slow but healthy would fail the same way again, so its next try gets longer."""

from unstall.guard.policy.incoming import Incoming

REPEAT_SECONDS = 900.0
MAX_FACTOR = 4
MAX_REPEATS = 4096


class Repeats:
    """Hashing a large body takes time, so it is done only while some request is remembered."""

    def __init__(self) -> None:
        self._factors: dict[bytes, tuple[int, float]] = {}
        """By fingerprint, oldest first: the factor for the limits, and when it was set."""

    def factor(self, request: Incoming, now: float) -> int:
        self._forget_old(now)
        if not self._factors:
            return 1
        factor, _ = self._factors.get(request.fingerprint, (1, now))
        return factor

    def timed_out(self, request: Incoming, now: float, factor: int) -> None:
        """`factor` is the one that the attempt ran with, so identical requests that stall together double once."""
        fingerprint = request.fingerprint
        self._factors.pop(fingerprint, None)
        self._factors[fingerprint] = (min(factor * 2, MAX_FACTOR), now)
        if len(self._factors) > MAX_REPEATS:
            del self._factors[next(iter(self._factors))]

    def succeeded(self, request: Incoming) -> None:
        if self._factors:
            self._factors.pop(request.fingerprint, None)

    def _forget_old(self, now: float) -> None:
        while self._factors:
            oldest, (_, since) = next(iter(self._factors.items()))
            if now - since <= REPEAT_SECONDS:
                return
            del self._factors[oldest]
