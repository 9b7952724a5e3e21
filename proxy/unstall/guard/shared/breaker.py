"""During an outage, replays and hedges only add to the provider's load and the user's bill."""

from collections.abc import Hashable
from dataclasses import dataclass

FAILURES_TO_OPEN = 5
OPEN_SECONDS = 30.0
MAX_ROUTES = 1024


@dataclass(slots=True)
class _Failures:
    count: int = 0
    reason: str = ""
    open_until: float = 0.0


class Breakers:
    """One for each route that has failed since its last success."""

    def __init__(self) -> None:
        self._routes: dict[Hashable, _Failures] = {}

    def is_open(self, route: Hashable, now: float) -> bool:
        failures = self._routes.get(route)
        return failures is not None and failures.count >= FAILURES_TO_OPEN and now < failures.open_until

    def diverts(self, route: Hashable, now: float) -> str | None:
        """Why a new request should start at a fallback. Once in each period, one is let through as a probe."""
        failures = self._routes.get(route)
        if failures is None or failures.count < FAILURES_TO_OPEN:
            return None
        if now < failures.open_until:
            return failures.reason
        failures.open_until = now + OPEN_SECONDS
        return None

    def failed(self, route: Hashable, now: float, reason: str) -> None:
        failures = self._routes.setdefault(route, _Failures())
        failures.count += 1
        failures.reason = reason
        failures.open_until = now + OPEN_SECONDS
        if len(self._routes) > MAX_ROUTES:
            del self._routes[next(iter(self._routes))]

    def succeeded(self, route: Hashable) -> None:
        self._routes.pop(route, None)
