"""The guard of `--watch-only`: the same verdicts, but every byte passes as it came."""

from unstall.dialects.framing.encoding import DecodeError
from unstall.guard.actions import Abort, Action, Disconnect, End, Note
from unstall.guard.attempt.body import Head
from unstall.guard.attempt.state import Timer
from unstall.guard.stream import Guard
from unstall.records.vocabulary import Kind, Outcome, Phase, Remedy


class Watcher(Guard):
    _reported_at: float | None = None
    """When the silence that is still going on got its verdict."""

    def head(self, now: float, head: Head) -> list[Action]:
        if self.attempt.phase is not Phase.WAITING:
            return []
        self.attempt.open_body(head, now)
        self.ledger.step(now, "head")
        return self._client.head(now, decoded=False)

    def data(self, now: float, data: bytes) -> list[Action]:
        attempt = self.attempt
        if attempt.head is None or self.closed:
            return []
        attempt.heard(now)
        attempt.bytes += len(data)
        if attempt.opaque:
            return self._opaque_data(now, data)
        actions = self._client.raw(now, data)
        if answer := attempt.answer:
            try:
                self._observe(now, answer.feed(data))
            except DecodeError:
                attempt.answer = None
                answer.note = Note("a response could not be decoded, so it passes unread")
            if answer.note:
                actions.append(answer.note)
                answer.note = None
        return actions

    def end(self, now: float) -> list[Action]:
        if self.attempt.head is None or self.closed:
            return []
        answer = self.attempt.answer
        if answer:
            self._observe(now, answer.close())
        if answer and answer.readable:
            self._conclude(now, Kind.TRUNCATED, "the body ended with no terminal event")
        else:
            self._close(now, self._outcome())
        return [End()]

    def broke(self, now: float, kind: Kind, detail: str, *, replay: bool = True) -> list[Action]:
        if self.closed:
            return []
        if kind is Kind.MANUAL:
            self._conclude(now, kind, detail, Remedy.FIN)
        else:
            self._conclude(now, kind, detail)
        return [Disconnect(), Abort(detail)]

    def client_left(self, now: float) -> list[Action]:
        if self.closed or not self._still_stalled():
            return super().client_left(now)
        self._close(now, Outcome.ABORTED)
        return [Disconnect()]

    def overdue(self, now: float) -> Timer | None:
        timer = super().overdue(now)
        return timer if timer and timer.kind and not self._still_stalled() else None

    def tick(self, now: float) -> list[Action]:
        if (timer := self.overdue(now)) and timer.kind:
            self._reported_at = now
            self.ledger.stalled(now, self.attempt, timer.kind, self.attempt.describe(timer), Remedy.NONE)
        return []

    def _still_stalled(self) -> bool:
        timer = self.attempt.timer()
        return self._reported_at is not None and timer is not None and timer.since < self._reported_at

    def _conclude(self, now: float, kind: Kind, detail: str, remedy: Remedy = Remedy.NONE) -> None:
        if self.attempt.phase is Phase.FINISHED or self.attempt.error:
            self._close(now, self._outcome())
        else:
            self.ledger.stalled(now, self.attempt, kind, detail, remedy)
            self._close(now, Outcome.ABORTED)
