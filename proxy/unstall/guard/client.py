"""The client's side of a request: what it has been sent, what keeps it waiting, and how it is told of a stall."""

import math

from unstall.dialects.base import Event, Role
from unstall.guard.actions import Abort, Action, End, Respond, Send, SendHead, Wait
from unstall.guard.attempt.body import MAX_SAMPLE_BYTES
from unstall.guard.attempt.state import Attempt
from unstall.guard.policy.plan import Plan
from unstall.records.vocabulary import Ending, Kind, Remedy

TIMEOUT_TOLERANCE_SECONDS = 2.0
# Gemini CLI recognises the bare JSON error only when one read holds nothing else.
_JSON_ENDING_GAP_SECONDS = 0.25
_ERROR_WAIT_SECONDS = 1.0


class ClientSide:
    def __init__(self, plan: Plan, now: float) -> None:
        self._plan = plan
        self._head_due = now + plan.head_wait
        self.head_sent = plan.websocket
        self.committed = False
        """The client has part of an attempt, so no other attempt can take its place."""
        self.last_sent = now
        self.error_due: float | None = None
        """While a provider's error is kept back, the time at which it goes out as it is."""
        self._error_body = bytearray()

    def head(self, now: float, *, decoded: bool) -> list[Action]:
        if self.head_sent:
            return []
        self.head_sent, self.last_sent = True, now
        return [SendHead(decoded)]

    def raw(self, now: float, data: bytes) -> list[Action]:
        if self.error_due is not None:
            self._error_body += data
            return self.pass_error(now) if len(self._error_body) >= MAX_SAMPLE_BYTES else []
        self.committed, self.last_sent = True, now
        return [Send([data])]

    def keep_error(self, now: float) -> None:
        """A client may leave on the status alone, and only the body tells a spent quota from a rate limit."""
        self.error_due = now + _ERROR_WAIT_SECONDS

    def pass_error(self, now: float) -> list[Action]:
        if self.error_due is None:
            return []
        body, self._error_body, self.error_due = bytes(self._error_body), bytearray(), None
        return self.head(now, decoded=False) + (self.raw(now, body) if body else [])

    def events(self, now: float, events: list[Event]) -> list[Action]:
        if not events:
            return []
        actions: list[Action] = [] if self.head_sent else self.head(now, decoded=True)
        actions.append(Send([event.raw for event in events]))
        # Whitespace before a JSON document suits any attempt's document.
        if self._plan.call.streaming or any(event.role is not Role.HEARTBEAT for event in events):
            self.committed = True
        self.last_sent = now
        return actions

    def keep_waiting(self, now: float, attempt: Attempt, filler: bytes, interval: float) -> list[Action]:
        """The head or a filler, when the client's own timer would otherwise run out."""
        if not self.head_sent:
            return self.head(now, decoded=True) if attempt.head and now >= self._head_due else []
        if not filler or not interval:
            return []
        if attempt.holdback.holding and attempt.last_byte > self.last_sent:
            # Without us, the bytes that we hold would have reset the client's timer.
            interval = min(interval, (self._plan.advertised_timeout or math.inf) / 3)
        if now - self.last_sent < interval:
            return []
        self.last_sent = now
        return [Send([filler])]

    def own_timeout(self, now: float, attempt: Attempt) -> float | None:
        """The client's timeout that has just run out on a silent request, if one has."""
        profile, advertised = self._plan.profile, self._plan.advertised_timeout
        known = [*profile.timeouts, *(() if self.head_sent else profile.head_timeouts), *filter(None, [advertised])]
        for timeout in known:
            tolerance = min(TIMEOUT_TOLERANCE_SECONDS, timeout / 4)
            on_time = abs(now - self.last_sent - timeout) <= tolerance
            if on_time and (attempt.head is None or now - attempt.last_progress >= timeout - tolerance):
                return timeout
        return None

    def ending(self, now: float, attempt: Attempt, kind: Kind, detail: str) -> tuple[Remedy, list[Action]]:
        """End the request in the way that this client retries. `attempt` is the one whose head it has."""
        message, dialect = f"unstall: the provider's stream stalled ({kind}): {detail}", self._plan.call.dialect
        abort = Abort(f"unstall: {kind}")
        if self._plan.websocket:
            return Remedy.CLOSE, [abort]
        if not self.head_sent:
            return Remedy.STATUS, [self.error_response(504, message, {"x-unstall-kind": kind})]

        answer = attempt.answer
        if answer is None or not answer.readable or not self._plan.call.streaming:
            return Remedy.FIN, [abort]
        if self._plan.profile.ending is Ending.JSON:
            gap = max(0.0, self.last_sent + _JSON_ENDING_GAP_SECONDS - now)
            return Remedy.JSON, [Wait(gap), Send([dialect.error_body(message, 503)]), End()]
        if self._plan.profile.ending is Ending.EVENT and (
            event := answer.reader.error_event(message, started=self.committed)
        ):
            return Remedy.EVENT, [Send([event]), abort]
        return Remedy.FIN, [abort]

    def error_response(self, status: int, message: str, more: dict[str, str]) -> Respond:
        dialect = self._plan.call.dialect
        headers = {"content-type": "application/json", "retry-after": "1", "x-should-retry": "true"}
        return Respond(status, {**headers, **dialect.error_headers, **more}, dialect.error_body(message, status))
