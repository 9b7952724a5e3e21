"""What the two service managers have in common."""

import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from unstall.errors import SetupError
from unstall.text import scrub

MARK = "Written by `unstall service install`, which replaces this file each time."
RESTART_SECONDS = 2
_COMMAND_SECONDS = 120


@dataclass(frozen=True, slots=True, kw_only=True)
class Service:
    command: Sequence[str]
    search_path: str
    """The user's PATH, in which `--notify-command` is looked for."""
    variables_file: Path
    """Read at each start, if it exists. Keys go there, and never into the service's own file."""
    stop_seconds: int


@dataclass(frozen=True, slots=True)
class ServiceState:
    words: str
    """As the manager puts it."""
    pid: int | None = None
    gave_up: bool = False


class Manager(ABC):
    file: Path
    log_hint: str
    reload_hint: str

    @abstractmethod
    def render(self, service: Service) -> bytes: ...

    @abstractmethod
    def check(self) -> None:
        """Raise SetupError if this user has no such manager."""

    @abstractmethod
    def start(self) -> None:
        """Start it anew from `file`, now and at each login."""

    @abstractmethod
    def remove(self) -> None:
        """Stop it, and delete `file`."""

    @abstractmethod
    def state(self) -> ServiceState: ...


def ask(*command: str, must_succeed: bool = True) -> subprocess.CompletedProcess[str]:
    """Run the manager's own command. Raise SetupError with what it said."""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COMMAND_SECONDS,
        )
    except OSError as error:
        advice = "run `unstall serve` under a supervisor of your own"
        raise SetupError(f"cannot run {command[0]}: {error.strerror}; {advice}") from None
    except subprocess.TimeoutExpired:
        raise SetupError(f"`{' '.join(command)}` did not end in {_COMMAND_SECONDS} s") from None
    if done.returncode and must_succeed:
        said = " ".join(done.stderr.split()) or f"exit code {done.returncode}"
        raise SetupError(f"`{' '.join(command)}` failed: {scrub(said)}")
    return done
