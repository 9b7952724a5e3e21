"""What every strategy offers an exchange."""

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

    def first(self, now: float) -> Retry:
        """Where the request starts."""

    def on_sent(self, attempt: Attempt) -> None:
        """An attempt got its connection, so it may be billed."""

    def on_failure(self, now: float, attempt: Attempt, failure: Failure) -> Decision:
        """The only attempt that could serve the client has failed."""

    def on_hedge_failure(self, now: float, hedge: Attempt, failure: Failure) -> None:
        """The leading attempt goes on."""

    def on_answer(self, attempt: Attempt) -> None:
        """An attempt has given a whole answer."""

    def hedge_route(self, now: float, *, standby: bool) -> Route | None:
        """Where a hedge could go now."""
