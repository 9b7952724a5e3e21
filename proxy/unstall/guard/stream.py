"""The guard of one request: a state machine that takes events and the time, and returns actions.

An attempt moves through the phases in order:

    connecting -> waiting -> preamble -> streaming -> finished -> closed

A verdict in any phase before `finished` either starts a new attempt or closes the request. The rules:

1. A request is closed exactly once, with one `Finished` record. A closed guard ignores all input.
2. The client gets events of one attempt only. A replay needs a client that has had none.
3. Only whole events go out, so an ending never lands in the middle of one.
4. A body ends cleanly only after a finishing event, the provider's own error, or bytes that we cannot read.
5. A provider's error is relayed, never replayed.
"""

from unstall.dialects.base import Event, Role
from unstall.dialects.framing.encoding import DecodeError
from unstall.guard.actions import Abort, Action, Connect, Disconnect, End, Note, Send
from unstall.guard.attempt.body import Answer, Head
from unstall.guard.attempt.state import Attempt, Timer
from unstall.guard.client import ClientSide
from unstall.guard.policy.plan import Plan, Policy
from unstall.guard.recorder import Ledger
from unstall.records.vocabulary import Hold, Kind, Outcome, Phase, Remedy, ReplayResult

# AWS refuses a signature after five minutes.
MAX_SIGNATURE_AGE_SECONDS = 240.0


class Guard:
    def __init__(self, policy: Policy, plan: Plan, now: float) -> None:
        self.plan = plan
        self._policy = policy
        self.ledger = Ledger(policy, plan, now)
        self._client = ClientSide(plan, now)
        self.attempt = self._new_attempt(1, now)
        self._shown = self.attempt
        """The latest attempt whose body the client could be given; its dialect shapes fillers and the ending."""

    @property
    def closed(self) -> bool:
        return self.attempt.phase is Phase.CLOSED

    @property
    def busy_since(self) -> float:
        """The last time at which content both came in and went out."""
        return min(self.attempt.last_progress, self._client.last_sent)

    def start(self, now: float) -> list[Action]:
        return [Connect(fresh=False)]

    def connected(self, now: float) -> None:
        if self.attempt.phase is Phase.CONNECTING:
            self.attempt.phase = Phase.WAITING
            self.attempt.restart_timers(now)
            self.ledger.step(now, "connected")

    def reconnect(self, now: float) -> list[Action]:
        """The server closed a pooled connection just as a read-only request went out. That is routine, not a stall."""
        if self.attempt.phase is not Phase.WAITING:
            return []
        self.attempt.phase = Phase.CONNECTING
        self.attempt.restart_timers(now)
        return [Disconnect(), Connect(fresh=True)]

    def uploading(self, now: float) -> None:
        """More of the request has left. The wait for the head counts from its last byte."""
        if self.attempt.phase is Phase.WAITING:
            self.attempt.restart_timers(now)

    def head(self, now: float, head: Head) -> list[Action]:
        attempt = self.attempt
        if attempt.phase is not Phase.WAITING:
            return []
        attempt.open_body(head, now)
        self.ledger.step(now, "head")
        if attempt.answer:
            self._shown = attempt
            return self._client.head(now, decoded=True) if self.plan.hold is Hold.NONE else []
        if self._client.head_sent and self.ledger.last_kind:
            # The head that the client has does not fit this body.
            detail = f"the replay was answered with status {head.status}"
            _, ending = self._client.ending(now, self._shown, self.ledger.last_kind, detail)
            self._close(now, Outcome.ABORTED)
            return [
                Disconnect(),
                *ending,
                Note(f"{detail}, too late to pass that on; the client got the stall's ending"),
            ]
        self._client.committed = True
        if head.status >= 400 and self.plan.call.dialect.reader and self.plan.hold is not Hold.NONE:
            self._client.keep_error(now)
            return []
        return self._client.head(now, decoded=False)

    def data(self, now: float, data: bytes) -> list[Action]:
        attempt = self.attempt
        if attempt.head is None or attempt.phase is Phase.CLOSED:
            return []
        attempt.heard(now)
        attempt.bytes += len(data)
        if attempt.answer is None:
            return self._opaque_data(now, data)
        try:
            events = attempt.answer.feed(data)
        except DecodeError as error:
            return self.broke(now, Kind.CUT, f"the body cannot be decoded: {error}")
        return self._events(now, attempt.answer, events)

    def end(self, now: float) -> list[Action]:
        """The upstream body ended cleanly."""
        attempt = self.attempt
        if attempt.head is None or self.closed:
            return []
        actions = self._client.pass_error(now)
        if answer := attempt.answer:
            events = answer.close()
            if events and not self.plan.call.streaming and attempt.head.sized and not attempt.head.encoding:
                actions += self._client.head(now, decoded=False)  # The document goes out whole, so its length holds.
            actions += self._events(now, answer, events)
            if answer.readable and attempt.phase is not Phase.FINISHED:
                return actions + self._stall(now, Kind.TRUNCATED, "the body ended with no terminal event")
            if rest := answer.rest():
                actions.append(Send([rest]))
        self._close(now, self._outcome())
        return [*actions, End()]

    def broke(self, now: float, kind: Kind, detail: str, *, replay: bool = True) -> list[Action]:
        """The attempt cannot go on: its connection has failed, or it is being stopped."""
        if self.closed:
            return []
        if self.attempt.phase is Phase.FINISHED:
            return self._wrap_up(now, cleanly=self.attempt.error is None)
        return self._client.pass_error(now) + self._stall(now, kind, detail, replay=replay)

    def client_left(self, now: float) -> list[Action]:
        if self.closed:
            return []
        attempt = self.attempt
        if attempt.phase is Phase.FINISHED or attempt.error:
            outcome = self._outcome()
        elif attempt.timer() and (timeout := self._client.own_timeout(now, attempt)):
            detail = f"the client gave up after {timeout:g} s of silence"
            self.ledger.stalled(now, attempt, Kind.CLIENT_TIMEOUT, detail, Remedy.NONE)
            outcome = Outcome.ABORTED
        else:
            outcome = Outcome.CANCELLED
        self._close(now, outcome)
        return [Disconnect()]

    def overdue(self, now: float) -> Timer | None:
        timer = None if self.closed else self.attempt.timer()
        return timer if timer and now >= timer.due else None

    def tick(self, now: float) -> list[Action]:
        attempt = self.attempt
        if self._client.error_due is not None and not self.closed:
            return self._client.pass_error(now) if now >= self._client.error_due else []
        if self.closed or (timer := attempt.timer()) is None:
            # With no deadline of ours, nothing may be kept back, and the client's own timer must keep running.
            return self._release(now)
        if now >= timer.due:
            if timer.kind is None:
                return self._wrap_up(now, cleanly=True)
            self._policy.repeats.timed_out(self.plan.fingerprint, now, attempt.factor)
            return self._stall(now, timer.kind, attempt.describe(timer))

        answer, filler = self._shown.answer, b""
        if answer and answer.readable and attempt.phase is not Phase.FINISHED:
            filler = answer.reader.filler(self.plan.profile.harmless_fillers)
        actions = self._client.keep_waiting(now, attempt, filler, self._policy.filler_interval)
        if self._client.head_sent and not self.plan.call.streaming:
            actions += self._client.events(now, attempt.holdback.take())
        return actions

    def _release(self, now: float) -> list[Action]:
        if self.closed or self.attempt.answer is None:
            return []
        return self._client.head(now, decoded=True) + self._client.events(now, self.attempt.holdback.release())

    def _new_attempt(self, number: int, now: float) -> Attempt:
        factor = self._policy.repeats.factor(self.plan.fingerprint, now)
        return Attempt(self.plan, number, factor, self._policy.budget, now)

    def _opaque_data(self, now: float, data: bytes) -> list[Action]:
        attempt = self.attempt
        assert attempt.opaque
        note = attempt.opaque.feed(data)
        attempt.phase, attempt.last_progress = Phase.STREAMING, now
        sent = self._client.raw(now, data)
        return [*sent, note] if note else sent

    def _observe(self, now: float, events: list[Event]) -> None:
        attempt = self.attempt
        before = attempt.phase
        attempt.advance(events, now)
        if attempt.phase is not before:
            if before is Phase.PREAMBLE and any(event.role in (Role.CONTENT, Role.FINISH) for event in events):
                self.ledger.content(now)
            if attempt.phase is Phase.FINISHED:
                self.ledger.step(now, "error" if attempt.error else "finished")

    def _events(self, now: float, answer: Answer, events: list[Event]) -> list[Action]:
        self._observe(now, events)
        holdback = self.attempt.holdback
        released = holdback.admit(events)
        for event in released:
            if event.completes_tool:
                self.ledger.tool_call_seen = True
        actions = self._client.events(now, released)
        if answer.note:
            actions.append(answer.note)
            answer.note = None
        if holdback.overflowed:
            holdback.overflowed = False
            actions.append(Note("a stream was released before its end: the cap on held bytes was reached"))
        return actions

    def _stall(self, now: float, kind: Kind, detail: str, *, replay: bool = True) -> list[Action]:
        attempt = self.attempt
        self.ledger.settle_replay(now, ReplayResult.FAILED)
        obstacle = self._replay_obstacle(now) if replay else "it was told to end"
        if obstacle is None:
            self.ledger.stalled(now, attempt, kind, detail, Remedy.REPLAY)
            attempt.holdback.take()
            self.attempt = self._new_attempt(attempt.number + 1, now)
            return [Disconnect(), Connect(fresh=True)]
        remedy, ending = self._client.ending(now, self._shown, kind, detail)
        self.ledger.stalled(now, attempt, kind, detail, remedy, obstacle)
        self._close(now, Outcome.PROVIDER_ERROR if attempt.error else Outcome.ABORTED)
        return [Disconnect(), *ending]

    def _replay_obstacle(self, now: float) -> str | None:
        plan, policy = self.plan, self._policy
        if not plan.call.replayable:
            return "the request is not safe to send twice"
        if self._client.committed:
            return "the client already has part of the answer"
        if self.attempt.number > policy.replays:
            return "its replays are used up" if policy.replays else "replays are off"
        if plan.signed_at is not None and policy.wall_clock() - plan.signed_at > MAX_SIGNATURE_AGE_SECONDS:
            return "its signature is too old"
        if policy.pause.paused(plan.request.provider, now):
            return "replays to this provider keep failing and are paused"
        return None

    def _wrap_up(self, now: float, *, cleanly: bool) -> list[Action]:
        """End a request whose answer or error is whole, but whose body is not."""
        answer = self.attempt.answer
        assert answer
        self._close(now, self._outcome())
        if not cleanly:
            return [Disconnect(), Abort("the provider broke off after its error")]
        closing = answer.reader.closing() if answer.readable else b""
        return [Disconnect(), *([Send([closing])] if closing else []), End()]

    def _outcome(self) -> Outcome:
        if self.attempt.error:
            return Outcome.PROVIDER_ERROR
        return Outcome.RESCUED if self.attempt.number > 1 else Outcome.OK

    def _close(self, now: float, outcome: Outcome) -> None:
        attempt = self.attempt
        attempt.holdback.take()
        attempt.phase = Phase.CLOSED
        if outcome in (Outcome.OK, Outcome.RESCUED):
            self._policy.repeats.succeeded(self.plan.fingerprint)
        self.ledger.finished(now, attempt, outcome, attempt.error)
