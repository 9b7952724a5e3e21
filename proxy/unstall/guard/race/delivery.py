"""What becomes of an attempt's response: which of it the client gets, and whether it is an answer or a failure."""

from unstall.dialects.base import Category, Event, ProviderError, Role
from unstall.dialects.framing.encoding import DecodeError
from unstall.guard.actions import Abort, Action, End, Note, Respond, Send
from unstall.guard.attempt.body import MAX_SAMPLE_BYTES, UNDECODED, OpaqueBody, ReadBody
from unstall.guard.attempt.failure import EDGE_STATUSES, Failure
from unstall.guard.attempt.state import Attempt
from unstall.guard.client.side import ClientSide
from unstall.guard.inputs import Head
from unstall.guard.policy.plan import Plan
from unstall.guard.race.attempts import Race
from unstall.guard.race.hedging import Hedging
from unstall.guard.race.recovery import Recovery
from unstall.guard.strategy.base import Strategy
from unstall.records.vocabulary import Hold, Kind, Phase

# A client may leave on the status alone, and only the body tells a spent quota from a rate limit.
_ERROR_WAIT_SECONDS = 1.0
_FRAMING_HEADERS = ("content-length", "transfer-encoding", "connection", "keep-alive")
_TRUNCATED = Failure(kind=Kind.TRUNCATED, detail="the body ended with no terminal event")
_CUT_SHORT = Failure(kind=Kind.TRUNCATED, detail="the stream ended inside a tool call")
_UNREADABLE = Failure(error=ProviderError(Category.UNKNOWN), detail="its response is not an answer that we can hold")


class Delivery:
    def __init__(
        self,
        plan: Plan,
        strategy: Strategy,
        race: Race,
        client: ClientSide,
        recovery: Recovery,
        hedging: Hedging,
        actions: list[Action],
    ) -> None:
        self._plan = plan
        self._strategy = strategy
        self._race = race
        self._client = client
        self._recovery = recovery
        self._hedging = hedging
        self._actions = actions
        self._watching = plan.policy.watch_only

    def head(self, now: float, attempt: Attempt, head: Head) -> None:
        if not attempt.open_body(now, head):
            return
        if self._watching:
            self._client.head(now, attempt, decoded=False)
        elif attempt.opaque:
            self._opaque_head(now, attempt, attempt.opaque, head)
        elif attempt is self._race.lead and self._head_is_not_worth_keeping():
            self._client.head(now, attempt, decoded=True)

    def data(self, now: float, attempt: Attempt, data: bytes) -> None:
        if attempt.head is None:
            return
        attempt.heard(now)
        attempt.bytes += len(data)
        if attempt.opaque:
            self._opaque_data(now, attempt, attempt.opaque, data)
            return
        if self._watching:
            self._client.raw(now, attempt, data)
        body = attempt.body
        if body is None:
            return
        try:
            events = body.feed(data)
        except DecodeError as error:
            self._undecodable(now, attempt, error)
            return
        if len(events) == 1 and self._passed_as_plain_content(now, attempt, body, events[0]):
            return
        self._events(now, attempt, body, events)
        # A turn has no body to end. One that cannot be read would never finish, and its timer would close the socket.
        if self._plan.websocket and not self._recovery.over and (attempt.phase is Phase.FINISHED or not body.readable):
            self._recovery.complete(now, attempt, [End()])

    def end(self, now: float, attempt: Attempt) -> None:
        """The upstream body ended cleanly."""
        if attempt.head is None or self.judge_error(now, attempt, whole=True):
            return
        body = attempt.body
        if body is None:
            self._recovery.complete(now, attempt, [End()])
            return
        self._events(now, attempt, body, body.close())
        if attempt.phase is Phase.CLOSED:
            return
        if body.readable and attempt.phase not in (Phase.MARKED, Phase.FINISHED):
            self._recovery.fail(now, attempt, _TRUNCATED)
        else:
            self._conclude(now, attempt, body.rest())

    def broke(self, now: float, attempt: Attempt, failure: Failure) -> None:
        """The attempt cannot go on: its connection has failed, or it is being stopped."""
        if not failure.shutdown and self.judge_error(now, attempt):
            return
        if attempt.phase is not Phase.FINISHED:
            self._recovery.fail(now, attempt, failure)
        elif attempt.error or self._watching:
            self._recovery.complete(now, attempt, [Abort("the provider broke off after its last event")])
        else:
            self.wrap_up(now, attempt)

    def wrap_up(self, now: float, attempt: Attempt) -> None:
        """End a request whose answer or error is whole, but whose body is not."""
        assert attempt.body
        self._conclude(now, attempt, attempt.body.closing())

    def release(self, now: float, attempt: Attempt) -> None:
        """Stop holding, and give the client what has come."""
        self._client.head(now, attempt, decoded=True)
        self._pass(now, attempt, attempt.holdback.release())

    def judge_error(self, now: float, attempt: Attempt, *, whole: bool = False) -> bool:
        """Decide about an error status that is kept back, if one is. Return whether that ended the attempt."""
        opaque = attempt.opaque
        if opaque is None or opaque.kept_until is None:
            return False
        assert attempt.head
        opaque.kept_until = None
        response = None
        if whole:
            headers = {name: value for name, value in attempt.head.headers.items() if name not in _FRAMING_HEADERS}
            response = Respond(attempt.head.status, headers, opaque.kept)
        if self._fail_on_status(now, attempt, attempt.head.status, response):
            return True
        self._pass_unread(now, attempt, opaque.kept)
        return False

    def _head_is_not_worth_keeping(self) -> bool:
        # Behind a kept head a cut becomes a 504, which an SDK would retry though it never retries a cut.
        never_twice = self._plan.call.streaming and self._strategy.obstacle() is not None
        return self._plan.hold is Hold.NONE or never_twice

    def _opaque_head(self, now: float, attempt: Attempt, opaque: OpaqueBody, head: Head) -> None:
        if self._keeps_error(attempt, head.status):
            opaque.kept_until = now + _ERROR_WAIT_SECONDS
        elif attempt is self._race.hedge or self._client.head_sent or attempt.route.fallback:
            self._fail_on_status(now, attempt, head.status, None, relayable=False)
        else:
            self._pass_unread(now, attempt, b"")

    def _keeps_error(self, attempt: Attempt, status: int) -> bool:
        plan = self._plan
        if status < 400 or plan.call.dialect.reader is None:
            return False
        if plan.hold is not Hold.NONE or status in EDGE_STATUSES:
            return True
        # Even under `--hold none`, an error waits if another attempt could take its place.
        return bool(attempt.number > 1 or self._race.hedge or plan.policy.wait_for_provider or plan.fallbacks)

    def _opaque_data(self, now: float, attempt: Attempt, opaque: OpaqueBody, data: bytes) -> None:
        note = opaque.feed(data)
        if note:
            self._actions.append(note)
        attempt.advance_unread(now)
        if opaque.kept_until is None:
            self._client.raw(now, attempt, data)
            return
        opaque.kept += data
        if len(opaque.kept) >= MAX_SAMPLE_BYTES:
            self.judge_error(now, attempt)

    def _fail_on_status(
        self, now: float, attempt: Attempt, status: int, response: Respond | None, *, relayable: bool = True
    ) -> bool:
        failure = Failure(
            error=attempt.error or ProviderError(Category.UNKNOWN),
            status=status,
            response=None if attempt.route.fallback else response,
            detail=f"it answered with status {status}",
        )
        # The head that the client has would not fit this body.
        return self._recovery.fail(now, attempt, failure, relayable=relayable and not self._client.head_sent)

    def _pass_unread(self, now: float, attempt: Attempt, data: bytes) -> None:
        self._hedging.won(now, attempt)
        self._client.head(now, attempt, decoded=False)
        self._client.raw(now, attempt, data)

    def _undecodable(self, now: float, attempt: Attempt, error: DecodeError) -> None:
        if self._watching:
            attempt.body = None
            self._actions.append(UNDECODED)
        else:
            self.broke(now, attempt, Failure(kind=Kind.CUT, detail=f"the body cannot be decoded: {error}"))

    def _passed_as_plain_content(self, now: float, attempt: Attempt, body: ReadBody, event: Event) -> bool:
        """What `_events` comes to for nearly every chunk: more of an answer that is under way, with nothing held."""
        if event.role is not Role.CONTENT or not event.advances or event.completes_tool or event.ends_block:
            return False
        if attempt.phase is not Phase.STREAMING or self._client.committed is not attempt or self._race.hedge:
            return False
        if self._watching or body.note or body.reader.cut_short or not attempt.holdback.is_open:
            return False
        attempt.content_bytes += len(event.raw)
        attempt.progressed(now, body)
        self._client.send(now, Send([event.raw]))
        return True

    def _events(self, now: float, attempt: Attempt, body: ReadBody, events: list[Event]) -> None:
        race = self._race
        was_finished = attempt.phase is Phase.FINISHED
        progress = attempt.advance(now, body, events)
        if body.note:
            self._actions.append(body.note)
            body.note = None
        if self._watching:
            return
        error = body.reader.error
        if error and not was_finished and self._fail_in_band(now, attempt, body, error, events):
            return
        if race.hedge:
            if attempt is race.hedge and not body.readable:
                self._recovery.fail(now, attempt, _UNREADABLE)
                return
            if attempt is not race.hedge and progress:
                self._hedging.lead_stirred(now, attempt, race.hedge)

        released = attempt.holdback.admit(events)
        if attempt.holdback.overflowed:
            attempt.holdback.overflowed = False
            self._actions.append(Note("a stream was released before its end: the cap on held bytes was reached"))
        if released:
            self._pass(now, attempt, released)
        elif attempt is race.lead or (progress and not self._plan.profile.resends):
            # With no proxy, a hedge's bytes would not have reset an agent's timer.
            self._client.withhold(now, events)
        if body.reader.cut_short and attempt.phase is not Phase.CLOSED:
            self._recovery.fail(now, attempt, _CUT_SHORT)

    def _fail_in_band(
        self, now: float, attempt: Attempt, body: ReadBody, error: ProviderError, events: list[Event]
    ) -> bool:
        """Return False if the provider's error is to be relayed as it is."""
        if self._client.committed is attempt:
            first = next((index for index, event in enumerate(events) if event.role is Role.ERROR), len(events))
            before = events[:first]
            relayable = self._client_understands(error)
            if not relayable:
                self._pass(now, attempt, attempt.holdback.admit(before))
        else:
            # With nothing to spare the client, we can put a retryable error in the form that it retries.
            # On a WebSocket that form would be a closed socket, which says less than the error does.
            relayable = not error.disguised and (self._plan.websocket or not error.category.retryable)
        if error.code == "html_page" and self._plan.needs_proof and self._strategy.obstacle():
            relayable = True  # This may be a web app, whose page is its answer.
        failure = Failure(
            error=error,
            detail="it sent an error inside a 200",
            # A fallback's message could echo its key.
            quote=None if attempt.route.fallback else body.reader.error_message,
        )
        return self._recovery.fail(now, attempt, failure, relayable=relayable)

    def _client_understands(self, error: ProviderError) -> bool:
        if error.disguised:
            return False
        # A rate limit's event tells how long to wait, which an ending cannot.
        worth_a_retry = error.category.retryable and error.category is not Category.RATE_LIMIT
        return not (worth_a_retry and self._plan.profile.stops_at_error_events)

    def _pass(self, now: float, attempt: Attempt, events: list[Event], tail: bytes | None = None) -> None:
        """`tail` is given once the answer is known to be whole."""
        client = self._client
        if client.committed is not attempt:
            if client.committed:
                self._stand_by(now, attempt, events, tail)
                return
            if not events:
                return
            if client.commits(events):
                self._hedging.won(now, attempt)
                self._head_of_document(now, attempt)
            elif attempt is self._race.hedge:
                return
        if events:
            client.events(now, attempt, events)

    def _head_of_document(self, now: float, attempt: Attempt) -> None:
        """A document goes out as it came, so its length holds, and shows the client a cut."""
        head = attempt.head
        if head and head.sized and not head.encoding and not self._plan.call.streaming:
            self._client.head(now, attempt, decoded=False)

    def _stand_by(self, now: float, hedge: Attempt, events: list[Event], tail: bytes | None) -> None:
        assert hedge.body
        if hedge.phase is Phase.FINISHED:
            self._hedging.keep(now, hedge, events, hedge.body.closing() if tail is None else tail)
        else:
            self._recovery.fail(now, hedge, _UNREADABLE)  # It has outgrown the cap on held bytes.

    def _conclude(self, now: float, attempt: Attempt, tail: bytes) -> None:
        attempt.finish(now)
        if self._watching:
            self._recovery.complete(now, attempt, [End()])
            return
        self._pass(now, attempt, attempt.holdback.release(), tail)
        if not self._recovery.over:
            self._client.head(now, attempt, decoded=True)
            self._recovery.complete(now, attempt, [Send([tail]), End()] if tail else [End()])
