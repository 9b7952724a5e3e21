"""Why an open flow may need its user. `status`, `flows`, `kill` and the page all judge by this."""

from enum import StrEnum

import msgspec

from unstall.records.views import Flow
from unstall.records.vocabulary import Phase

TUNNEL = "tunnel"
_UNANSWERED_PROBES = 2
"""A single probe may only be on its way."""
_UNACKNOWLEDGED_SECONDS = 2.0


class Concern(StrEnum):
    """In order of urgency."""

    PATH_DOWN = "path_down"
    QUIET = "quiet"
    RETRYING = "retrying"
    """It waits for its next try, or its hedge is running."""


class JudgedFlow(Flow, frozen=True, kw_only=True):
    concern: Concern | None = None


def judge(flow: Flow, quiet_after: float) -> JudgedFlow:
    fields = msgspec.structs.asdict(flow)
    return JudgedFlow(**fields, concern=concern(flow, quiet_after))


def concern(flow: Flow, quiet_after: float) -> Concern | None:
    if _path_is_down(flow):
        return Concern.PATH_DOWN
    if _owes_an_answer(flow) and quiet_seconds(flow) >= quiet_after:
        return Concern.QUIET
    if flow.next_try or len(flow.attempts) > 1:
        return Concern.RETRYING
    return None


def quiet_seconds(flow: Flow) -> float:
    """A request is not quiet while its hedge is at work, or while it waits for its next try."""
    if flow.next_try:
        return 0.0
    if flow.since_progress_seconds is None:
        return flow.age_seconds
    answering = [attempt.since_progress_seconds for attempt in flow.attempts if attempt.phase == Phase.STREAMING]
    return min([flow.since_progress_seconds, *answering])


def by_urgency(flow: JudgedFlow) -> tuple[bool, int, float]:
    """Among equals the oldest comes first, so that a list keeps its order from one second to the next."""
    return flow.phase == TUNNEL, [*Concern, None].index(flow.concern), -flow.age_seconds


def _owes_an_answer(flow: Flow) -> bool:
    is_subscription = flow.model is None and flow.deadline is None
    return flow.phase not in (TUNNEL, Phase.FINISHED) and not is_subscription


def _path_is_down(flow: Flow) -> bool:
    tcp = flow.tcp
    if flow.path_suspect:
        return True
    if tcp is None:
        return False
    # The last acknowledgement may be old only because nothing was sent until a moment ago.
    waited = min(tcp.last_ack_seconds, flow.silent_seconds)
    return tcp.probes >= _UNANSWERED_PROBES or (tcp.unacked > 0 and waited >= _UNACKNOWLEDGED_SECONDS)
