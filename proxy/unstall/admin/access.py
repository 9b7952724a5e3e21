"""Who may use which admin route.

The listener's address decides whether a token is needed, never the caller's: behind a service mesh or a
forwarded port, every caller seems to come from loopback.
"""

import base64
import hashlib
import hmac
import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

PUBLIC_PATHS = frozenset({"/metrics", "/healthz", "/ca.pem"})


@dataclass(frozen=True, slots=True)
class AdminAccess:
    loopback: bool
    name: str
    """The host as `--admin` gave it."""
    tokens: tuple[str, ...] = field(repr=False)

    def refusal(self, path: str, headers: Mapping[str, str]) -> tuple[int, str] | None:
        """The status and the reason, or None to let the request in."""
        if path in PUBLIC_PATHS:
            return None
        if not self.loopback and not self._has_token(headers.get("authorization", "")):
            return 401, "off loopback this route needs --admin-token, as a Bearer token or a Basic password"
        host = headers.get("host", "")
        if not self._is_ours(host):
            return 403, "foreign Host header; use localhost or the IP address"
        if headers.get("origin", f"http://{host}") not in (f"http://{host}", f"https://{host}"):
            return 403, "foreign Origin header; use the page that this address serves"
        return None

    def _has_token(self, authorization: str) -> bool:
        scheme, _, credentials = authorization.partition(" ")
        try:
            given = credentials.strip().encode("latin-1")
            if scheme.lower() == "basic":
                given = base64.b64decode(given, validate=True).partition(b":")[2]
            elif scheme.lower() != "bearer":
                return False
        except ValueError:
            return False
        # Digests have one length, so the time does not give away the token's either.
        digest = hashlib.sha256(given).digest()
        known = (hashlib.sha256(token.encode(errors="surrogateescape")).digest() for token in self.tokens)
        return sum(hmac.compare_digest(digest, each) for each in known) > 0

    def _is_ours(self, host: str) -> bool:
        """Any other name could be a stranger's, which they have pointed at us to get round the browser's rules."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in ("localhost", self.name) or ipaddress.ip_address(name).is_loopback or not self.loopback
        except ValueError:
            return False
