"""An open request as the ticker and the admin API see it: a guard, and what the sockets say about it."""

from collections.abc import Callable

from mitmproxy import http
from mitmproxy.connection import Connection

from unstall.engine.mitm.sockets import Sockets
from unstall.engine.mitm.upstream import Upstream
from unstall.guard.actions import Action
from unstall.guard.diagnosis import diagnose
from unstall.guard.stream import Guard
from unstall.records.views import Deadline, Flow
from unstall.records.vocabulary import Kind, Phase

# A stream that moved this recently needs no look at its timers.
_BUSY_SECONDS = 0.2
# Bytes that have come but are not read yet get this many ticks to reach the guard before a verdict.
_MAX_DEFERRALS = 10


class OpenRequest:
    def __init__(
        self,
        guard: Guard,
        flow: http.HTTPFlow,
        sockets: Sockets,
        upstream: Upstream,
        act: Callable[[list[Action]], None],
    ) -> None:
        self.guard, self.flow, self.sockets = guard, flow, sockets
        self._upstream, self._act = upstream, act
        self._uploading_to: Connection | None = None
        self._unsent = 0
        self._deferrals = 0

    def tick(self, now: float, elapsed: float) -> None:
        guard, socket = self.guard, self._upstream.socket
        phase = guard.attempt.phase
        if phase is Phase.STREAMING and now - guard.busy_since < _BUSY_SECONDS:
            return
        if socket and phase is Phase.WAITING:
            self._follow_upload(socket, now)
        elif socket and self.sockets.held_up_by_client(socket):
            guard.attempt.excuse(elapsed, now)
            return
        if socket and self._deferrals < _MAX_DEFERRALS and guard.overdue(now) and self.sockets.unread(socket):
            self._deferrals += 1
            return
        self._deferrals = 0
        if actions := guard.tick(now):
            self._act(actions)

    def _follow_upload(self, socket: Connection, now: float) -> None:
        if socket is self._uploading_to and not self._unsent:
            return
        unsent = self.sockets.follow_upload(socket)
        if socket is self._uploading_to and unsent != self._unsent:
            self.guard.uploading(now)
        self._uploading_to, self._unsent = socket, unsent

    def stop(self, now: float, detail: str, *, replay: bool) -> None:
        self._act(self.guard.broke(now, Kind.MANUAL, detail, replay=replay))

    def view(self, now: float) -> Flow:
        guard, socket = self.guard, self._upstream.socket
        request, attempt, timer = guard.plan.request, guard.attempt, guard.attempt.timer()
        info = self.sockets.tcp_info(socket) if socket else None
        silent, since_progress = now - attempt.last_byte, now - attempt.last_progress
        deadline = None
        if timer:
            remaining = round(max(0.0, timer.due - now), 1)
            deadline = Deadline(kind=timer.kind or "finish", limit_seconds=timer.limit, remaining_seconds=remaining)
        if socket and self.sockets.held_up_by_client(socket):
            diagnosis = "the provider is sending, but the client is not reading"
        else:
            diagnosis = diagnose(attempt.phase, silent, since_progress, info)
        return Flow(
            id=request.id,
            provider=request.provider,
            host=request.host,
            model=request.model,
            agent=request.agent,
            session=request.session,
            phase=attempt.phase,
            attempt=attempt.number,
            bytes=attempt.bytes,
            age_seconds=round(now - guard.ledger.began, 1),
            silent_seconds=round(silent, 1),
            since_progress_seconds=round(since_progress, 1),
            deadline=deadline,
            tcp=info,
            diagnosis=diagnosis,
        )
