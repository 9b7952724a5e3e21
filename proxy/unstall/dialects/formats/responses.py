"""OpenAI Responses, over SSE and over a WebSocket. The Codex backend speaks the same events."""

from dataclasses import replace

from unstall.dialects.base import Dialect, Event, Filler, Role
from unstall.dialects.formats import usage
from unstall.dialects.formats.generic import error_body
from unstall.dialects.framing import sse
from unstall.dialects.framing.document import DocumentReader
from unstall.dialects.framing.framer import check_size
from unstall.dialects.framing.payload import Json, Unreadable, count, dump, identifier, mapping, text
from unstall.dialects.interpreter import Interpreter, slot

_PREAMBLE = frozenset(
    {
        "response.created",
        "response.queued",
        "response.in_progress",
        "response.output_item.added",
        "response.content_part.added",
        "response.reasoning_summary_part.added",
        "response.metadata",
        "codex.rate_limits",
        "codex.response.metadata",
    }
)
_WHOLE = frozenset({"response.completed", "response.incomplete", "response.done"})
_FAILED = frozenset({"response.failed", "response.cancelled"})
_ARGUMENTS_DONE = frozenset({"response.function_call_arguments.done", "response.custom_tool_call_input.done"})
_NOT_RUN_BY_CLIENT = frozenset(
    {
        "message",
        "reasoning",
        "compaction",
        "web_search_call",
        "file_search_call",
        "code_interpreter_call",
        "image_generation_call",
        "mcp_call",
        "mcp_list_tools",
    }
)


class ResponsesEvents(Interpreter):
    def __init__(self) -> None:
        super().__init__()
        self._open_items: set[int] = set()
        self._id: str | None = None
        self._sequence_number = -1

    def interpret(self, raw: bytes, event: Json) -> Event:
        kind = text(event.get("type"))
        self._sequence_number = count(event.get("sequence_number")) or self._sequence_number + 1
        if kind.endswith(".delta"):
            return self.empty(raw) if event.get("delta") == "" else self.content(raw)
        if kind in ("keepalive", "ping"):
            return Event(raw, Role.HEARTBEAT)
        if kind in ("error", "response.error") or (event.get("error") and not kind):
            return self.fail(raw, event)

        response = mapping(event.get("response"))
        self._id = identifier(response.get("id")) or self._id
        if kind in _WHOLE or kind in _FAILED:
            self.note_tokens(*usage.of_messages(mapping(response.get("usage"))))
            failed = kind in _FAILED or response.get("status") == "failed"
            return self.fail(raw, response) if failed else self.finish(raw)

        completes_tool = kind in _ARGUMENTS_DONE
        item_kind = text(mapping(event.get("item")).get("type"))
        if kind == "response.output_item.added" and item_kind != "message":
            self._open_items.add(slot(event.get("output_index")))
        elif kind == "response.output_item.done":
            self._open_items.discard(slot(event.get("output_index")))
            completes_tool = item_kind not in _NOT_RUN_BY_CLIENT
        self.item_open = bool(self._open_items)
        if kind in _PREAMBLE:
            return self.preamble(raw)
        return self.content(raw, completes_tool=completes_tool) if kind.startswith("response.") else self.unknown(raw)


class ResponsesReader(ResponsesEvents, sse.SseReader):
    """Its event filler is for Codex alone: the SDKs' accumulators raise on any event before `response.created`."""

    def encode_error(self, message: str, *, started: bool) -> bytes:
        # The SDKs raise only on the nested form, and Codex retries only on `response.failed`.
        number = self._sequence_number + 1 if started else 0
        error = {"type": "server_error", "code": "server_error", "message": message, "param": None}
        response = {
            "id": (started and self._id) or "resp_unstall",
            "object": "response",
            "status": "failed",
            "error": {"code": "server_error", "message": message},
            "output": [],
        }
        first = {"type": "error", "sequence_number": number, "error": error}
        second = {"type": "response.failed", "sequence_number": number + 1, "response": response}
        return sse.encode(first, "error") + sse.encode(second, "response.failed")


class TurnReader(ResponsesEvents):
    """One turn on a WebSocket, a whole message a call. It has no error event, because Codex can hang on one."""

    def feed(self, data: bytes) -> list[Event]:
        if self.problem:
            return [Event(data, Role.UNREADABLE)]
        try:
            check_size(len(data))
            event = self.read(data, data)
        except Unreadable as problem:
            event = self.give_up(data, str(problem))
        self.response_id = self._id  # The handshake's headers name the connection, not the turn.
        return [event]

    def close(self) -> list[Event]:
        return []

    def unfinished(self) -> bytes:
        return b""

    @property
    def buffered(self) -> int:
        return 0

    def filler(self, harmless: frozenset[Filler]) -> bytes:
        return dump({"type": "ping" if Filler.PING in harmless else "keepalive"})


STREAM = Dialect("openai-responses", ResponsesReader, error_body)
DOCUMENT = replace(STREAM, reader=DocumentReader)
TURN = Dialect("openai-responses-websocket", TurnReader, error_body, patient=True)
