"""Loopback bypasses a proxy, so variables that name a local model server are pointed at reverse listeners."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from unstall.settings import values
from unstall.settings.gateways import base_urls, is_loopback
from unstall.settings.values import Address, Reverse

FREE_PORT = Address("127.0.0.1", 0)
OLLAMA_PORT = 11434


@dataclass(frozen=True, slots=True)
class Server:
    """Where a base URL points."""

    url: SplitResult
    address: Address

    @classmethod
    def parse(cls, url: str) -> "Server | None":
        try:
            parts = urlsplit(values.url(url))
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

    def is_among(self, listeners: Sequence[Reverse]) -> bool:
        """Whether the URL already points at one of these listeners."""
        return self.local and any(listener.listen.port == self.address.port for listener in listeners)

    def through(self, listener: Address) -> str:
        login, at, _ = self.url.netloc.rpartition("@")
        return self.url._replace(scheme="http", netloc=f"{login}{at}{listener.reachable}").geturl()


def named_servers(environ: Mapping[str, str], command: Sequence[str]) -> dict[str, Server]:
    """The servers that variables name, by variable."""
    urls = dict(base_urls(environ))
    # To Ollama's server the same variable means the address to listen on.
    serves = Path(command[0]).name == "ollama" and list(command[1:2]) in (["serve"], ["start"])
    if (ollama := environ.get("OLLAMA_HOST", "").strip()) and not serves:
        urls["OLLAMA_HOST"] = _ollama_url(ollama)
    return {name: server for name, url in urls.items() if (server := Server.parse(url))}


def _ollama_url(value: str) -> str:
    """Ollama lets the scheme, the host and the port each be left out."""
    if "://" in value:
        return value
    authority, slash, path = value.partition("/")
    host = "127.0.0.1" if authority.startswith(":") else ""
    port = "" if ":" in authority.rpartition("]")[2] else f":{OLLAMA_PORT}"
    return f"http://{host}{authority}{port}{slash}{path}"
