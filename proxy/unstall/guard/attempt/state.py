"""One try at a request: how far it has come, and which limit it is running towards."""

from typing import NamedTuple

from unstall.dialects.base import Event, ProviderError, Role
from unstall.guard.attempt.body import Answer, Head, Opaque
from unstall.guard.attempt.holdback import Holdback
from unstall.guard.policy.plan import Plan
from unstall.guard.shared.repeats import Budget
from unstall.records.vocabulary import Kind, Phase


class Timer(NamedTuple):
    kind: Kind | None
    """None for the wait after a finished answer, which ends in success."""
    since: float
    limit: float

    @property
    def due(self) -> float:
        return self.since + self.limit


class Attempt:
    def __init__(self, plan: Plan, number: int, factor: int, budget: Budget, now: float) -> None:
        self._plan = plan
        self.number = number
        self.factor = factor
        self.limits = plan.limits.times(factor) if factor > 1 else plan.limits
        self.holdback = Holdback(plan.hold, budget, hold_tool_calls=plan.profile.hold_tool_calls)
        self.phase = Phase.CONNECTING
        self.head: Head | None = None
        self.answer: Answer | None = None
        self.opaque: Opaque | None = None
        self.last_byte = self.last_progress = now
        self.max_gap = 0.0
        self.bytes = 0

    def restart_timers(self, now: float) -> None:
        self.last_byte = self.last_progress = now

    def excuse(self, seconds: float, now: float) -> None:
        self.last_byte = min(self.last_byte + seconds, now)
        self.last_progress = min(self.last_progress + seconds, now)

    def heard(self, now: float) -> None:
        if now - self.last_byte > self.max_gap:
            self.max_gap = now - self.last_byte
        self.last_byte = now

    def open_body(self, head: Head, now: float) -> None:
        self.heard(now)
        self.head, self.phase = head, Phase.PREAMBLE
        self.answer = Answer.of(self._plan.call, head)
        self.opaque = None if self.answer else Opaque(head)
        if self._plan.call.streaming:
            self.last_progress = now

    def advance(self, events: list[Event], now: float) -> None:
        for event in events:
            role = event.role
            if role is Role.HEARTBEAT or (role is Role.PREAMBLE and self.phase is not Phase.FINISHED):
                continue
            self.last_progress = now
            if role in (Role.MARKER, Role.FINISH, Role.ERROR):
                self.phase = Phase.FINISHED
            elif self.phase is Phase.PREAMBLE:
                self.phase = Phase.STREAMING
        if not events and self.answer and self.answer.growing:
            self.last_progress = now

    @property
    def error(self) -> ProviderError | None:
        if self.answer:
            return self.answer.reader.error
        return self.opaque.error if self.opaque else None

    def timer(self) -> Timer | None:
        limits, streaming = self.limits, self._plan.call.streaming
        if self.phase is Phase.CONNECTING:
            return Timer(Kind.CONNECT, self.last_byte, limits.connect)
        if self._plan.exempt or (self.opaque and self.opaque.mcp):
            return None
        if self.head is None:
            kind, limit = (Kind.HEADERS, limits.headers) if streaming else (Kind.IDLE, limits.request)
            return Timer(kind, self.last_byte, limit)
        if self.phase is Phase.FINISHED:
            return Timer(None, self.last_progress, limits.linger)

        idle = Timer(Kind.IDLE, self.last_byte, limits.idle)
        answer = self.answer
        if answer is None or not answer.readable:
            return idle._replace(limit=limits.request) if self.head.ok and self.head.sized else idle
        if not streaming:
            # Some gateways send the head at once and pad with whitespace while the model works.
            unanswered = Timer(Kind.IDLE, self.last_progress, limits.request)
            return idle if answer.buffered and idle.due < unanswered.due else unanswered

        progress = Timer(Kind.NO_PROGRESS, self.last_progress, limits.progress)
        if answer.reader.item_open:
            idle = idle._replace(limit=limits.progress)
        if idle.limit == progress.limit and idle.since - progress.since < idle.limit / 10:
            return idle  # Both are about to fire, and "no bytes" is the truer verdict.
        return idle if idle.due <= progress.due else progress

    def describe(self, timer: Timer) -> str:
        limit = f"{timer.limit:g} s"
        if timer.kind is Kind.CONNECT:
            return f"no connection within {limit}"
        if timer.kind is Kind.HEADERS:
            return f"no response head for {limit}"
        if timer.kind is Kind.NO_PROGRESS:
            return f"no progress for {limit}"
        unanswered = not self._plan.call.streaming and timer.limit == self.limits.request
        return f"no answer for {limit}" if unanswered else f"no bytes for {limit}"
