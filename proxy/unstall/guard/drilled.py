"""The guard of `--drill`: it fakes one fault in its first attempt, and is otherwise the usual guard."""

from unstall.guard.actions import Action
from unstall.guard.body import Head
from unstall.guard.drill import Fault
from unstall.guard.policy import Plan, Policy
from unstall.guard.stream import Guard
from unstall.guard.vocabulary import Kind, Outcome

MAX_SPARED = 1024
_STATUSES = {Fault.RATE_LIMIT: 429, Fault.OVERLOADED: 503}
_DETAIL = "a drill"


class Drill:
    """Picks the requests to drill. The client's retry of a failed one is spared, or no agent could recover."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault
        self._spared: dict[int, None] = {}

    def applies_to(self, plan: Plan) -> bool:
        if not (plan.call.generates and plan.call.streaming and plan.call.dialect.reader):
            return False
        return self._spared.pop(plan.fingerprint(), True) is True

    def spare(self, plan: Plan) -> None:
        self._spared[plan.fingerprint()] = None
        if len(self._spared) > MAX_SPARED:
            del self._spared[next(iter(self._spared))]


class DrilledGuard(Guard):
    def __init__(self, policy: Policy, plan: Plan, now: float, drill: Drill) -> None:
        super().__init__(policy, plan, now)
        self._drill = drill

    @property
    def _fault(self) -> Fault | None:
        """A provider's real error is not hidden behind a fake fault."""
        real_error = self.attempt.head is not None and not self.attempt.head.ok
        return self._drill.fault if self.attempt.number == 1 and not real_error else None

    def start(self, now: float) -> list[Action]:
        if self._fault is Fault.CONNECT:
            return self.broke(now, Kind.CONNECT, _DETAIL)
        if self._fault not in _STATUSES:
            return super().start(now)
        response = self._client.error_response(_STATUSES[self._fault], f"unstall: {_DETAIL}", {})
        self.attempt.open_body(Head(response.status, response.headers), now)
        self._close(now, Outcome.PROVIDER_ERROR)
        return [response]

    def head(self, now: float, head: Head) -> list[Action]:
        if self._fault is Fault.HEADERS and head.ok:
            return []
        actions = super().head(now, head)
        if self._fault in (Fault.CUT, Fault.DEAD_PATH):
            actions += self.broke(now, Kind(self._fault), _DETAIL)
        elif self._fault is Fault.TRUNCATED:
            actions += super().end(now)
        return actions

    def data(self, now: float, data: bytes) -> list[Action]:
        return [] if self._fault else super().data(now, data)

    def end(self, now: float) -> list[Action]:
        return [] if self._fault else super().end(now)

    def tick(self, now: float) -> list[Action]:
        if self._fault is Fault.NO_PROGRESS and self.attempt.head:
            self.attempt.heard(now)
        return super().tick(now)

    def _close(self, now: float, outcome: Outcome) -> None:
        if outcome is not Outcome.RESCUED:
            self._drill.spare(self.plan)
        super()._close(now, outcome)
