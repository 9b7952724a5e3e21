"""The layout of `--home`, which another user (an agent's container) may be able to read.

ca.pem, bundle.pem   public; stable names for what the latest start uses
trust/               public, and all that a container should mount: those two again, and copies named by their
                         content, which never change under a running process
private/             0700; the CA's key, and whatever else is not for other users
"""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from unstall.errors import SetupError

CERT = "ca.pem"
BUNDLE = "bundle.pem"
TRUST = "trust"
PRIVATE = "private"
KEY = "ca.key"


@contextmanager
def using(home: Path) -> Iterator[None]:
    """Turn a failure to read or write under `home` into a message that names the fix."""
    try:
        yield
    except OSError as error:
        raise SetupError(
            f"cannot use {error.filename or home}: {error.strerror or error}; "
            f"make {home} a folder that this user can write to, or choose another with --home"
        ) from error


def private_folder(home: Path) -> Path:
    """Make `<home>/private`, or close it again: Kubernetes' fsGroup opens a volume to the group at each mount."""
    folder = home / PRIVATE
    with using(home):
        public_folder(home)
        folder.mkdir(0o700, exist_ok=True)
        if folder.stat().st_uid != os.geteuid():
            raise SetupError(f"{folder} belongs to another user; run as that user, or choose another --home")
        restrict(folder, 0o700)
    return folder


def public_folder(folder: Path) -> None:
    """Make a folder that anyone can read, whatever the umask. One that exists keeps the mode its owner gave it."""
    try:
        folder.mkdir(0o755, parents=True)
    except FileExistsError:
        return
    folder.chmod(0o755)


def restrict(path: Path, mode: int) -> None:
    if stat.S_IMODE(path.stat().st_mode) & 0o777 & ~mode:
        path.chmod(mode)


def publish(path: Path, content: bytes) -> Path:
    """Make `path` a public file with this content. It is left alone if it has it already."""
    if not path.exists() or path.read_bytes() != content:
        write(path, content, 0o644)
    return path


def write(path: Path, content: bytes, mode: int, *, durable: bool = False) -> None:
    """Readers see the old file or the new one, never a part."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            os.fchmod(descriptor, mode)
            if durable:
                file.flush()
                os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
