"""Decide what follows a failure, and when a quiet attempt gets a hedge. A strategy decides; it does nothing."""

from dataclasses import dataclass
from typing import Protocol

from unstall.guard.attempt.failure import Failure
from unstall.guard.attempt.state import Attempt
from unstall.guard.policy.routes import Route
from unstall.records.vocabulary import Cause


@dataclass(frozen=True, slots=True)
class Retry:
    route: Route
    cause: Cause
    not_before: float
    reason: str = ""
    """Why it goes to a fallback."""


@dataclass(frozen=True, slots=True)
class KeepWaiting:
    pass


@dataclass(frozen=True, slots=True)
class GiveUp:
    reason: str | None
    """Why there is no replay."""


type Decision = Retry | KeepWaiting | GiveUp


class Strategy(Protocol):
    @property
    def waiting(self) -> bool:
        """It is waiting out an outage."""

    def obstacle(self) -> str | None:
        """Why the request can never be sent twice."""

    def first(self, now: float) -> Retry: ...

    def on_sent(self, attempt: Attempt) -> None: ...

    def on_failure(self, now: float, attempt: Attempt, failure: Failure) -> Decision: ...

    def on_hedge_failure(self, now: float, hedge: Attempt, failure: Failure) -> None: ...

    def on_answer(self, attempt: Attempt) -> None: ...

    def hedge_route(self, now: float, *, standby: bool) -> Route | None:
        """Where a hedge could go now."""


class Watch:
    """`--watch-only`: report what would have been done, and let the one attempt run on."""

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
        if failure.was_silence or (not attempt.sent and not failure.refused and not failure.lasting):
            return KeepWaiting()
        return GiveUp(None)

    def on_hedge_failure(self, now: float, hedge: Attempt, failure: Failure) -> None:
        raise AssertionError("a watched request has no hedge")

    def on_answer(self, attempt: Attempt) -> None:
        self._rescue.on_answer(attempt)

    def hedge_route(self, now: float, *, standby: bool) -> Route | None:
        return self._rescue.hedge_route(now, standby=standby)
