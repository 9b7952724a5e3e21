"""Ask the kernel whether a quiet attempt's network path still answers."""

from unstall.engine.relay.ports import Link
from unstall.guard.inputs import Probed
from unstall.records.views import Tcp

SUSPECT_AFTER_PROBES = 3
_QUIET_SECONDS = 1.0
_LOOK_EVERY_SECONDS = 1.0
# Once a probe is out, each second of delay would be added to the time that recovery takes.
_LOOK_CLOSELY_SECONDS = 0.2


class Prober:
    def __init__(self, attempt: int, link: Link) -> None:
        self._attempt = attempt
        self._link = link
        self._next_look = 0.0
        self._unacked_since: float | None = None

    def look(self, now: float) -> Probed | None:
        if now < self._next_look:
            return None
        tcp = self._link.tcp()
        if tcp is None:
            return None
        in_doubt = tcp.probes or tcp.unacked
        self._next_look = now + (_LOOK_CLOSELY_SECONDS if in_doubt else _LOOK_EVERY_SECONDS)
        unacked_seconds = self._unacked_seconds(now, tcp)
        if tcp.last_receive_seconds < _QUIET_SECONDS:
            return None
        keepalive = self._link.keepalive
        patience = keepalive.idle + SUSPECT_AFTER_PROBES * keepalive.interval
        # The kernel's count includes the probe that has only just left.
        suspect = tcp.probes > SUSPECT_AFTER_PROBES or unacked_seconds >= patience
        return Probed(self._attempt, tcp, suspect)

    def _unacked_seconds(self, now: float, tcp: Tcp) -> float:
        """The last acknowledgement alone would mislead: on a pooled connection it is old before anything is sent."""
        if not tcp.unacked:
            self._unacked_since = None
            return 0.0
        if self._unacked_since is None:
            self._unacked_since = now
        return min(now - self._unacked_since, tcp.last_ack_seconds)
