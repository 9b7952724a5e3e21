"""Carry out the strategy's decisions: begin each leading attempt, and bring the exchange to its one end."""

from unstall.guard.actions import Action, Done, Note, Respond
from unstall.guard.attempt.failure import Failure
from unstall.guard.attempt.state import Attempt
from unstall.guard.attempt.timers import Timer, timer_of
from unstall.guard.client.endings import LastActions, ending
from unstall.guard.client.side import ClientSide
from unstall.guard.policy.plan import HAS_UNKNOWN_KEY, Plan
from unstall.guard.race.attempts import Race
from unstall.guard.race.recorder import Recorder
from unstall.guard.shared.state import Shared
from unstall.guard.strategy.base import GiveUp, KeepWaiting, Retry, Strategy
from unstall.guard.strategy.rescue import PATIENCE_SHARE
from unstall.records.vocabulary import AttemptResult, Cause, Kind, Outcome, Phase, Remedy

_REMEDIES = {Cause.REPLAY: Remedy.REPLAY, Cause.FALLBACK: Remedy.FALLBACK}
_NOTHING = LastActions(Remedy.NONE, [])


class Recovery:
    def __init__(
        self,
        plan: Plan,
        shared: Shared,
        strategy: Strategy,
        race: Race,
        client: ClientSide,
        recorder: Recorder,
        actions: list[Action],
    ) -> None:
        self.over = False
        """The `Finished` record is out."""
        self.done = False
        """So is the last action."""
        self.next_try: Retry | None = None
        self.failure: Failure | None = None
        """How the first route last failed."""
        self._reported_at: float | None = None
        self._plan = plan
        self._shared = shared
        self._strategy = strategy
        self._race = race
        self._client = client
        self._recorder = recorder
        self._actions = actions
        self._last = _NOTHING

    def begin(self, now: float) -> None:
        plan = self._plan
        self._recorder.started()
        kept = self._shared.kept.take(plan.incoming, now)
        if kept:
            self._answer_from_standby(now, kept)
            return
        if plan.call.generates:
            self._shared.hedges.count_request(now)
        if plan.unsafe == HAS_UNKNOWN_KEY:
            for key in plan.call.unknown_keys:
                advice = "if it has no effects, set replay = true in an [[override]]"
                self._actions.append(Note(f"requests with the unknown key {key} are not replayed or hedged; {advice}"))
        self.next_try = self._strategy.first(now)
        self.tick(now)

    def tick(self, now: float) -> None:
        """Do what has been put off until now."""
        if self.over:
            if not self.done and now >= self._last.not_before:
                self.done = True
                self._actions += [*self._last.actions, Done()]
        elif self.next_try and now >= self.next_try.not_before:
            retry = self.next_try
            self.next_try = None
            if retry.cause is Cause.FALLBACK:
                self._recorder.fell_back(retry.route, retry.reason)
            self._fit_into_patience(now, self._race.open_lead(now, retry.route, retry.cause))

    def fail(self, now: float, attempt: Attempt, failure: Failure, *, relayable: bool = False) -> bool:
        """Act on a failure. Return False if the attempt goes on, which a `relayable` error does when it is final."""
        race = self._race
        if attempt is race.hedge:
            self._strategy.on_hedge_failure(now, attempt, failure)
            race.end(now, attempt, _result(failure), failure, abandoned=True)
            return True
        if attempt.route.fallback is None:
            self.failure = failure
        if race.hedge and not self._client.committed and _may_do_better(race.hedge, failure):
            self._hand_to_hedge(now, attempt, failure)
            return True

        race.drop_hedge(now)
        match self._strategy.on_failure(now, attempt, failure):
            case Retry() as retry:
                self._retry(now, attempt, failure, retry)
            case KeepWaiting():
                self._reported_at = now
                self._recorder.stalled(now, attempt, failure, Remedy.NONE)
                return False
            case GiveUp(reason):
                # A fallback's error speaks of a key and a model that the client does not know.
                if relayable and attempt.route.fallback is None:
                    return False
                self.give_up(now, attempt, failure, reason)
        return True

    def give_up(self, now: float, attempt: Attempt | None, failure: Failure, why: str | None) -> None:
        """End the request with a failure. `attempt` is None between two attempts."""
        told = failure
        if attempt and attempt.route.fallback and self.failure and not self._client.committed and not failure.shutdown:
            told = self.failure
        last = ending(self._plan, self._client, told)
        if failure.ours:
            self._actions.append(Note(f"a request failed inside the proxy: {failure.detail}"))
        elif attempt and failure.kind:
            self._recorder.stalled(now, attempt, failure, last.remedy, why)
        if attempt:
            self._race.end(now, attempt, _result(failure), failure, abandoned=False)
        erred = told.error or (attempt and attempt.route.fallback is None and attempt.error)
        self.finish(now, Outcome.PROVIDER_ERROR if erred else Outcome.ABORTED, attempt, last, told)

    def complete(self, now: float, attempt: Attempt, actions: list[Action]) -> None:
        """End the request with this attempt's whole response, which may be the provider's error."""
        self._race.drop_hedge(now)
        if attempt.error:
            result = AttemptResult.ERROR
            outcome = Outcome.PROVIDER_ERROR
        else:
            self._strategy.on_answer(attempt)
            result = AttemptResult.DELIVERED
            outcome = Outcome.OK if attempt.cause is Cause.FIRST else Outcome.RESCUED
        self._race.end(now, attempt, result, abandoned=False)
        self.finish(now, outcome, attempt, LastActions(Remedy.NONE, actions))

    def finish(
        self, now: float, outcome: Outcome, attempt: Attempt | None, last: LastActions, failure: Failure | None = None
    ) -> None:
        assert not self.over
        self.over = True
        self.next_try = None
        self._last = last
        self._recorder.finished(now, outcome, attempt, failure)
        self.tick(now)

    def forget_ending(self) -> None:
        """The client has left before its ending was due."""
        self._last = _NOTHING

    def client_left(self, now: float) -> None:
        race = self._race
        race.drop_hedge(now)
        lead = race.lead
        if lead is None:
            self.finish(now, Outcome.CANCELLED, None, _NOTHING)
            return
        # Many clients leave at a finish reason.
        had_it_all = lead.phase in (Phase.MARKED, Phase.FINISHED) and not lead.holdback.holding
        if had_it_all or lead.error:
            self.complete(now, lead, [])
            return
        timer = timer_of(lead)
        timeout = timer and self._client.own_timeout(now, lead)
        outcome = Outcome.ABORTED
        if self.is_reported(timer):
            race.end(now, lead, AttemptResult.STALLED, abandoned=False)
        elif timeout:
            failure = Failure(kind=Kind.CLIENT_TIMEOUT, detail=f"the client gave up after {timeout:g} s of silence")
            # Its retry then draws fillers, in case the request is only slow.
            self._shared.repeats.timed_out(self._plan.incoming, now, lead.factor)
            self._recorder.stalled(now, lead, failure, Remedy.NONE)
            race.end(now, lead, AttemptResult.STALLED, failure, abandoned=False)
        else:
            race.end(now, lead, AttemptResult.CANCELLED, abandoned=False)
            outcome = Outcome.CANCELLED
        self.finish(now, outcome, lead, _NOTHING)

    def is_reported(self, timer: Timer | None) -> bool:
        """Whether the silence that this timer measures has had its verdict already, and is only being watched."""
        return timer is not None and self._reported_at is not None and timer.since < self._reported_at

    def _answer_from_standby(self, now: float, response: Respond) -> None:
        self._recorder.timeline.add(now, "standby")
        self._shared.repeats.succeeded(self._plan.incoming)
        self.finish(now, Outcome.RESCUED, None, LastActions(Remedy.NONE, [response]))

    def _hand_to_hedge(self, now: float, attempt: Attempt, failure: Failure) -> None:
        if failure.kind:
            self._recorder.stalled(now, attempt, failure, Remedy.HEDGE)
        self._race.end(now, attempt, _result(failure), failure, abandoned=True)
        hedge = self._race.promote()
        # It is now the replay of a request that may just be slow. An agent's own retry gets the longer limits instead.
        if not self._plan.profile.resends:
            hedge.stretch_limits(self._shared.repeats.factor(self._plan.incoming, now))
        self._fit_into_patience(now, hedge)

    def _retry(self, now: float, attempt: Attempt, failure: Failure, retry: Retry) -> None:
        if failure.kind and retry.cause in _REMEDIES and not failure.refused:
            self._recorder.stalled(now, attempt, failure, _REMEDIES[retry.cause])
        elif retry.cause is not Cause.FALLBACK:
            self._recorder.retrying(failure, retry.not_before - now)
        self._race.end(now, attempt, _result(failure), failure, abandoned=True)
        self.next_try = retry
        self.tick(now)

    def _fit_into_patience(self, now: float, attempt: Attempt) -> None:
        """A later attempt's verdict must reach the client while that still waits for a head."""
        if attempt.number == 1 or self._client.head_sent or self._strategy.waiting:
            return
        deadline = self._client.began + self._plan.head_patience * PATIENCE_SHARE
        # A client that is still here after that has had its timer raised.
        if now < deadline:
            attempt.head_by = deadline


def _may_do_better(hedge: Attempt, failure: Failure) -> bool:
    """A bad key or a bad request will meet the hedge too, unless that is already answering."""
    if failure.error and not failure.category.retryable:
        return hedge.content_bytes > 0
    return not failure.shutdown


def _result(failure: Failure) -> AttemptResult:
    if failure.shutdown:
        return AttemptResult.CANCELLED
    return AttemptResult.STALLED if failure.kind and not failure.ours else AttemptResult.ERROR
