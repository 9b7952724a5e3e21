"""What a target is, and the ways in which a try can end.

An exception's message is logged, stored and shown. It must hold no URL and nothing that the target answered.
"""

import hashlib
from abc import ABC, abstractmethod
from urllib.parse import urlsplit

from unstall.notify.events import Notification
from unstall.report.store import Store


class Unavailable(Exception):
    """This try failed, and a later one may succeed."""

    def __init__(self, cause: str, retry_after_seconds: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_after_seconds = retry_after_seconds


class NotYet(Unavailable):
    """Nothing is wrong, but it is too early."""


class Refused(Exception):
    """Another try would end the same way, so someone has to look."""


class Unwanted(Exception):
    """The event no longer applies."""


class NotifyTarget(ABC):
    name: str
    """From `target_name`. It is stored, and tells which proxies have the same target."""
    newest_only = False
    """An event is a state, and is outdated by the next event or request in its lane."""
    outlives_proxy = True
    """The next proxy with this target may send what this one leaves."""

    def wants(self, event: Notification, store: Store) -> bool:
        return True

    def lane(self, session: str | None) -> str:
        """Events keep their order within a lane, and wait for no other lane."""
        return ""

    async def prepare(self) -> None:  # noqa: B027
        """Load what `send` needs. The time for that is not part of the try."""

    @abstractmethod
    async def send(self, event: Notification) -> None:
        """Return only once the event has arrived."""


def target_name(kind: str, label: str, identity: str) -> str:
    """A name that tells targets apart without giving away a secret in `identity`."""
    digest = hashlib.sha256(identity.encode(errors="backslashreplace")).hexdigest()
    return f"{kind}:{label.encode('ascii', 'replace').decode()[:60]}:{digest[:8]}"


def url_name(kind: str, url: str) -> str:
    """The login is left out, so a target keeps its events when its password is put right."""
    parts = urlsplit(url)
    return target_name(kind, parts.hostname or "", parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl())
