"""The one store of agent state, behind `status`, the page, notifications and `run`'s result.

The rules:
- A conversation is a client's name and its session id. Clients that send no id share one conversation.
- A side request decides nothing. Until a conversation offers tools, nobody can tell its title request from its
  work, so such requests count, and the first request with tools erases all that they decided.
- A failure stands until the conversation's next request. It shows once no other request is open.
- In a conversation with an id, a newer open request has already replaced the one that fails.
- A client that hangs up has not failed.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from unstall.records.lifecycle import CaRejected, Finished, Record, Replayed, Request, Stalled, Started, Tunnelled
from unstall.records.views import Flow
from unstall.records.vocabulary import Outcome, Remedy
from unstall.report.readers import Readers
from unstall.report.status import (
    Began,
    Cancelled,
    Change,
    Failed,
    ModelChanged,
    Recovered,
    Row,
    State,
    Totals,
    by_attention,
)

QUIET_SECONDS = 60.0
MAX_CONVERSATIONS = 1000
"""Past this, the oldest idle one is forgotten, or else the oldest failed one. One with an open request never is."""
MAX_NAMES = 100
"""The cap on each list of hosts or models."""

type Key = tuple[str, str | None]


@dataclass(slots=True)
class _Conversation:
    latest: Request
    since: float
    offered_tools: bool = False
    open: dict[str, int] = field(default_factory=dict)
    """The tick at which each open request began."""
    replaying: dict[str, float] = field(default_factory=dict)
    failure: Finished | None = None
    unrecovered: Finished | None = None
    """The last failure that was announced, until an answer succeeds."""
    failing_since: float | None = None
    """When a row of failures began that no answer and no hang-up has broken."""
    failed_tick: int = 0
    began_tick: int = 0
    answered_tick: int = 0
    model: str | None = None
    previous_model: str | None = None
    model_changed_at: float | None = None
    models: dict[str, int] = field(default_factory=dict)
    """The tick at which each model was first asked for."""


class Store:
    """Use it on the event loop only. Ticks number the records, since wall time can jump."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        self.totals = Totals()
        self._conversations: dict[Key, _Conversation] = {}
        self._subscribers = Readers[Change]()
        self._tick = self._run_tick = 0

    def subscribe(self, subscriber: Callable[[Change], None]) -> None:
        """Call `subscriber` with each change, once the store shows it."""
        self._subscribers.add(subscriber)

    def on_record(self, record: Record) -> None:
        self._tick += 1
        match record:
            case Started(request=request):
                self._start(request)
            case Stalled(request=request):
                self.totals.stalls += 1
                if record.remedy is Remedy.REPLAY and (conversation := self._deciding(request)):
                    conversation.replaying[request.id] = record.at
            case Replayed(request=request):
                if conversation := self._deciding(request):
                    conversation.replaying.pop(request.id, None)
            case Finished():
                self._finish(record)
            case Tunnelled(host=host):
                _count(self.totals.tunnelled, host)
            case CaRejected(host=host):
                _count(self.totals.ca_rejected, host)

    def rows(
        self, flows: Iterable[Flow] = (), undelivered: Callable[[str, str | None], int] = lambda *_: 0
    ) -> list[Row]:
        """Those that need attention come first. The open flows tell `quiet` from `working`."""
        waits = {
            flow.id: flow.age_seconds if flow.since_progress_seconds is None else flow.since_progress_seconds
            for flow in flows
        }
        rows = (self._row(each, waits, undelivered(*key)) for key, each in self._conversations.items())
        return sorted(rows, key=by_attention)

    def is_side(self, request: Request) -> bool:
        conversation = self._conversations.get((request.agent, request.session))
        return not request.generates or (not request.has_tools and bool(conversation and conversation.offered_tools))

    def models(self) -> list[str]:
        """The conversations' main models, in the order of their first use."""
        uses = sorted((tick, model) for each in self._conversations.values() for model, tick in each.models.items())
        return list(dict.fromkeys(model for _, model in uses))[:MAX_NAMES]

    def begin_run(self) -> None:
        """The command is started anew. It retries what has failed, and a client with no id begins its work again."""
        self._run_tick = self._tick
        for conversation in self._conversations.values():
            if conversation.latest.session is None:
                conversation.offered_tools, conversation.model = False, None
            if conversation.failure:
                self._subscribers.tell(Cancelled(conversation.failure.request))

    def failure(self) -> Finished | None:
        """The failure that this run's work ended on: the last one that nobody has moved on from."""
        failed = [each for each in self._conversations.values() if each.failure and each.failed_tick > self._run_tick]
        # A conversation's own failure says more than its subagent's.
        failed.sort(key=lambda each: (each.latest.parent is None, each.failed_tick), reverse=True)
        roots = [each.began_tick for each in self._conversations.values() if each.latest.parent is None]
        moved_on = max(roots, default=0)
        return next((e.failure for e in failed if e.failed_tick > moved_on and not self._parent_went_on(e)), None)

    def _parent_went_on(self, failed: _Conversation) -> bool:
        request, seen = failed.latest, {failed.latest.session}
        while request.parent and request.parent not in seen:
            seen.add(request.parent)
            if not (parent := self._conversations.get((request.agent, request.parent))):
                break
            if max(parent.began_tick, parent.answered_tick) > failed.failed_tick:
                return True
            request = parent.latest
        return False

    def _deciding(self, request: Request) -> _Conversation | None:
        conversation = self._conversations.get((request.agent, request.session))
        return conversation if conversation and request.id in conversation.open else None

    def _start(self, request: Request) -> None:
        self.totals.requests += 1
        if request.generates or request.model:
            self.totals.model_requests += 1
        else:
            _count(self.totals.other_hosts, request.host)
        if self.is_side(request):
            return
        key, now = (request.agent, request.session), self.clock()
        # Taken out and put back, so that the oldest conversation is always first.
        conversation = self._conversations.pop(key, None) or _Conversation(request, now)
        if request.has_tools and not conversation.offered_tools:
            earlier_runs = {model: tick for model, tick in conversation.models.items() if tick <= self._run_tick}
            conversation = _Conversation(
                request, now, offered_tools=True, unrecovered=conversation.unrecovered, models=earlier_runs
            )
        self._make_room()
        self._conversations[key] = conversation

        if not conversation.open:
            conversation.since = now
        conversation.latest, conversation.failure = request, None
        conversation.open[request.id] = conversation.began_tick = self._tick
        previous, conversation.model = conversation.model, request.model or conversation.model
        if request.model and len(conversation.models) < MAX_NAMES:
            conversation.models.setdefault(request.model, self._tick)
        if previous and previous != conversation.model:
            conversation.previous_model, conversation.model_changed_at = previous, now
            self._subscribers.tell(ModelChanged(request, previous))
        self._subscribers.tell(Began(request))

    def _finish(self, finished: Finished) -> None:
        request = finished.request
        self.totals.rescued += finished.outcome is Outcome.RESCUED
        self.totals.input_tokens += finished.input_tokens or 0
        self.totals.output_tokens += finished.output_tokens or 0
        if not (conversation := self._deciding(request)):
            return
        began = conversation.open.pop(request.id)
        conversation.replaying.pop(request.id, None)
        answered, now = finished.outcome in (Outcome.OK, Outcome.RESCUED), self.clock()
        if answered:
            conversation.answered_tick = self._tick
        if answered or finished.outcome is Outcome.CANCELLED:
            conversation.failing_since = None
        elif request.session is None or all(tick < began for tick in conversation.open.values()):
            conversation.failure, conversation.failed_tick = finished, self._tick
            conversation.failing_since = conversation.failing_since or now
        if not conversation.open:
            conversation.since = now

        if failure := conversation.failure:
            if not conversation.open:
                conversation.unrecovered = failure
                self._subscribers.tell(Failed(failure.request, failure, now - (conversation.failing_since or now)))
        elif answered and (failure := conversation.unrecovered):
            conversation.unrecovered = None
            self._subscribers.tell(Recovered(request, finished, failure))
        elif finished.outcome is Outcome.CANCELLED and not conversation.open:
            self._subscribers.tell(Cancelled(request))

    def _make_room(self) -> None:
        while len(self._conversations) >= MAX_CONVERSATIONS:
            idle = (key for key, each in self._conversations.items() if not each.open and not each.failure)
            failed = (key for key, each in self._conversations.items() if not each.open)
            if not (key := next(idle, None) or next(failed, None)):
                return
            del self._conversations[key]

    def _row(self, conversation: _Conversation, waits: Mapping[str, float], undelivered: int) -> Row:
        state, since, request, category = State.IDLE, conversation.since, conversation.latest, None
        if conversation.replaying:
            state, since = State.RETRYING, min(conversation.replaying.values())
        elif conversation.open:
            state = State.WORKING
            if (wait := min(waits.get(id, 0.0) for id in conversation.open)) >= QUIET_SECONDS:
                state, since = State.QUIET, round(self.clock() - wait + QUIET_SECONDS, 1)
        elif failure := conversation.failure:
            state, request, category = State.FAILED, failure.request, failure.category
        return Row(
            agent=request.agent,
            session=request.session,
            parent=request.parent,
            state=state,
            category=category,
            provider=request.provider,
            model=request.model or conversation.model,
            since=since,
            undelivered=undelivered,
            previous_model=conversation.previous_model,
            model_changed_at=conversation.model_changed_at,
        )


def _count(hosts: Counter[str], host: str) -> None:
    if host in hosts or len(hosts) < MAX_NAMES:
        hosts[host] += 1
