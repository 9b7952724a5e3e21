"""Say in words what a silence is: a quiet model, or a path that does not answer."""

from unstall.records.views import Tcp
from unstall.records.vocabulary import Phase

_QUIET_SECONDS = 2.0


def diagnose(phase: Phase | None, silent: float, since_progress: float, tcp: Tcp | None) -> str:
    """`phase` is None for a tunnel, where we cannot tell whether an answer is due."""
    if phase is Phase.CONNECTING:
        return "connecting"
    if phase is Phase.FINISHED:
        return "the answer is whole, but the provider has not ended the body"
    if silent < _QUIET_SECONDS:
        if phase is Phase.WAITING:
            return "waiting for the response"
        return "data is flowing" if since_progress < _QUIET_SECONDS else "the path is alive; only heartbeats are coming"
    quiet = "the model is quiet" if phase else "the tunnel is quiet"
    if tcp is None:
        return f"{quiet}; this system does not tell whether the path is alive"
    # A live peer acknowledges within a round trip, so a probe or segment that is still out means trouble.
    if tcp.probes:
        return f"the path is not answering: {tcp.probes} keepalive probe(s) unanswered"
    if tcp.unacked and tcp.last_ack_seconds >= _QUIET_SECONDS:
        return f"the path is not answering: {tcp.unacked} segment(s) unacknowledged"
    return f"the path is alive (last heard {tcp.last_ack_seconds:.0f} s ago) and {quiet}"
