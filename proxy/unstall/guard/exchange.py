"""One request of a client, and all its attempts: a state machine that takes inputs and the time, and returns actions.

The rules, which tests/guard/test_state_machine.py checks on random orders of inputs:

1. An exchange ends exactly once, with one `Finished` record and `Done`. After that it ignores all input.
2. The client gets events of one attempt only: the first whose holdback releases something other than an error.
3. Only whole events go out, so an ending never lands in the middle of one.
4. A body ends cleanly only after a whole answer, the provider's own error, or bytes that we cannot read.
5. A request that is not safe to send twice is sent once, and an error that no retry can mend is not retried.
6. At most two attempts are live. Each is closed exactly once, with one `AttemptEnded` record.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from msgspec import structs

from unstall.dialects.base import Call
from unstall.dialects.errors import categorize
from unstall.guard import inputs
from unstall.guard.actions import Action, Close, Open, OpenWitness
from unstall.guard.attempt.failure import Failure
from unstall.guard.attempt.state import Attempt, Signal
from unstall.guard.attempt.timers import Timer, describe, timer_of
from unstall.guard.client.endings import error_response
from unstall.guard.client.side import ClientSide
from unstall.guard.drill import FAKED, Drill, FaultFilter
from unstall.guard.policy.incoming import Incoming
from unstall.guard.policy.plan import Plan, Policy, make_plan
from unstall.guard.race.attempts import Race
from unstall.guard.race.delivery import Delivery
from unstall.guard.race.fillers import Fillers
from unstall.guard.race.hedging import Hedging
from unstall.guard.race.recorder import Recorder
from unstall.guard.race.recovery import Recovery
from unstall.guard.shared.state import Shared
from unstall.guard.strategy.base import Strategy
from unstall.guard.strategy.rescue import Rescue
from unstall.guard.strategy.watch import Watch
from unstall.guard.view import flow_of
from unstall.records.views import Flow, Tcp
from unstall.records.vocabulary import Kind, Phase
from unstall.text import clip

_KILLED = Failure(kind=Kind.MANUAL, detail="stopped with `unstall kill`")
_SHUTDOWN = Failure(kind=Kind.MANUAL, detail="the proxy is shutting down", lasting=True, shutdown=True)
_DEAD = Failure(kind=Kind.DEAD_PATH, detail="its connection does not answer, though a new one to the same address does")


def open_exchange(
    policy: Policy,
    shared: Shared,
    request_id: str,
    incoming: Incoming,
    call: Call,
    now: float,
    *,
    websocket: bool = False,
    drill: Drill | None = None,
) -> "Exchange":
    provider = shared.providers.name(clip(incoming.host) or "unknown", incoming.port)
    plan = make_plan(
        policy, incoming, call, request_id=request_id, provider=provider, at=shared.wall_clock(), websocket=websocket
    )
    fault = drill.take(plan) if drill else None
    if fault:
        plan = replace(plan, request=structs.replace(plan.request, drill=True))
    return Exchange(plan, shared, now, fault)


class Exchange:
    def __init__(self, plan: Plan, shared: Shared, now: float, fault: FaultFilter | None = None) -> None:
        self.plan = plan
        self._shared = shared
        self._fault = fault
        self._actions: list[Action] = []
        """The parts below add to it, and each call hands it over."""
        client = ClientSide(plan, self._actions, now)
        recorder = Recorder(plan, shared, client, self._actions, now)
        race = Race(plan, shared, recorder, self._actions)
        strategy: Strategy = Rescue(plan, shared, client)
        if plan.policy.watch_only:
            strategy = Watch(strategy, plan.route)
        self._client = client
        self._recorder = recorder
        self._race = race
        self._strategy = strategy
        self._recovery = Recovery(plan, shared, strategy, race, client, recorder, self._actions)
        self._hedging = Hedging(plan, shared, strategy, race, client, recorder, self._recovery)
        self._delivery = Delivery(plan, strategy, race, client, self._recovery, self._hedging, self._actions)
        self._fillers = Fillers(plan, strategy, race, client, self._delivery)

    @property
    def closed(self) -> bool:
        return self._recovery.done

    @property
    def busy_since(self) -> float:
        """The last time at which content both came in and went out. Ticks just after it would do nothing."""
        lead = self._race.lead
        if lead is None or lead.phase is not Phase.STREAMING or self._race.hedge:
            return -math.inf
        return min(lead.last_progress, self._client.last_sent)

    def is_live(self, attempt: int) -> bool:
        return self._race.live(attempt) is not None

    def overdue(self, now: float) -> bool:
        """Whether a tick now would give the leading attempt a verdict, or a hedge."""
        lead = self._race.lead
        if lead is None:
            return False
        return self._expired(now, lead) is not None or now >= (self._hedging.due_at(now) or math.inf)

    def view(self, now: float, tcp: Mapping[int, Tcp], client_behind: bool) -> Flow:
        return flow_of(
            now,
            self.plan,
            self._race,
            self._recovery,
            self._recorder,
            hedge_at=self._hedging.due_at(now),
            tcp=tcp,
            client_behind=client_behind,
        )

    def handle(self, now: float, happened: inputs.Input) -> list[Action]:
        for each in self._fault.filter(now, happened) if self._fault else (happened,):
            self._handle(now, each)
        return self._hand_over()

    def data(self, now: float, number: int, data: bytes) -> list[Action]:
        """The same as `handle` with `GotData`, for the cost of one chunk."""
        attempt = self._race.lead
        if self._fault or attempt is None or attempt.number != number:
            return self.handle(now, inputs.GotData(number, data))
        self._delivery.data(now, attempt, data)
        return self._hand_over()

    def _hand_over(self) -> list[Action]:
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def _handle(self, now: float, happened: inputs.Input) -> None:
        if self._recovery.over:
            if isinstance(happened, inputs.ClientLeft):
                self._recovery.forget_ending()
            self._recovery.tick(now)
            return
        lead = self._race.lead
        match happened:
            case inputs.Tick():
                self._tick(now)
            case inputs.Begin():
                self._recovery.begin(now)
            case inputs.ClientBehind(seconds):
                if lead:
                    lead.excuse(seconds, now)
            case inputs.ClientSpoke(message):
                if lead and lead.reading:
                    self._client_spoke(now, lead, message)
            case inputs.ClientLeft():
                self._recovery.client_left(now)
            case inputs.Shutdown():
                self._stop(now, _SHUTDOWN)
            case inputs.Kill(None):
                self._stop(now, _KILLED)
            case _:
                attempt = self._race.live(happened.attempt or 0)
                if attempt:
                    self._handle_for(now, attempt, happened)

    def _handle_for(self, now: float, attempt: Attempt, happened: inputs.Input) -> None:
        match happened:
            case inputs.GotData(_, data):
                self._delivery.data(now, attempt, data)
            case inputs.Connected(_, peer):
                if not attempt.sent:
                    self._strategy.on_sent(attempt)
                attempt.connected(now, peer)
            case inputs.GotHead(_, head):
                self._delivery.head(now, attempt, head)
            case inputs.GotEnd():
                self._delivery.end(now, attempt)
            case inputs.GotFrame():
                attempt.heard(now)
            case inputs.Uploading() if attempt.phase is Phase.WAITING:
                attempt.restart_timers(now)
            case inputs.WasStale() if attempt.move(Signal.STALE_CONNECTION):
                attempt.restart_timers(now)
                self._actions += [Close(attempt.number), Open(attempt.number, attempt.route, fresh=True)]
            case inputs.NotConnected(_, detail, ours, lasting):
                failure = Failure(kind=Kind.CONNECT, detail=detail, refused=True, ours=ours, lasting=lasting or ours)
                self._recovery.fail(now, attempt, failure)
            case inputs.Broke(_, kind, detail):
                self._delivery.broke(now, attempt, Failure(kind=kind, detail=detail))
            case inputs.Kill():
                self._delivery.broke(now, attempt, _KILLED)
            case inputs.Probed(_, tcp, suspect):
                attempt.path.probed(tcp, suspect=suspect)
                self._watch_path(now, attempt)
            case inputs.Witnessed(_, True):
                attempt.path.witness_connected(now)
            case inputs.FakedError(_, status):
                self._fake_error(now, attempt, status)

    def _tick(self, now: float) -> None:
        self._recovery.tick(now)
        race = self._race
        if race.hedge:
            self._run_timer(now, race.hedge)
        if race.lead:
            self._run_timer(now, race.lead)
        if race.lead:
            self._hedging.tick(now, race.lead)
        if not self._recovery.over and not self.plan.policy.watch_only:
            self._fillers.tick(now)

    def _run_timer(self, now: float, attempt: Attempt) -> None:
        if attempt.opaque and attempt.opaque.kept_until is not None:
            if now >= attempt.opaque.kept_until:
                self._delivery.judge_error(now, attempt)
            return
        timer = self._expired(now, attempt)
        if timer is None:
            return
        if timer.kind is None:
            self._delivery.wrap_up(now, attempt)
            return
        self._shared.repeats.timed_out(self.plan.incoming, now, attempt.factor)
        self._recovery.fail(now, attempt, Failure(kind=timer.kind, detail=describe(attempt, timer)))

    def _expired(self, now: float, attempt: Attempt) -> Timer | None:
        timer = timer_of(attempt)
        if timer is None or now < timer.due:
            return None
        if self.plan.policy.watch_only and (timer.kind is None or self._recovery.is_reported(timer)):
            return None
        return timer

    def _watch_path(self, now: float, attempt: Attempt) -> None:
        if self.plan.policy.watch_only:
            return
        if attempt.path.is_dead(now):
            self._delivery.broke(now, attempt, _DEAD)
            return
        if attempt is self._race.lead:
            self._hedging.tick(now, attempt)
        # A hedge beside a suspect lead is its witness and its remedy at once, unless it is only on standby.
        hedged = attempt is self._race.lead and self._race.hedge and not self._client.committed
        if not hedged and attempt.path.wants_witness(now):
            self._actions.append(OpenWitness(attempt.number))

    def _client_spoke(self, now: float, lead: Attempt, message: bytes) -> None:
        assert lead.body
        was_awaited = lead.body.reader.awaits_client
        lead.body.reader.client_sent(message)
        if was_awaited:
            lead.restart_timers(now)

    def _stop(self, now: float, failure: Failure) -> None:
        self._race.drop_hedge(now)
        if self._race.lead:
            self._delivery.broke(now, self._race.lead, failure)
        else:
            self._recovery.give_up(now, None, failure, None)

    def _fake_error(self, now: float, attempt: Attempt, status: int) -> None:
        response = error_response(self.plan.call.dialect, status, f"unstall: {FAKED}", {"retry-after": "1"})
        error = categorize(status, response.headers, response.body)
        self._recovery.fail(now, attempt, Failure(error=error, status=status, response=response, detail=FAKED))
