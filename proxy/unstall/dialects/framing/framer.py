"""The capped buffer under every framing."""

from abc import abstractmethod
from collections.abc import Callable

from unstall.dialects.base import Event, Role
from unstall.dialects.framing.payload import BOM, Unreadable, load, mapping
from unstall.dialects.interpreter import MAX_EVENT_BYTES, Interpreter

MAX_EVENTS_PER_FEED = 100_000
"""An event costs a hundred bytes of memory, so a decompressed flood of blank lines must not all become events."""


class Framer(Interpreter):
    """The buffer always starts where the next event does."""

    def __init__(self) -> None:
        super().__init__()
        self._buffer = bytearray()
        self._cursor = 0
        """The bytes before it have been looked at."""
        self._past_bom = False
        self._missing_end = b""
        """What must come first if an error is to follow the event that `close` returned."""

    @abstractmethod
    def _next(self) -> Event | None:
        """The event at the start of the buffer, if it is whole. The caller takes its bytes out."""

    def _last(self) -> Event | None:
        """The event that the rest of the buffer makes now that the body has ended, if it is whole."""
        return None

    def encode_error(self, message: str, *, started: bool) -> bytes:
        return b""

    def error_event(self, message: str, *, started: bool) -> bytes:
        return (self._missing_end if started else b"") + self.encode_error(message, started=started)

    def feed(self, data: bytes) -> list[Event]:
        if self.problem:
            return [Event(data, Role.UNREADABLE)] if data else []
        self._buffer += data
        if not self._past_bom:
            if len(self._buffer) < len(BOM) and BOM.startswith(self._buffer):
                return []
            self._past_bom = True
            self._cursor = len(BOM) if self._buffer.startswith(BOM) else 0
        return self._drain(self._next)

    def close(self) -> list[Event]:
        events = self._drain(self._last) if self._past_bom else []
        if self.puzzled and not (self.recognised or self.problem):
            # Some other API lives at this path, and its way to end an answer is unknown.
            events.append(self._give_up_buffer("no event is in the expected dialect"))
        return events

    def unfinished(self) -> bytes:
        return bytes(self._buffer)

    @property
    def buffered(self) -> int:
        return len(self._buffer)

    def _drain(self, next_event: Callable[[], Event | None]) -> list[Event]:
        events: list[Event] = []
        try:
            while self._buffer and (event := next_event()):
                events.append(event)
                del self._buffer[: len(event.raw)]
                self._cursor = 0
                if len(events) > MAX_EVENTS_PER_FEED:
                    raise Unreadable("too many events arrived at once")
            check_size(len(self._buffer))
        except Unreadable as problem:
            events.append(self._give_up_buffer(str(problem)))
        return events

    def _give_up_buffer(self, problem: str) -> Event:
        raw = bytes(self._buffer)
        self._buffer.clear()
        return self.give_up(raw, problem)

    def _raw(self, end: int) -> bytes:
        check_size(end)
        return bytes(self._buffer[:end])

    def _bare_document(self, start: int, end: int) -> Event:
        """A JSON object outside the framing: an error, or the answer of a server that does not stream."""
        raw = self._raw(end)
        document = mapping(load(raw[start:]))
        if document.get("error") or document.get("type") == "error" or document.get("object") == "error":
            return self.fail(raw, document)
        raise Unreadable("a plain document came instead of a stream")


def check_size(size: int) -> None:
    if size > MAX_EVENT_BYTES:
        raise Unreadable("an event is over the size limit")
