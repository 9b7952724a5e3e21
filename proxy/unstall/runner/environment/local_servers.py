"""Loopback bypasses a proxy, so the URLs of local model servers are pointed at reverse listeners."""

from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import SplitResult, urlsplit

from unstall.settings import values
from unstall.settings.gateways import is_loopback
from unstall.settings.values import Address, Reverse

FREE_PORT = Address("127.0.0.1", 0)


@dataclass(frozen=True, slots=True)
class Server:
    """Where a base URL points."""

    url: SplitResult
    address: Address

    @classmethod
    def parse(cls, url: str) -> "Server | None":
        try:
            parts = urlsplit(values.url(url.strip()))
        except ValueError:
            return None
        port = parts.port or (443 if parts.scheme == "https" else 80)
        return cls(parts, Address(parts.hostname or "", port).reachable)

    @property
    def origin(self) -> str:
        return f"{self.url.scheme}://{self.address}"

    @property
    def local(self) -> bool:
        return is_loopback(self.address.host)

    @property
    def spare_address(self) -> Address:
        """One to suggest for a listener in front of it."""
        return Address("127.0.0.1", self.address.port % 65535 + 1)

    def is_among(self, listeners: Sequence[Reverse]) -> bool:
        """Whether the URL already points at one of these listeners."""
        return self.local and any(listener.listen.port == self.address.port for listener in listeners)

    def through(self, listener: Address) -> str:
        login, at, _ = self.url.netloc.rpartition("@")
        return self.url._replace(scheme="http", netloc=f"{login}{at}{listener.reachable}").geturl()
