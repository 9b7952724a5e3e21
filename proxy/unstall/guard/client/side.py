"""The client's side of an exchange: what it has been sent, and when its own timers run out."""

from collections.abc import Mapping

from unstall.dialects.base import Event, Reader, Role
from unstall.guard.actions import Action, Send, SendHead, SendOwnHead
from unstall.guard.attempt.state import Attempt
from unstall.guard.policy.plan import Plan
from unstall.guard.policy.routes import Route

FALLBACK_HEADER = "x-unstall-fallback"
TIMEOUT_TOLERANCE_SECONDS = 2.0


class ClientSide:
    def __init__(self, plan: Plan, actions: list[Action], now: float) -> None:
        self._plan = plan
        self._actions = actions
        self.began = now
        self.last_sent = now
        self.head_sent = plan.websocket
        self.committed: Attempt | None = None
        """The attempt that the client has part of. No other can take its place."""
        self.tool_call_seen = False
        self.block_ended = False
        self.withheld_at: float | None = None
        """When bytes last came that the client would have had with no proxy, if it has had none since."""
        self.withheld_event = False
        """Some of those bytes were more than an SSE comment."""

    def reader(self) -> Reader | None:
        """The reader that knows what fits next in the client's stream. None if nothing is known to."""
        if self.committed:
            body = self.committed.reading
            return body.reader if body else None
        new_reader = self._plan.call.dialect.reader
        return new_reader() if new_reader else None

    def head(self, now: float, attempt: Attempt, *, decoded: bool) -> None:
        if not self.head_sent:
            self.head_sent = True
            self.send(now, SendHead(attempt.number, decoded, _fallback_header(attempt.route)))

    def takes_own_head(self) -> bool:
        """Whether a head of ours and fillers can keep it waiting for as long as we like."""
        plan = self._plan
        if not plan.call.streaming or not plan.policy.filler_interval:
            return False
        reader = self.reader()
        return reader is not None and bool(reader.filler(plan.profile.harmless_fillers))

    def own_head(self, now: float) -> None:
        self.head_sent = True
        self.send(now, SendOwnHead({"content-type": self._plan.call.dialect.content_type, "cache-control": "no-cache"}))

    def raw(self, now: float, attempt: Attempt, data: bytes) -> None:
        self.committed = attempt
        if data:
            self.send(now, Send([data]))

    def events(self, now: float, attempt: Attempt, events: list[Event]) -> None:
        if not self.head_sent:
            self.head(now, attempt, decoded=True)
        pieces = []
        for event in events:
            pieces.append(event.raw)
            if event.completes_tool:
                self.tool_call_seen = True
            if event.ends_block:
                self.block_ended = True
        if self.committed is None and self.commits(events):
            self.committed = attempt
        self.send(now, Send(pieces))

    def commits(self, events: list[Event]) -> bool:
        """Whitespace before a JSON document suits any attempt's document."""
        return self._plan.call.streaming or any(event.role is not Role.HEARTBEAT for event in events)

    def filler(self, now: float, filler: bytes) -> None:
        self.send(now, Send([filler]))

    def withhold(self, now: float, events: list[Event]) -> None:
        self.withheld_at = now
        if not self.withheld_event:
            self.withheld_event = any(not event.raw.startswith(b":") for event in events)

    def own_timeout(self, now: float, attempt: Attempt) -> float | None:
        """The client's timeout that has just run out on a silent request, if one has."""
        known = list(self._plan.profile.timeouts)
        if not self.head_sent:
            known += self._plan.profile.head_timeouts
        if self._plan.advertised_timeout:
            known.append(self._plan.advertised_timeout)
        for timeout in known:
            tolerance = min(TIMEOUT_TOLERANCE_SECONDS, timeout / 4)
            on_time = abs(now - self.last_sent - timeout) <= tolerance
            silent = attempt.head is None or now - attempt.last_progress >= timeout - tolerance
            if on_time and silent:
                return timeout
        return None

    def send(self, now: float, action: Action) -> None:
        self._actions.append(action)
        self.last_sent = now
        self.withheld_at = None
        self.withheld_event = False


def name_of(route: Route) -> str:
    return f"{route.host} {route.model}" if route.model else route.host


def _fallback_header(route: Route) -> Mapping[str, str]:
    if route.fallback is None:
        return {}
    return {FALLBACK_HEADER: name_of(route).encode("ascii", "backslashreplace").decode()}
