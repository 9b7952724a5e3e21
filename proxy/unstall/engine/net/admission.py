"""Whether a request is taken in at all."""

import logging

from unstall.engine.net import descriptors
from unstall.engine.net.access import NEEDS_TOKEN, Access, Refusal

log = logging.getLogger(__name__)

_TRY_AGAIN = {"retry-after": "1", "x-should-retry": "true"}
_BUSY = Refusal(503, "too many connections are open; try again, or raise --max-connections", _TRY_AGAIN)
_NO_DESCRIPTORS = Refusal(
    503, "too many connections for its limit on open files; try again, or raise that (ulimit -n)", _TRY_AGAIN
)
_STOPPING = Refusal(503, "the proxy is shutting down; try again", _TRY_AGAIN)


class Admission:
    def __init__(self, access: Access) -> None:
        self._access = access
        self.stopping = False
        self._when_full = _BUSY

    def has_room(self, clients: int, max_connections: int) -> bool:
        """For one more client."""
        room = descriptors.room_for_clients()
        self._when_full = _NO_DESCRIPTORS if room < max_connections else _BUSY
        return clients < min(room, max_connections)

    def admit(self, credentials: str | None, *, over_limit: bool) -> Refusal | None:
        """`credentials` is None where the client has no way to send any."""
        if credentials is not None and not self._access.authorized(credentials):
            return NEEDS_TOKEN
        if self.stopping:
            return _STOPPING
        return self._when_full if over_limit else None

    def refused(self, refusal: Refusal) -> None:
        fields = {"status": refusal.status, "detail": refusal.message}
        level = logging.INFO if refusal.routine else logging.WARNING
        extra = {"event": "refused", "fields": fields}
        log.log(level, "answered %d: %s", refusal.status, refusal.message, extra=extra)
