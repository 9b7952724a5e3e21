"""Gemini as SSE or as one JSON array, on its own API, Vertex and Code Assist."""

from unstall.dialects.base import Dialect, Event, Filler, Role
from unstall.dialects.formats import usage
from unstall.dialects.framing import sse
from unstall.dialects.framing.document import DocumentReader
from unstall.dialects.framing.framer import Framer
from unstall.dialects.framing.payload import (
    WHITESPACE,
    Json,
    Scanner,
    Unreadable,
    dump,
    identifier,
    mapping,
    mappings,
    require_json_start,
    skip,
)
from unstall.dialects.interpreter import Interpreter, slot

_KNOWN_FIELDS = frozenset({"candidates", "usageMetadata", "promptFeedback", "modelVersion", "responseId"})


class GeminiEvents(Interpreter):
    def __init__(self) -> None:
        super().__init__()
        self._running: set[int] = set()
        self._ended: set[int] = set()

    def interpret(self, raw: bytes, event: Json) -> Event:
        if event.get("error"):
            return self.fail(raw, event)
        chunk = mapping(event.get("response")) or event  # Code Assist wraps each chunk.
        if chunk and _KNOWN_FIELDS.isdisjoint(chunk):
            return self.unknown(raw)
        self.response_id = self.response_id or identifier(chunk.get("responseId"))
        tokens = mapping(chunk.get("usageMetadata"))
        self.note_tokens(*usage.of_gemini(tokens))

        adds = ends = calls = False
        for candidate in mappings(chunk.get("candidates")):
            for part in mappings(mapping(candidate.get("content")).get("parts")):
                if any(value for key, value in part.items() if key != "thought"):
                    adds = True
                    calls = calls or "functionCall" in part
                    self.item_open = bool(part.get("thought") or mapping(part.get("functionCall")).get("willContinue"))
            index = slot(candidate.get("index"))
            reason = candidate.get("finishReason")
            if reason and reason != "FINISH_REASON_UNSPECIFIED":
                ends = True
                self._ended.add(index)
                self._running.discard(index)
            elif index not in self._ended:
                self._running.add(index)

        blocked = mapping(chunk.get("promptFeedback")).get("blockReason")
        if blocked or (not self._running and (ends or (self.finished and tokens))):
            return self.finish(raw, completes_tool=calls)
        return self.content(raw, completes_tool=calls) if adds or ends else self.empty(raw)

    def filler(self, harmless: frozenset[Filler]) -> bytes:
        """A comment makes Gemini CLI discard the answer and the Python SDK raise."""
        return b"\n"


class GeminiReader(GeminiEvents, sse.SseReader):
    def encode_error(self, message: str, *, started: bool) -> bytes:
        return b"data: " + error_body(message, 503) + b"\r\n\r\n"


class ArrayReader(GeminiEvents, Framer):
    """An event is an element with the bracket or comma before it.

    So a client that has seen any event stands just after an element, and the array can be ended from there. For the
    same reason the closing bracket of an unfinished answer is kept back.
    """

    def __init__(self) -> None:
        super().__init__()
        self._opened = False
        """An event has carried the opening bracket."""
        self._closed = False
        self._separated = False
        self._element: Scanner | None = None

    def _next(self) -> Event | None:
        while not self._element:
            position = self._cursor = skip(WHITESPACE, self._buffer, self._cursor)
            if self._closed and position:
                return Event(bytes(self._buffer[:position]), Role.HEARTBEAT)
            byte = bytes(self._buffer[position : position + 1])
            if not byte:
                return None
            if self._closed:
                raise Unreadable("the body goes on after its JSON")
            if byte == b"{":
                self._element = Scanner(position)
            elif byte == b"]" and (self._opened or self._separated):
                if not (self.finished or self.error):
                    return None
                self._closed = True
                return self.finish(self._raw(position + 1))
            elif byte == (b"," if self._opened else b"[") and not self._separated:
                self._separated = True
                self._cursor += 1
            else:
                raise Unreadable("the body is not a JSON array of objects")

        start, end = self._element.start, self._element.find_end(self._buffer)
        if end is None:
            return None
        self._element = None
        if not self._separated:
            self._closed = True
            return self._bare_document(start, end)
        self._opened, self._separated = True, False
        raw = self._raw(end)
        return self.read(raw, raw[start:])

    def _last(self) -> Event | None:
        if self._element:
            require_json_start(self._buffer, self._element.start)
        return None

    def closing(self) -> bytes:
        return b"]" if self._opened and not (self._closed or self.problem) else b""

    def encode_error(self, message: str, *, started: bool) -> bytes:
        return (b"," if started else b"[") + error_body(message, 503) + b"]"


def error_body(message: str, status: int) -> bytes:
    name = {500: "INTERNAL", 504: "DEADLINE_EXCEEDED"}.get(status, "UNAVAILABLE")
    return dump({"error": {"code": status, "message": message, "status": name}})


SSE = Dialect("gemini-sse", GeminiReader, error_body, patient=True)
ARRAY = Dialect("gemini-json-array", ArrayReader, error_body, patient=True)
DOCUMENT = Dialect("gemini", DocumentReader, error_body, patient=True)
