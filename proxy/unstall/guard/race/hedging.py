"""Start a second attempt beside a quiet one, and settle which of the two wins. docs/hedging.md has the rules."""

from unstall.dialects.base import Event
from unstall.guard.actions import Respond
from unstall.guard.attempt.failure import Failure
from unstall.guard.attempt.state import Attempt
from unstall.guard.attempt.timers import timer_of
from unstall.guard.client.endings import ending
from unstall.guard.client.side import ClientSide
from unstall.guard.policy.plan import Plan
from unstall.guard.policy.profiles import SameRetry
from unstall.guard.policy.routes import Route
from unstall.guard.race.attempts import Race
from unstall.guard.race.recorder import Recorder, wait_key
from unstall.guard.race.recovery import Recovery
from unstall.guard.shared.state import Shared
from unstall.guard.shared.waits import MIN_SECONDS
from unstall.guard.strategy.base import Strategy
from unstall.records.vocabulary import AttemptResult, HedgeResult, Hold, Kind, Outcome, Phase, Remedy

# After a hedge that got no connection. It cost nothing, so another may follow.
_UNSENT_PAUSE_SECONDS = 5.0
_OVER_BUDGET_PAUSE_SECONDS = 1.0


class Hedging:
    def __init__(
        self,
        plan: Plan,
        shared: Shared,
        strategy: Strategy,
        race: Race,
        client: ClientSide,
        recorder: Recorder,
        recovery: Recovery,
    ) -> None:
        self._plan = plan
        self._shared = shared
        self._strategy = strategy
        self._race = race
        self._client = client
        self._recorder = recorder
        self._recovery = recovery
        self._not_before = 0.0
        self._over_budget = False
        self._latest: Attempt | None = None
        self._on_timer = False
        """The latest hedge was charged to the budget. Otherwise a suspect path started it."""
        self._watched = False

    def due_at(self, now: float) -> float | None:
        """When the lead gets a hedge if it stays quiet. None while the budget is refusing one."""
        lead = self._race.lead
        if lead is None or self._race.hedge or self._route(now, lead) is None:
            return None
        threshold = self._threshold(lead)
        if threshold is None or (self._over_budget and now >= lead.gaps.since + threshold):
            return None
        return max(lead.gaps.since + threshold, self._not_before)

    def tick(self, now: float, lead: Attempt) -> None:
        hedge = self._race.hedge
        if hedge:
            self._reconsider(now, lead, hedge)
            return
        if self._latest:
            self._settle_budget(now, self._latest)
        if now < self._not_before:
            return
        # Beside part of an answer, the witness is quicker than a whole second answer.
        on_timer = not lead.path.suspect
        if not (self._is_quiet(now, lead) if on_timer else self._client.committed is None):
            return
        route = self._route(now, lead)
        if route is None:
            return
        if on_timer and not self._shared.hedges.take(now, self._plan.policy.hedge_budget):
            self._refuse(now)
            return
        self._on_timer = on_timer
        self._begin(now, lead, route)

    def lead_stirred(self, now: float, lead: Attempt, hedge: Attempt) -> None:
        if self._client.committed or lead.content_bytes >= hedge.content_bytes:
            self._race.drop_hedge(now)

    def won(self, now: float, winner: Attempt) -> None:
        """The client is about to get this attempt's first events."""
        race = self._race
        saved = None
        if winner is race.hedge and race.lead:
            saved = self._overtake(now, race.lead, Remedy.HEDGE)
            race.promote()
        race.drop_hedge(now)
        race.decide(now, winner, HedgeResult.FAILED if winner.error else HedgeResult.WON, saved)
        self._recorder.resumed(now, winner)

    def keep(self, now: float, hedge: Attempt, events: list[Event], tail: bytes) -> None:
        """A hedge on standby has its whole answer. End the client's stream, so that its retry collects that."""
        lead = self._race.lead
        assert lead
        assert hedge.head
        content_type = hedge.head.headers.get("content-type", self._plan.call.dialect.content_type)
        body = b"".join(event.raw for event in events) + tail
        self._shared.kept.keep(self._plan.incoming, Respond(200, {"content-type": content_type}, body), now)

        failure = _overtaken(now, lead)
        last = ending(self._plan, self._client, failure)
        saved = self._overtake(now, lead, last.remedy, "its retry will get the answer of its hedge")
        self._race.decide(now, hedge, HedgeResult.WON, saved)
        self._recorder.resumed(now, hedge)
        self._strategy.on_answer(hedge)
        self._race.end(now, hedge, AttemptResult.KEPT, abandoned=False)
        self._recovery.finish(now, Outcome.ABORTED, hedge, last, failure)

    def _begin(self, now: float, lead: Attempt, route: Route) -> None:
        standby = self._client.committed is not None
        self._recorder.hedge_began(now, lead, standby=standby)
        if self._plan.policy.watch_only:
            self._watched = True
            return
        if route.fallback:
            self._recorder.fell_back(route, "hedge")
        # Even under `--hold none`, a hedge must show content before it may take the lead's place.
        hold = Hold.ALL if standby or self._plan.hold is Hold.ALL else Hold.START
        self._latest = self._race.open_hedge(now, route, hold)
        # A server that runs tools can send a terminator after each round, and one round is not an answer to keep.
        self._latest.holdback.outlasts_terminator = standby and self._plan.call.server_tools

    def _refuse(self, now: float) -> None:
        self._not_before = now + _OVER_BUDGET_PAUSE_SECONDS
        if not self._over_budget:
            self._over_budget = True
            self._recorder.hedge_ended(now, HedgeResult.OVER_BUDGET)

    def _settle_budget(self, now: float, ended: Attempt) -> None:
        self._latest = None
        if ended.sent:
            return
        self._not_before = now + _UNSENT_PAUSE_SECONDS
        if self._on_timer:
            self._shared.hedges.give_back(ended.began)

    def _reconsider(self, now: float, lead: Attempt, hedge: Attempt) -> None:
        path_is_back = not self._on_timer and not lead.path.suspect
        if path_is_back and not self._is_quiet(now, lead):
            self._race.drop_hedge(now)
        elif hedge.route.fallback is None and not hedge.may_be_whole and self._is_quiet(now, hedge):
            # Two quiet attempts point at the route, so the next hedge goes to another if there is one.
            route = self._route(now, lead)
            if route and route.fallback and self._shared.hedges.has_room(now, self._plan.policy.hedge_budget):
                self._recovery.fail(now, hedge, _overtaken(now, hedge))

    def _overtake(self, now: float, lead: Attempt, remedy: Remedy, why_no_replay: str | None = None) -> float | None:
        """Return how much longer its limit had to run."""
        timer = timer_of(lead)
        failure = _overtaken(now, lead)
        self._recorder.stalled(now, lead, failure, remedy, why_no_replay)
        self._race.end(now, lead, AttemptResult.STALLED, failure, abandoned=True)
        return round(max(0.0, timer.due - now), 3) if timer else None

    def _route(self, now: float, lead: Attempt) -> Route | None:
        """Where a hedge for this attempt could go. None if it must not have one."""
        plan = self._plan
        if plan.hedge_after == "off" or self._watched or not plan.call.dialect.reader or plan.exempt:
            return None
        if lead.phase is Phase.CONNECTING or lead.may_be_whole or lead.route.fallback:
            return None
        if lead.head and lead.reading is None:
            return None
        standby = self._client.committed is not None
        if plan.policy.watch_only:
            standby = lead.first_content_at is not None and plan.policy.hold is not Hold.ALL
        if standby and not self._retry_is_the_same():
            return None
        return self._strategy.hedge_route(now, standby=standby)

    def _retry_is_the_same(self) -> bool:
        client = self._client
        # An agent that has a whole tool call may have run it, and the kept answer would have it run again.
        if client.tool_call_seen or not self._plan.call.streaming:
            return False
        same_retry = self._plan.profile.same_retry
        if same_retry is SameRetry.BEFORE_A_BLOCK_ENDS:
            return not client.block_ended
        return same_retry is SameRetry.ALWAYS

    def _is_quiet(self, now: float, attempt: Attempt) -> bool:
        quiet = now - attempt.gaps.since
        if quiet < MIN_SECONDS and self._plan.hedge_after == "auto":
            return False
        threshold = self._threshold(attempt)
        return threshold is not None and quiet >= threshold

    def _threshold(self, attempt: Attempt) -> float | None:
        call = self._plan.call
        hedge_after = self._plan.hedge_after
        if hedge_after == "off" or not call.generates:
            return None
        if hedge_after != "auto":
            return hedge_after
        timer = timer_of(attempt)
        # These are slow by design, or give no sign of progress to learn from.
        if call.flex or attempt.route.local or not call.streaming or timer is None:
            return None
        learned = self._shared.waits.threshold(wait_key(attempt.route, attempt.gaps.wait))
        return max(MIN_SECONDS, min(learned, timer.limit / 2))


def _overtaken(now: float, attempt: Attempt) -> Failure:
    return Failure(kind=Kind.OVERTAKEN, detail=f"no progress for {now - attempt.gaps.since:.0f} s")
