"""`--notify-terminal`: ring the bell, and ask the terminal for a desktop notification.

Neither draws anything or moves the cursor, so both can be written while a full-screen agent has the terminal.
"""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Mapping

from unstall.notify.events import Notification
from unstall.notify.targets.base import NotifyTarget, Refused, target_name
from unstall.settings.model import Settings
from unstall.text import scrub

logger = logging.getLogger(__name__)

DEVICE = "/dev/tty"
MAX_TEXT_CHARS = 200
"""GNU screen passes on only a short string."""
BELL = "\a"
ESCAPE = "\x1b"
BUSY_SECONDS = 0.05
# Konsole, Windows Terminal and the terminals built on VTE set these.
_OSC_777_VARIABLES = ("KONSOLE_VERSION", "WT_SESSION", "VTE_VERSION")


def build(settings: Settings, environ: Mapping[str, str]) -> list[NotifyTarget]:
    try:
        os.close(_open())
    except OSError:
        # Not an error, since one config file serves a shell, a service and a cron job.
        logger.warning("--notify-terminal does nothing, as there is no terminal", extra={"event": "no_terminal"})
        return []
    return [TerminalBell(environ)]


class TerminalBell(NotifyTarget):
    outlives_proxy = False

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        # A session has one controlling terminal.
        self.name = target_name("terminal", "tty", f"{socket.gethostname()} {os.getsid(0)}")

    async def send(self, event: Notification) -> None:
        try:
            await _write(alert(event.text, self._environ))
        except OSError as error:
            raise Refused(f"the terminal is gone: {error.strerror}") from None


def alert(text: str, environ: Mapping[str, str]) -> bytes:
    """The bytes that make this terminal ring and show `text`."""
    term = environ.get("TERM", "dumb")
    if term in ("dumb", "linux"):
        return BELL.encode()
    # A semicolon would end the field, and a byte of UTF-8 can be a control code to a terminal in another encoding.
    body = scrub(text)[:MAX_TEXT_CHARS].replace(";", ",")
    # Some terminals take both forms, and would show two notifications.
    if term.startswith("rxvt") or any(name in environ for name in _OSC_777_VARIABLES):
        sequence = f"{ESCAPE}]777;notify;unstall;{body}{BELL}"
    else:
        sequence = f"{ESCAPE}]9;unstall: {body}{BELL}"
    return (_through_multiplexer(sequence, environ) + BELL).encode("ascii", "replace")


def _through_multiplexer(sequence: str, environ: Mapping[str, str]) -> str:
    """See `allow-passthrough` in tmux(1), and "Control Sequences" in screen(1)."""
    if "TMUX" in environ or environ["TERM"].startswith("tmux"):
        doubled = sequence.replace(ESCAPE, ESCAPE * 2)
        return f"{ESCAPE}Ptmux;{doubled}{ESCAPE}\\"
    if "STY" in environ:
        return f"{ESCAPE}P{sequence}{ESCAPE}\\"
    return sequence


def _open() -> int:
    """A descriptor of our own, so that O_NONBLOCK does not reach the agent's."""
    return os.open(DEVICE, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)


async def _write(data: bytes) -> None:
    """One write, which the kernel does not mix with the agent's, unless the terminal has stopped reading."""
    descriptor = _open()
    try:
        while data:
            try:
                data = data[_write_unstopped(descriptor, data) :]
            except BlockingIOError:
                # Ctrl-S, or another write is under way. macOS cannot poll /dev/tty.
                await asyncio.sleep(BUSY_SECONDS)
    finally:
        os.close(descriptor)


def _write_unstopped(descriptor: int, data: bytes) -> int:
    """Under `stty tostop`, SIGTTOU would suspend a proxy in the background, and every stream with it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTOU})
    try:
        return os.write(descriptor, data)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
