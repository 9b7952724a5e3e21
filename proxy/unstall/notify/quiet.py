"""Find the open requests that have gone without progress for `--quiet-after`."""

import asyncio
from collections.abc import Callable, Iterable

from unstall.records.lifecycle import Request
from unstall.records.views import Flow
from unstall.report.concerns import quiet_seconds

MIN_INTERVAL_SECONDS = 1.0
"""Each look lists every flow, so requests that fall due close together share one."""


class QuietWatch:
    """Tells of each request once. Its one timer runs only while a watched request is open."""

    def __init__(
        self, limit_seconds: float, flows: Callable[[], Iterable[Flow]], tell: Callable[[Request, float], None]
    ) -> None:
        self._limit = limit_seconds
        self._flows = flows
        self._tell = tell
        self._watched: dict[str, Request] = {}
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, request: Request) -> None:
        self._watched[request.id] = request
        if not self._timer:
            self._look_in(self._limit)

    def forget(self, request: Request) -> None:
        self._watched.pop(request.id, None)
        if self._timer and not self._watched:
            self._timer.cancel()
            self._timer = None

    def _look_in(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._look)

    def _look(self) -> None:
        self._timer = None
        longest = 0.0
        for flow in self._flows():
            if flow.id not in self._watched:
                continue
            seconds = quiet_seconds(flow)
            if seconds >= self._limit:
                self._tell(self._watched.pop(flow.id), seconds)
            else:
                longest = max(longest, seconds)
        if self._watched:
            self._look_in(max(self._limit - longest, MIN_INTERVAL_SECONDS))
