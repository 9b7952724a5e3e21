"""Keep one request's account, and publish it as records."""

from unstall.dialects.base import Category, ProviderError
from unstall.dialects.errors import request_id
from unstall.guard.attempt.state import Attempt
from unstall.guard.policy.identity import clip
from unstall.guard.policy.plan import Plan, Policy
from unstall.records.lifecycle import Finished, Replayed, Stalled, Started, Step
from unstall.records.vocabulary import Kind, Outcome, Remedy, ReplayResult

MAX_STEPS = 64


class Ledger:
    def __init__(self, policy: Policy, plan: Plan, now: float) -> None:
        self._policy = policy
        self._request = plan.request
        self._streaming = plan.call.streaming
        self.began = now
        self.last_kind: Kind | None = None
        self.tool_call_seen = False
        self._stalls = 0
        self._replaying = False
        self._first_content: float | None = None
        self._steps: list[Step] = []
        policy.emit(Started(request=plan.request))

    def step(self, now: float, what: str) -> None:
        del self._steps[MAX_STEPS - 1 :]
        self._steps.append(Step(round(now - self.began, 3), what))

    def content(self, now: float) -> None:
        self.step(now, "content")
        self._first_content = now - self.began

    def stalled(
        self, now: float, attempt: Attempt, kind: Kind, detail: str, remedy: Remedy, why_no_replay: str | None = None
    ) -> None:
        self._stalls += 1
        self.last_kind = kind
        self.step(now, f"stall:{kind}")
        self._policy.emit(
            Stalled(
                request=self._request,
                at=self._policy.wall_clock(),
                kind=kind,
                remedy=remedy,
                attempt=attempt.number,
                silent_seconds=round(now - attempt.last_byte, 3),
                detail=detail,
                why_no_replay=why_no_replay,
                tool_call_seen=self.tool_call_seen,
            )
        )
        if remedy is Remedy.REPLAY:
            self._replaying = True
            self.step(now, "replay")

    def settle_replay(self, now: float, result: ReplayResult) -> None:
        """Close the account of the replay that is under way, if one is."""
        if not self._replaying:
            return
        self._replaying = False
        if result is ReplayResult.OK:
            self._policy.pause.succeeded(self._request.provider)
        elif result is ReplayResult.FAILED:
            self._policy.pause.failed(self._request.provider, now)
        self._policy.emit(Replayed(request=self._request, result=result))

    def finished(self, now: float, attempt: Attempt, outcome: Outcome, error: ProviderError | None) -> None:
        results = {Outcome.RESCUED: ReplayResult.OK, Outcome.CANCELLED: ReplayResult.CANCELLED}
        self.settle_replay(now, results.get(outcome, ReplayResult.FAILED))
        self.step(now, f"end:{outcome}")
        head, reader = attempt.head, attempt.answer.reader if attempt.answer else None
        category = error.category if error else None
        self._policy.emit(
            Finished(
                request=self._request,
                at=self._policy.wall_clock(),
                outcome=outcome,
                category=Category.STALL if outcome is Outcome.ABORTED else category,
                kind=self.last_kind,
                stalls=self._stalls,
                attempts=attempt.number,
                status=head.status if head else None,
                error_code=clip(error.code) if error else None,
                provider_request_id=clip(
                    (request_id(head.headers) if head else None) or (reader.response_id if reader else None)
                ),
                retry_after_seconds=error.retry_after_seconds if error else None,
                input_tokens=reader.input_tokens if reader else None,
                output_tokens=reader.output_tokens if reader else None,
                bytes=attempt.bytes,
                duration_seconds=now - self.began,
                first_content_seconds=self._first_content,
                max_gap_seconds=attempt.max_gap if head and self._streaming else None,
                timeline=tuple(self._steps),
            )
        )
