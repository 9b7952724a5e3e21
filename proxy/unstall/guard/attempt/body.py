"""Read one attempt's response body, as far as its status, encoding and dialect allow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from unstall.dialects.base import Call, Event, ProviderError, Reader, Role
from unstall.dialects.classify import opens_mcp_channel
from unstall.dialects.errors import categorize
from unstall.dialects.framing.encoding import DecodeError, decoder_for
from unstall.guard.actions import Note

# Enough for any provider's error, and for the first event of an MCP channel.
MAX_SAMPLE_BYTES = 64 << 10
# No heartbeat is this large, so an event that has grown past it is content on its way.
_LARGE_EVENT_BYTES = 4096


@dataclass(frozen=True, slots=True)
class Head:
    """A response head. Header names are in lower case."""

    status: int
    headers: Mapping[str, str]

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def sized(self) -> bool:
        return "content-length" in self.headers

    @property
    def encoding(self) -> str:
        return self.headers.get("content-encoding", "")


class Opaque:
    """A body that passes as it is: an error, an unknown encoding or an unknown dialect.

    Its start is sampled for the provider's error, or for the sign of an MCP channel.
    """

    def __init__(self, head: Head) -> None:
        self._head = head
        self._decoder = decoder_for(head.encoding)
        self._sample = b""
        self.mcp = any(name.startswith("mcp-") for name in head.headers)

    def feed(self, data: bytes) -> Note | None:
        if self._decoder is None:
            return None
        try:
            self._sample += self._decoder.feed(data)[: MAX_SAMPLE_BYTES - len(self._sample)]
        except DecodeError:
            self._decoder = None
            return Note("a response could not be decoded, so it passes unread")
        known = opens_mcp_channel(self._sample) if self._head.ok else None
        if known is not None or len(self._sample) == MAX_SAMPLE_BYTES:
            self._decoder = None
            self.mcp = self.mcp or bool(known)
        return None

    @property
    def error(self) -> ProviderError | None:
        return categorize(self._head.status, self._head.headers, self._sample) if self._head.status >= 400 else None


class Answer:
    """A body in a known dialect. If the reader gives up or has a bug, the decoded bytes flow on unread."""

    def __init__(self, reader: Reader, decode: Callable[[bytes], bytes] | None, dialect: str) -> None:
        self.reader = reader
        self.readable = True
        self.growing = False
        """The last bytes added to a large event."""
        self.note: Note | None = None
        self._decode = decode
        self._dialect = dialect
        # Our own copy of the reader's buffer: after a bug, the reader's cannot be trusted.
        self._unread = bytearray()

    @classmethod
    def of(cls, call: Call, head: Head) -> "Answer | None":
        decoder = decoder_for(head.encoding)
        if call.dialect.reader is None or decoder is None or not head.ok or head.status == 204:
            return None
        return cls(call.dialect.reader(), decoder.feed if head.encoding else None, call.dialect.name)

    def feed(self, data: bytes) -> list[Event]:
        """Raises DecodeError."""
        if self._decode and not (data := self._decode(data)):
            return []
        if not self.readable:
            return [Event(data, Role.UNREADABLE)]
        try:
            events = self.reader.feed(data)
            buffered = self.reader.buffered
        except Exception as error:
            return self._failed(error, data)
        self.growing = buffered > _LARGE_EVENT_BYTES and not data.isspace()
        if buffered:
            self._unread += data
            del self._unread[:-buffered]
        elif self._unread:
            self._unread.clear()
        if self.reader.problem:
            self._give_up(self.reader.problem)
        return events

    def close(self) -> list[Event]:
        if not self.readable:
            return []
        try:
            events = self.reader.close()
        except Exception as error:
            return self._failed(error, b"")
        del self._unread[: sum(len(event.raw) for event in events)]
        if self.reader.problem:
            self._give_up(self.reader.problem)
        return events

    def rest(self) -> bytes:
        """What follows a finished answer's last event at a clean end: its own framing, but never half an event."""
        closing = self.reader.closing() if self.readable else b""
        return bytes(self._unread) if self._unread.strip() == closing.strip() else closing

    @property
    def buffered(self) -> int:
        return len(self._unread)

    def _failed(self, error: Exception, data: bytes) -> list[Event]:
        rest = bytes(self._unread) + data
        self._give_up("its reader has a bug", error)
        return [Event(rest, Role.UNREADABLE)]

    def _give_up(self, problem: str, error: Exception | None = None) -> None:
        self.readable = False
        self._unread.clear()
        self.note = Note(f"a stream in {self._dialect} flows on under the idle timer alone: {problem}", error)
