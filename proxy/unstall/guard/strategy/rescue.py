"""The usual strategy: replay, back off, wait out an outage, or fall back. docs/outages.md has it as a table."""

import math

from unstall.guard.attempt.failure import Failure
from unstall.guard.attempt.state import Attempt
from unstall.guard.client.side import ClientSide
from unstall.guard.policy.plan import Plan
from unstall.guard.policy.routes import Route
from unstall.guard.shared.repeats import MAX_FACTOR
from unstall.guard.shared.state import Shared
from unstall.guard.strategy.base import Decision, GiveUp, Retry
from unstall.records.vocabulary import Cause, Kind

# AWS refuses a signature after five minutes.
MAX_SIGNATURE_AGE_SECONDS = 240.0
FIRST_BACKOFF_SECONDS = 1.0
# Short enough that a request goes on within seconds of the outage's end.
MAX_BACKOFF_SECONDS = 12.0
# Of the time that a client waits for a head, we use this much, so that our status still reaches it.
PATIENCE_SHARE = 0.95
# A replay with less time than this for its head would only be billed.
_MIN_HEAD_SECONDS = 5.0


class Rescue:
    def __init__(self, plan: Plan, shared: Shared, client: ClientSide) -> None:
        self._plan = plan
        self._shared = shared
        self._client = client
        self._fallbacks = list(plan.fallbacks)
        self._breaker = _breaker_key(plan)
        self._tries = 0
        """Attempts that were sent on the first route, except those that were waited out."""
        self._backoffs = 0
        self._refusals = 0
        self._wait_until: float | None = None
        self._reason = "stall"
        """How the first route last failed."""
        self._come_back_at = 0.0
        """When that failure's `retry-after` ends."""
        self._outage_cost_a_try = False
        """That failure was an outage, and is counted in `_tries`."""
        self._skipped_first_route = False

    @property
    def waiting(self) -> bool:
        return self._wait_until is not None

    def obstacle(self) -> str | None:
        plan = self._plan
        if plan.needs_proof and not plan.unsafe and not self._shared.is_proven(plan):
            return "nobody named this host, and it has not given a whole answer yet"
        return plan.unsafe

    def first(self, now: float) -> Retry:
        diverted = self._fallbacks and self._shared.breakers.diverts(self._breaker, now)
        if diverted:
            self._reason = diverted
            route = self._next_fallback(diverted)
            if route:
                self._skipped_first_route = True
                return Retry(route, Cause.FALLBACK, now, "breaker_open")
        return Retry(self._plan.route, Cause.FIRST, now)

    def on_sent(self, attempt: Attempt) -> None:
        if attempt.route.fallback is None:
            self._tries += 1
        elif attempt.route in self._fallbacks:
            self._fallbacks.remove(attempt.route)  # It got this request as a hedge.

    def on_answer(self, attempt: Attempt) -> None:
        if attempt.route.fallback:
            return
        self._shared.breakers.succeeded(self._breaker)
        self._shared.repeats.succeeded(self._plan.incoming)
        if self._plan.needs_proof and attempt.reading:
            self._shared.prove(self._plan)

    def on_failure(self, now: float, attempt: Attempt, failure: Failure) -> Decision:
        if attempt.route.fallback is None:
            self._reason = failure.reason
            self._come_back_at = now + _retry_after(failure)
            self._outage_cost_a_try = attempt.sent and _is_outage(attempt, failure)
            if self._tries > 1:
                self._count_for_breaker(now, attempt, failure)
        refusal = self._refusal(attempt, failure)
        if refusal:
            return GiveUp(refusal)
        if attempt.route.fallback:
            return self._after_fallback(now, attempt, failure)

        why_not = self._why_no_replay(now)
        replay = None if why_not else self._replay(now, attempt, failure)
        # Another route is the better bet after an error, but one stalled attempt says little about its route.
        if replay and failure.kind and not failure.refused:
            return replay
        retry = self._fall_back(now, attempt, failure)
        if retry is None and _is_outage(attempt, failure):
            retry = self._wait_out(now)
        return retry or replay or GiveUp(why_not or "the client retries this itself")

    def on_hedge_failure(self, now: float, hedge: Attempt, failure: Failure) -> None:
        if hedge.route.fallback is None:
            self._count_for_breaker(now, hedge, failure)
        elif hedge.route in self._fallbacks:
            self._fallbacks.remove(hedge.route)

    def hedge_route(self, now: float, *, standby: bool) -> Route | None:
        if self.obstacle() or self._signature_is_old() or not self._plan.policy.replays:
            return None
        if self._tries <= self._plan.policy.replays and not self._shared.breakers.is_open(self._breaker, now):
            return self._plan.route
        if standby:
            return None
        # Nobody asked for another model's answer just because this one's is slow.
        same_model = (route for route in self._fallbacks if route.model == self._plan.route.model)
        return next((route for route in same_model if _takes(route, "stall")), None)

    def _refusal(self, attempt: Attempt, failure: Failure) -> str | None:
        """Why no further attempt may be made, on any route."""
        if failure.shutdown:
            return "it was told to end"
        if failure.ours:
            return "the fault is the proxy's own"
        # An attempt that sent nothing had no effect. But a streamed upload may have been read and not kept.
        if self.obstacle() and (attempt.sent or self._plan.incoming.body is None):
            return self.obstacle()
        if self._client.committed:
            return "the client already has part of the answer"
        if self._signature_is_old():
            return "its signature is too old"
        return None

    def _why_no_replay(self, now: float) -> str | None:
        replays = self._plan.policy.replays
        if not replays:
            return "replays are off"
        if self._tries > replays:
            return "its replays are used up"
        if self._tries and self._shared.breakers.is_open(self._breaker, now):
            return "replays to this provider keep failing and are paused"
        # A client with a very short timer still gets the replay of a failure that came at once.
        has_waited = now - self._client.began > _MIN_HEAD_SECONDS
        if has_waited and 0 < self._head_deadline() - now < _MIN_HEAD_SECONDS:
            return "the client would not wait for one"
        return None

    def _replay(self, now: float, attempt: Attempt, failure: Failure) -> Retry | None:
        route = self._plan.route
        if failure.lasting:
            return None
        if failure.refused:
            return self._reconnect(now)
        if failure.kind is Kind.CONNECT:
            # Linux tries for 127 s. With limits that double, three attempts take about as long.
            return Retry(route, Cause.REPLAY, now) if attempt.factor < MAX_FACTOR else None
        if failure.kind:
            # A server that is restarting cuts each attempt at once.
            again = self._tries > 1 and failure.kind in (Kind.CUT, Kind.TRUNCATED)
            return Retry(route, Cause.REPLAY, now + self._backoff() if again else now)
        asked = _retry_after(failure)
        if failure.hidden and asked <= MAX_BACKOFF_SECONDS:
            return Retry(route, Cause.REPLAY, now + self._backoff(asked))
        return None

    def _reconnect(self, now: float) -> Retry | None:
        """By default a first connection that fails is the client's to retry, as it is with no proxy."""
        replays = self._plan.policy.replays
        self._refusals += 1
        if self._refusals > replays or (replays == 1 and not self._tries):
            return None
        return Retry(self._plan.route, Cause.RETRY, now + self._backoff())

    def _fall_back(self, now: float, attempt: Attempt, failure: Failure) -> Retry | None:
        route = None if failure.lasting else self._next_fallback(failure.reason)
        if route is None:
            return None
        if self._tries == 1:
            self._count_for_breaker(now, attempt, failure)
        return Retry(route, Cause.FALLBACK, now, failure.reason)

    def _after_fallback(self, now: float, attempt: Attempt, failure: Failure) -> Decision:
        route = self._next_fallback(self._reason)
        if route:
            return Retry(route, Cause.FALLBACK, now, self._reason)
        if self._skipped_first_route:
            self._skipped_first_route = False
            return Retry(self._plan.route, Cause.RETRY, now)
        retry = self._wait_out(now) if self._reason != "context_length" else None
        return retry or GiveUp("its fallbacks have failed too")

    def _next_fallback(self, reason: str) -> Route | None:
        for route in self._fallbacks:
            if _takes(route, reason):
                self._fallbacks.remove(route)
                return route
        return None

    def _wait_out(self, now: float) -> Retry | None:
        if not self._plan.policy.wait_for_provider:
            return None
        if self._wait_until is None:
            self._wait_until = now + self._plan.policy.wait_for_provider
        until = self._wait_until
        if not self._client.takes_own_head():
            until = min(until, self._head_deadline(), self._silence_deadline())
        asked = max(0.0, self._come_back_at - now)
        if now + asked >= until:
            return None
        if self._outage_cost_a_try:
            self._outage_cost_a_try = False
            self._tries -= 1
        return Retry(self._plan.route, Cause.RETRY, min(now + self._backoff(asked), until))

    def _silence_deadline(self) -> float:
        """When a client that has its head, and can take no filler, must have its ending."""
        timeout = self._plan.silence_patience
        if timeout is None or not self._client.head_sent:
            return math.inf
        return self._client.last_sent + timeout * PATIENCE_SHARE

    def _head_deadline(self) -> float:
        if self._client.head_sent:
            return math.inf
        return self._client.began + self._plan.head_patience * PATIENCE_SHARE

    def _backoff(self, asked: float = 0.0) -> float:
        """Jittered, so that the requests that met one outage do not all return at once."""
        ceiling = min(FIRST_BACKOFF_SECONDS * 2 ** min(self._backoffs, 10), MAX_BACKOFF_SECONDS)
        self._backoffs += 1
        share = self._shared.jitter.uniform(0.5, 1.0)
        after_asked = asked + share * min(asked / 4, FIRST_BACKOFF_SECONDS * 4)
        return max(ceiling * share, after_asked)

    def _signature_is_old(self) -> bool:
        signed_at = self._plan.incoming.signed_at()
        return signed_at is not None and self._shared.wall_clock() - signed_at > MAX_SIGNATURE_AGE_SECONDS

    def _count_for_breaker(self, now: float, attempt: Attempt, failure: Failure) -> None:
        if attempt.sent and failure.category.retryable and not failure.shutdown:
            self._shared.breakers.failed(self._breaker, now, failure.reason)


def _takes(route: Route, reason: str) -> bool:
    return route.fallback is not None and reason in route.fallback.on and route.request is not None


def _is_outage(attempt: Attempt, failure: Failure) -> bool:
    # A load balancer with nothing behind it accepts a connection, and then closes it.
    unanswered = failure.kind in (Kind.CONNECT, Kind.CUT, Kind.DEAD_PATH) and attempt.head is None
    retryable = failure.error is not None and failure.category.retryable
    return not failure.lasting and (unanswered or retryable)


def _retry_after(failure: Failure) -> float:
    return (failure.error and failure.error.retry_after_seconds) or 0.0


def _breaker_key(plan: Plan) -> tuple[str, int, str | None]:
    """One for each host and port. A model whose fallback is on the same server has its own, as it can fail alone."""
    first = plan.route
    same_server = any((route.host, route.port) == (first.host, first.port) for route in plan.fallbacks)
    return first.host, first.port, first.model if same_server else None
