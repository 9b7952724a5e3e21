"""Which hosts are decrypted, and how long a connection to one may take."""

import re
from collections.abc import Iterable
from fnmatch import translate

from unstall.guard.policy.limits import DEFAULT_CONNECT_SECONDS
from unstall.guard.policy.plan import Policy
from unstall.guard.policy.providers import known_provider
from unstall.settings.model import Settings


class Destinations:
    def __init__(self, settings: Settings, policy: Policy, hosts: Iterable[str], *, standalone: bool) -> None:
        self._policy = policy
        self._standalone = standalone
        self._hosts = re.compile("|".join(map(translate, (*settings.guard_host, *hosts))) or "(?!)")

    def is_named(self, host: str) -> bool:
        """Whether it is a provider's host, or one that the user asked us to guard."""
        host = host.rstrip(".")
        return known_provider(host) is not None or self._hosts.match(host) is not None

    def decrypts(self, host: str) -> bool:
        return not self._standalone or self.is_named(host)

    def connect_limit(self, host: str) -> float:
        return self._policy.timeouts_for(host, None).connect_timeout or DEFAULT_CONNECT_SECONDS
