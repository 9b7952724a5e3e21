"""The guard of `--drill`: it fakes one fault in its first attempt, and is otherwise the usual guard."""

from dataclasses import replace

from msgspec import structs

from unstall.dialects.base import Event, Role
from unstall.guard.actions import Action
from unstall.guard.attempt.body import Answer, Head
from unstall.guard.drill import Fault
from unstall.guard.policy.plan import Plan, Policy
from unstall.guard.stream import Guard
from unstall.records.vocabulary import Kind, Outcome, Phase

# Nobody wants to watch a fake silence for five minutes, and httpx gives up after five seconds.
DRILL_SECONDS = 3.0
_STATUSES = {Fault.RATE_LIMIT: 429, Fault.OVERLOADED: 503}
_BEFORE_THE_BODY = (Fault.CONNECT, Fault.HEADERS, *_STATUSES)
_AGENTS = ("opencode", "claude-code", "codex", "gemini-cli")
_DETAIL = "faked by --drill"


def suits(fault: Fault, plan: Plan) -> bool:
    """Whether this is a real stream: an agent's request without tools only makes a title."""
    call = plan.call
    if not (call.generates and call.streaming and call.dialect.reader) or plan.exempt:
        return False
    return (call.has_tools or plan.profile.name not in _AGENTS) and not (plan.websocket and fault in _BEFORE_THE_BODY)


class DrilledGuard(Guard):
    """Faults in the body strike after the first content, so that it is the agent that has to recover."""

    def __init__(self, policy: Policy, plan: Plan, now: float, fault: Fault) -> None:
        super().__init__(policy, replace(plan, request=structs.replace(plan.request, drill=True)), now)
        self._fault = fault
        self._struck = False

    @property
    def _deaf(self) -> bool:
        return self._struck and self.attempt.number == 1

    def start(self, now: float) -> list[Action]:
        if self._fault is Fault.CONNECT:
            return self._strike(now)
        if self._fault not in _STATUSES:
            return super().start(now)
        response = self._client.error_response(_STATUSES[self._fault], f"unstall: {_DETAIL}", {})
        self.attempt.open_body(Head(response.status, response.headers), now)
        self._close(now, Outcome.PROVIDER_ERROR)
        return [response]

    def head(self, now: float, head: Head) -> list[Action]:
        if self._fault is Fault.HEADERS and head.ok and not self._struck:
            return self._strike(now)
        return super().head(now, head)

    def data(self, now: float, data: bytes) -> list[Action]:
        return [] if self._deaf else super().data(now, data)

    def end(self, now: float) -> list[Action]:
        return [] if self._deaf else super().end(now)

    def tick(self, now: float) -> list[Action]:
        if self._deaf and self._fault is Fault.NO_PROGRESS:
            self.attempt.heard(now)
        return super().tick(now)

    def _events(self, now: float, answer: Answer, events: list[Event]) -> list[Action]:
        at = next((i for i, event in enumerate(events) if event.role not in (Role.HEARTBEAT, Role.PREAMBLE)), None)
        # A provider's real error is not hidden behind a fake fault.
        if self._struck or at is None or events[at].role in (Role.ERROR, Role.UNREADABLE):
            return super()._events(now, answer, events)
        keep = at + 1 if events[at].role is Role.CONTENT else at
        return super()._events(now, answer, events[:keep]) + self._strike(now)

    def _strike(self, now: float) -> list[Action]:
        self._struck = True
        if self.attempt.phase is Phase.FINISHED:
            return []
        if self._fault not in (Fault.HEADERS, Fault.IDLE, Fault.NO_PROGRESS):
            return self.broke(now, Kind(self._fault), _DETAIL)
        limits = self.attempt.limits
        wait = min(DRILL_SECONDS, limits.idle, limits.headers)
        self.attempt.limits = replace(limits, headers=wait, idle=wait, progress=wait)
        self.attempt.restart_timers(now)
        return []
