"""The `provider` label, which must not grow with the number of hosts that clients name."""

from unstall.guard.policy.providers import is_loopback, known_provider

MAX_UNKNOWN_HOSTS = 86
OTHER = "other"


class ProviderNames:
    """A built-in host has its provider's name, and any other its own, until there are too many."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def name(self, host: str, port: int) -> str:
        if known := known_provider(host):
            return known
        name = host
        if is_loopback(host):
            name = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        if len(self._given) < MAX_UNKNOWN_HOSTS:
            self._given.add(name)
        return name if name in self._given else OTHER
