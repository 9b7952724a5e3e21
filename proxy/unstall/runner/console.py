"""Share stderr with the command. On a terminal the log goes to a file, or it would draw over a full-screen agent."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from unstall.report import log as logs
from unstall.report.text import escape
from unstall.runner import files
from unstall.runner.output import write_all
from unstall.settings.model import Settings

log = logging.getLogger(__name__)

STDERR = 2


class Console:
    def __init__(self, settings: Settings) -> None:
        self.terminal = os.isatty(STDERR)
        self._own_file = self.terminal and not settings.log_file
        self._file = files.new_log_file(settings.home) if self._own_file else settings.log_file
        self._json = settings.log_format == "json" and not self._file
        logs.configure(settings.log_format, self._file)

    def say(self, message: str) -> None:
        """Only while the command is not running."""
        if self._json:
            log.warning("%s", message, extra={"event": "run"})
        else:
            self.line(f"unstall: {message}")

    def line(self, text: str) -> None:
        logs.flush()
        # After a hang-up there is nowhere left to say anything, and the result must still be written.
        with suppress(OSError):
            write_all(STDERR, f"{escape(text)}\n".encode())

    def close_log(self) -> Path | None:
        """The log file, unless it was ours and nothing was written to it."""
        logs.flush()
        return None if self._file and self._own_file and files.drop_if_empty(self._file) else self._file
