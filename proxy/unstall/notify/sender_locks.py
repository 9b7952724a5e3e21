"""Which processes are alive to send to which targets.

Each holds a lock on one empty file for each of its targets. The kernel drops a lock however its process ends, so
this needs no heartbeat, and it holds between containers that share a volume, where a pid means nothing.
"""

import fcntl
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, unquote

logger = logging.getLogger(__name__)

FOLDER = "senders"

type Senders = dict[str, set[str]]
"""The live owners of each target."""


class SenderLocks:
    def __init__(self, home: Path, targets: Iterable[str] = ()) -> None:
        self.owner = os.urandom(8).hex()
        self._folder = home / FOLDER
        self._targets = tuple(targets)

    @contextmanager
    def announced(self) -> Iterator[None]:
        with ExitStack() as held:
            try:
                for target in self._targets:
                    held.enter_context(self._locked(target))
            except OSError as error:
                logger.error(
                    "cannot write to %s: %s; a proxy that shares this home may send an event twice",
                    self._folder,
                    error.strerror,
                    extra={"event": "outbox_failed"},
                )
            yield

    def senders(self) -> Senders:
        """This process counts even if it could not announce itself."""
        found: Senders = defaultdict(set, {target: {self.owner} for target in self._targets})
        for path in self._folder.glob("*=*"):
            owner, _, target = path.name.partition("=")
            if owner != self.owner and _is_held(path):
                found[unquote(target)].add(owner)
        return dict(found)

    @contextmanager
    def _locked(self, target: str) -> Iterator[None]:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft, path = self._folder / self.owner, self._folder / f"{self.owner}={quote(target, safe='')}"
        with draft.open("wb") as file:
            # It gets its name only once it is locked, or another process would clear it away as dead.
            fcntl.flock(file, fcntl.LOCK_EX)
            draft.rename(path)
            try:
                yield
            finally:
                _remove(path)


def _is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:
        # Locked, or we cannot tell: the claims of a live process must stand.
        return True
    _remove(path)
    return False


def _remove(path: Path) -> None:
    """A file that stays does no harm, as nobody holds its lock."""
    with suppress(OSError):
        path.unlink()
