"""The proxy that the user already has, and which hosts go through it."""

import base64
import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal
from urllib.parse import unquote, urlsplit

from unstall.guard.policy.providers import is_loopback
from unstall.settings import values
from unstall.settings.parse import parse_value


@dataclass(frozen=True, slots=True)
class Parent:
    scheme: Literal["http", "https"]
    address: tuple[str, int]
    authorization: str | None
    origin: str
    """The flag or variable that named it."""

    @classmethod
    def parse(cls, url: str, origin: str) -> "Parent":
        parts = urlsplit(parse_value(values.proxy_url, url, origin))
        login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
        secure = parts.scheme == "https"
        return cls(
            "https" if secure else "http",
            (parts.hostname or "", parts.port or (443 if secure else 80)),
            "Basic " + base64.b64encode(login.encode()).decode() if login != ":" else None,
            origin,
        )


class Chain:
    def __init__(self, chosen: str | None = None, environ: Mapping[str, str] | None = None) -> None:
        def variable(name: str) -> tuple[str, str] | None:
            spellings = (name.lower(), name)
            return next(((value, key) for key in spellings if (value := (environ or {}).get(key, "").strip())), None)

        self.parents: dict[bool, Parent] = {}
        """By whether the traffic is tunnelled or TLS, as opposed to a plain HTTP request."""
        for secure, name in ((True, "HTTPS_PROXY"), (False, "HTTP_PROXY")):
            if given := (chosen, "--upstream-proxy") if chosen else variable(name):
                self.parents[secure] = Parent.parse(*given)
        self._bypass = (variable("NO_PROXY") or ("", ""))[0].lower().replace(",", " ").split()

    def parent_for(self, host: str, port: int, *, secure: bool) -> Parent | None:
        parent = self.parents.get(secure)
        if parent is None or is_loopback(host) or any(_matches(entry, host, port) for entry in self._bypass):
            return None
        return parent

    def parent_at(self, address: object) -> Parent | None:
        return next((parent for parent in self.parents.values() if parent.address == address), None)


def _matches(entry: str, host: str, port: int) -> bool:
    """One entry of NO_PROXY: `*`, a domain with its subdomains, an address or a range, perhaps with a port."""
    if entry == "*":
        return True
    name, colon, only_port = entry.rpartition(":")
    if colon and only_port.isdigit() and (":" not in name or name.endswith("]")):
        if only_port != str(port):
            return False
        entry = name
    entry = entry.strip("[]").lstrip("*.")
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    except ValueError:
        return host == entry or host.endswith("." + entry)
