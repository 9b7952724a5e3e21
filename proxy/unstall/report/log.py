"""Where the log goes and how it looks.

Only the `unstall` logger's words are written, since mitmproxy's and asyncio's can hold URLs and raw bytes.
"""

import json
import logging
import os
import queue
import stat
import sys
import threading
import traceback
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from unstall.errors import SetupError
from unstall.text import scrub

MAX_WAITING_LINES = 10_000
MAX_FILE_BYTES = 16 << 20
FLUSH_SECONDS = 1.0


def configure(log_format: str, file: Path | None) -> None:
    """Log to `file`, or to stderr if there is none."""
    if file:
        try:
            _append(file, "")
        except OSError as error:
            raise SetupError(f"cannot write the log to {file}: {error.strerror}; choose another --log-file") from None
    logger = logging.getLogger("unstall")
    for old in [handler for handler in logger.handlers if isinstance(handler, _Writer)]:
        logger.removeHandler(old)
        old.close()
    writer = _Writer(file)
    writer.setFormatter(_Json() if log_format == "json" else _Text())
    logger.addHandler(writer)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logging.getLogger().addHandler(_FOREIGN)
    logging.captureWarnings(True)


def flush() -> None:
    """Wait for the lines logged so far. A normal exit does this by itself."""
    for handler in logging.getLogger("unstall").handlers:
        handler.flush()


class _Foreign(logging.Handler):
    """Says once where another library logged an error. With no handler, Python would print its words on stderr."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self._places: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        place = f"{record.filename}:{record.lineno}"
        trace = "".join(_trace(record)[-2:])
        # The engine passes on what matters of mitmproxy's.
        if not record.name.startswith("mitmproxy") and place + trace not in self._places:
            self._places.add(place + trace)
            logging.getLogger(__name__).error("%s logged an error at %s", record.name, place, exc_info=record.exc_info)


_FOREIGN = _Foreign()


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created).strftime("%Y-%m-%d %H:%M:%S")
        line = f"{time} {record.levelname.lower():<7} {scrub(record.getMessage())}"
        return "\n    ".join([line, *_trace(record)])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": getattr(record, "event", "message"),
            "message": record.getMessage(),
        }
        if trace := _trace(record):
            line["trace"] = "\n".join(trace)
        fields = {key: value for key, value in getattr(record, "fields", {}).items() if key not in line}
        return json.dumps(line | fields, default=str, separators=(",", ":"))


def _trace(record: logging.LogRecord) -> list[str]:
    """The frames and the type. An exception's own words are left out, as they can quote a key or a prompt."""
    if not record.exc_info or not (error := record.exc_info[1]):
        return []
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frames = traceback.extract_tb(error.__traceback__)
    return [*(f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in frames), type(error).__name__]


class _Writer(logging.Handler):
    """Writes on a thread of its own, because a full pipe or a paused terminal must not stop the streams."""

    def __init__(self, file: Path | None) -> None:
        super().__init__()
        self._file = file
        self._waiting: queue.SimpleQueue[str | threading.Event | None] = queue.SimpleQueue()
        # Each thread counts for itself, so that neither needs a lock.
        self._overflowed = 0
        self._unwritten = 0
        self._confessed = 0
        self._last_flush = threading.Event()
        self._last_flush.set()
        self._thread = threading.Thread(target=self._run, name="unstall-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._waiting.qsize() >= MAX_WAITING_LINES:
            self._overflowed += 1
            return
        try:
            self._waiting.put(self.format(record))
        except Exception:
            # `handleError` would print the line's arguments, and block on a full stderr.
            place = f"{record.filename}:{record.lineno}"
            self._waiting.put(self.format(_notice("reporter_bug", f"a bug spoilt the log line at {place}")))

    def flush(self) -> None:
        """A reader that has let one flush run out is not waited for again until it has caught up."""
        if self._thread.is_alive() and self._last_flush.is_set():
            self._last_flush = threading.Event()
            self._waiting.put(self._last_flush)
            self._last_flush.wait(FLUSH_SECONDS)

    def close(self) -> None:
        self.flush()
        self._waiting.put(None)
        super().close()

    def _run(self) -> None:
        while (item := self._waiting.get()) is not None:
            if isinstance(item, threading.Event):
                item.set()
            elif not self._write(item):
                self._unwritten += 1
            elif lost := self._overflowed + self._unwritten - self._confessed:
                notice = _notice("log_lost", f"{lost} log lines could not be written")
                if self._write(self.format(notice)):
                    self._confessed += lost

    def _write(self, line: str) -> bool:
        if not self._file:
            return _to_stderr(line)
        try:
            _append(self._file, line + "\n")
        except OSError as error:
            if not self._unwritten:
                _to_stderr(f"unstall: cannot write the log to {self._file}: {error.strerror}")
            return False
        return True


def _notice(event: str, words: str) -> logging.LogRecord:
    return logging.makeLogRecord({"levelname": "ERROR", "event": event, "msg": words})


def _append(file: Path, text: str) -> None:
    """Opened for each line, so that several processes can share it. A full file becomes FILE.1."""
    with open(file, "a", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
        stream.write(text)
        size = os.fstat(stream.fileno()).st_size
    if size > MAX_FILE_BYTES:
        # The file can be a link such as /dev/stdout, another process can be first, and the folder can be read-only.
        with suppress(OSError):
            if stat.S_ISREG((now := file.lstat()).st_mode) and now.st_size >= size:
                file.replace(f"{file}.1")


def _to_stderr(line: str) -> bool:
    """Past `sys.stderr`'s lock, which a thread that is stuck at exit would never give back."""
    data = (line + "\n").encode(errors="backslashreplace")
    try:
        while data:
            data = data[os.write(sys.stderr.fileno(), data) :]
    except (OSError, ValueError, AttributeError):
        return False
    return True
