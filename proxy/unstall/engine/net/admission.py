"""Whether a request is taken in at all."""

import logging

from unstall.engine.net.access import NEEDS_TOKEN, Access, Refusal

log = logging.getLogger(__name__)

_TRY_AGAIN = {"retry-after": "1", "x-should-retry": "true"}
_BUSY = Refusal(503, "too many connections are open; try again, or raise --max-connections", _TRY_AGAIN)
_STOPPING = Refusal(503, "the proxy is shutting down; try again", _TRY_AGAIN)


class Admission:
    def __init__(self, access: Access) -> None:
        self._access = access
        self.stopping = False

    def admit(self, credentials: str | None, *, over_limit: bool) -> Refusal | None:
        """`credentials` is None where the client has no way to send any."""
        if credentials is not None and not self._access.authorized(credentials):
            return NEEDS_TOKEN
        if self.stopping:
            return _STOPPING
        return _BUSY if over_limit else None

    def refused(self, refusal: Refusal) -> None:
        fields = {"status": refusal.status, "detail": refusal.message}
        log.warning("answered %d: %s", refusal.status, refusal.message, extra={"event": "refused", "fields": fields})
