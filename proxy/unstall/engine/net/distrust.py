"""The built-in hosts on which a client has refused our CA. It could reach them before, so they are tunnelled."""

import logging
from collections import Counter

log = logging.getLogger(__name__)

# Node and Bun refuse a certificate by hanging up, but so does a client whose request was cancelled just then.
_HANG_UPS = 2
# A glob such as *.openai.azure.com has any number of hosts.
_MAX_HOSTS = 1000


class Distrust:
    def __init__(self) -> None:
        self._refusals: Counter[str] = Counter()

    def __contains__(self, host: str) -> bool:
        return self._refusals[host.rstrip(".")] >= _HANG_UPS

    def accepted(self, host: str) -> None:
        if host not in self:
            del self._refusals[host.rstrip(".")]

    def refused(self, host: str, *, said_so: bool) -> None:
        """`said_so` is false if the client only hung up."""
        host = host.rstrip(".")
        if host in self or (host not in self._refusals and len(self._refusals) >= _MAX_HOSTS):
            return
        self._refusals[host] += _HANG_UPS if said_so else 1
        if host in self:
            log.warning(
                "%s is tunnelled from now on, and so not guarded, because a client refused unstall's CA; "
                "to keep it guarded whatever happens, add --guard-host %s",
                host,
                host,
                extra={"event": "unguarded", "fields": {"host": host}},
            )
