"""Pass the command's stdout through as it comes, so that the result can follow it."""

import asyncio
import fcntl
import logging
import os
import select
import sys
import termios
import threading
import time
from contextlib import suppress

from unstall.agents.opencode_denials import Denials

log = logging.getLogger(__name__)

STDOUT = 1
_READ_BYTES = 1 << 16
# A background process can hold the pipe open for ever after the command has ended.
_LINGER_SECONDS = 1.0
_POLL_SECONDS = 0.1


class StdoutCopier:
    """Copies in a thread: a slow reader then holds up the command, as it would without us, but never the proxy."""

    def __init__(self) -> None:
        self._source, self.sink = os.pipe()
        self.denials = Denials()
        self._loop = asyncio.get_running_loop()
        self._done = asyncio.Event()
        self._stop_at = float("inf")
        self._mid_line = False
        threading.Thread(target=self._run, name="stdout", daemon=True).start()

    async def finish(self) -> None:
        """Wait until all that the command wrote has gone out, and its last line is ended."""
        os.close(self.sink)
        self._stop_at = time.monotonic() + _LINGER_SECONDS
        await self._done.wait()

    def _run(self) -> None:
        try:
            self._copy()
            self.denials.end_line()
            if self._mid_line:
                write_all(STDOUT, b"\n")
        except OSError as error:
            log.warning("the command's output cannot be passed on: %s", error.strerror)
        finally:
            # If our reader has left, this gives the command the SIGPIPE that it would have had.
            os.close(self._source)
            with suppress(RuntimeError):  # An interrupt did not wait for us, and the loop has closed.
                self._loop.call_soon_threadsafe(self._done.set)

    def _copy(self) -> None:
        while time.monotonic() < self._stop_at:
            if _ready(self._source, select.POLLIN, _POLL_SECONDS) and not self._pass(_READ_BYTES):
                return
        # However slow our reader was, what is in the pipe by now includes the command's last bytes.
        left = int.from_bytes(fcntl.ioctl(self._source, termios.FIONREAD, bytes(4)), sys.byteorder)
        while left and (passed := self._pass(left)):
            left -= passed

    def _pass(self, most: int) -> int:
        if data := os.read(self._source, most):
            self.denials.feed(data)
            write_all(STDOUT, data)
            self._mid_line = not data.endswith(b"\n")
        return len(data)


def write_all(descriptor: int, data: bytes) -> None:
    """Node makes the pipes and terminals that it shares with us non-blocking."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def _ready(descriptor: int, event: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(descriptor, event)
    return bool(poll.poll(seconds * 1000))
