"""How commands find the running proxies: each keeps a file in `<home>/running`.

A proxy holds a lock on its file, which the kernel drops however the process ends. A process id would not do:
it can be reused, and means nothing in another container.
"""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from unstall.ca.home import public_folder, restrict, using

FOLDER = "running"


class Registration(msgspec.Struct, frozen=True, kw_only=True):
    pid: int
    admin: str
    proxy: str | None = None
    started_at: float = 0.0
    key: str | None = None
    """Stands in for `--admin-token` while this process runs, so that its owner's commands need none."""


@contextmanager
def registered(home: Path, registration: Registration) -> Iterator[None]:
    """Raise SetupError if the home cannot be written."""
    # Proxies in two containers can have the same process id.
    path = home / FOLDER / f"{registration.pid}-{os.urandom(4).hex()}.json"
    with using(home):
        public_folder(home)
        path.parent.mkdir(0o700, exist_ok=True)
        restrict(path.parent, 0o700)
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
    with open(descriptor, "rb") as file:
        with using(home):
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
                os.write(descriptor, msgspec.json.encode(registration))
                os.replace(draft, path)
            finally:
                Path(draft).unlink(missing_ok=True)
        try:
            yield
        finally:
            _remove(path)


def running(home: Path) -> list[Registration]:
    """Oldest first. The files of proxies that have died are removed."""
    found = (_read(path) for path in (home / FOLDER).glob("*.json"))
    return sorted(filter(None, found), key=lambda registration: registration.started_at)


def _read(path: Path) -> Registration | None:
    try:
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return msgspec.json.decode(file.read(), type=Registration)
            _remove(path)
    except (OSError, msgspec.DecodeError):
        # It has just ended, or it is not a file of ours.
        return None
    return None


def _remove(path: Path) -> None:
    """A file left behind is harmless."""
    with suppress(OSError):
        path.unlink()
