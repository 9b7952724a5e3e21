"""The hosts on which a client has refused our CA.

Node and Bun refuse a certificate by hanging up. So does a client whose request is cancelled just then, and undici opens
and drops a spare connection after each abort. So it takes several hang-ups in a row, and more on a host where
some client is known to accept the CA.
"""

from dataclasses import dataclass

_HANG_UPS = 2
_HANG_UPS_ONCE_ACCEPTED = 6
# A glob such as *.openai.azure.com has any number of hosts.
_MAX_HOSTS = 1000


@dataclass(slots=True)
class _Handshakes:
    accepted: bool = False
    hang_ups_in_a_row: int = 0
    refused: bool = False


class Distrust:
    def __init__(self) -> None:
        self._hosts: dict[str, _Handshakes] = {}

    def __contains__(self, host: str) -> bool:
        known = self._hosts.get(host.rstrip("."))
        return known is not None and known.refused

    def accepted(self, host: str) -> None:
        handshakes = self._of(host)
        handshakes.accepted = True
        handshakes.hang_ups_in_a_row = 0

    def failed(self, host: str, *, hung_up: bool) -> bool:
        """Returns whether the CA is the likely cause."""
        handshakes = self._of(host)
        handshakes.hang_ups_in_a_row += hung_up
        enough = _HANG_UPS_ONCE_ACCEPTED if handshakes.accepted else _HANG_UPS
        certain = not hung_up or handshakes.hang_ups_in_a_row >= enough
        handshakes.refused |= certain
        return certain or not handshakes.accepted

    def _of(self, host: str) -> _Handshakes:
        host = host.rstrip(".")
        if host not in self._hosts and len(self._hosts) >= _MAX_HOSTS:
            del self._hosts[next(iter(self._hosts))]
        return self._hosts.setdefault(host, _Handshakes())
