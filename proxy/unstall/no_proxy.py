"""The one reading of NO_PROXY. It has no standard, so this takes in the forms that curl, Go and Python accept."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

VARIABLES = ("NO_PROXY", "no_proxy")

_WITH_PORT = re.compile(r"(?P<host>\[.*\]|[^:]*):(?P<port>[0-9]{1,5})")


@dataclass(frozen=True, slots=True)
class Exemption:
    """One entry: `*`, a domain with its subdomains, an address or a range, perhaps with a port."""

    text: str
    """As the user wrote it."""
    domain: str
    network: ipaddress.IPv4Network | ipaddress.IPv6Network | None
    port: int | None

    @classmethod
    def parse(cls, text: str) -> "Exemption":
        host = re.sub(r"^\w+://", "", text.lower()).removesuffix("/")
        port = None
        if with_port := _WITH_PORT.fullmatch(host):
            host = with_port["host"]
            port = int(with_port["port"])
        host = host.strip("[]")
        try:
            network = ipaddress.ip_network(host, strict=False)
        except ValueError:
            network = None
        return cls(text, host.lstrip("*.").rstrip("."), network, port)

    def covers(self, host: str, port: int) -> bool:
        if self.text == "*":
            return True
        if self.port not in (None, port):
            return False
        host = host.lower().rstrip(".")
        if self.network is None:
            return host == self.domain or host.endswith("." + self.domain)
        try:
            return ipaddress.ip_address(host) in self.network
        except ValueError:
            return False

    def may_cover(self, glob: str) -> bool:
        """Whether some client, however loosely it reads the entry, could take it for a host that matches the glob."""
        if self.network is not None:
            try:
                return ipaddress.ip_address(glob) in self.network
            except ValueError:
                return fnmatchcase(str(self.network.network_address), glob)
        # Some clients compare the ends of the names with no regard for dots.
        if glob.endswith(self.domain) or fnmatchcase(self.domain, glob) or fnmatchcase(glob, self.domain):
            return True
        _, star, tail = glob.rpartition("*")
        return bool(star) and self.domain.endswith(tail)


def exemptions(environ: Mapping[str, str]) -> list[Exemption]:
    """Those of both spellings, since clients differ on which one wins."""
    listed = " ".join(environ.get(name, "") for name in VARIABLES)
    return [Exemption.parse(text) for text in dict.fromkeys(listed.replace(",", " ").split())]


def is_exempt(environ: Mapping[str, str], host: str, port: int) -> bool:
    return any(each.covers(host, port) for each in exemptions(environ))
