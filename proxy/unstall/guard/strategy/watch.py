"""The strategy of `--watch-only`: report what would have been done, and let the one attempt run on."""

from unstall.guard.attempt.failure import Failure
from unstall.guard.attempt.state import Attempt
from unstall.guard.policy.routes import Route
from unstall.guard.strategy.base import Decision, GiveUp, KeepWaiting, Retry, Strategy
from unstall.records.vocabulary import Cause, Kind


class Watch:
    waiting = False

    def __init__(self, rescue: Strategy, route: Route) -> None:
        self._rescue = rescue
        self._route = route

    def obstacle(self) -> str | None:
        return self._rescue.obstacle()

    def first(self, now: float) -> Retry:
        return Retry(self._route, Cause.FIRST, now)

    def on_sent(self, attempt: Attempt) -> None:
        self._rescue.on_sent(attempt)

    def on_failure(self, now: float, attempt: Attempt, failure: Failure) -> Decision:
        still_connecting = failure.kind is Kind.CONNECT and not failure.refused
        if failure.was_silence or still_connecting:
            return KeepWaiting()
        return GiveUp(None)

    def on_hedge_failure(self, now: float, hedge: Attempt, failure: Failure) -> None:
        raise AssertionError("a watched request has no hedge")

    def on_answer(self, attempt: Attempt) -> None:
        self._rescue.on_answer(attempt)

    def hedge_route(self, now: float, *, standby: bool) -> Route | None:
        return self._rescue.hedge_route(now, standby=standby)
