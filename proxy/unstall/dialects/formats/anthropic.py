"""Anthropic Messages, which Vertex serves in the same form and Bedrock inside its own frames."""

from dataclasses import replace

from unstall.dialects.base import Dialect, Event, Role
from unstall.dialects.formats import usage
from unstall.dialects.framing import sse
from unstall.dialects.framing.document import DocumentReader
from unstall.dialects.framing.payload import Json, count, dump, mapping, mappings, text
from unstall.dialects.interpreter import Interpreter, slot


class MessagesEvents(Interpreter):
    def __init__(self) -> None:
        super().__init__()
        self._open_blocks: dict[int, str] = {}
        self._usage: Json = {}

    def interpret(self, raw: bytes, event: Json) -> Event:
        match event.get("type"):
            case "content_block_delta":
                delta = mapping(event.get("delta"))
                adds = any(value for key, value in delta.items() if key != "type")
                return self.content(raw) if adds else self.empty(raw)
            case "ping":
                return Event(raw, Role.HEARTBEAT)
            case "message_start":
                return self._start_message(raw, mapping(event.get("message")))
            case "content_block_start":
                return self._start_block(raw, slot(event.get("index")), mapping(event.get("content_block")))
            case "content_block_stop":
                kind = self._open_blocks.pop(slot(event.get("index")), None)
                self.item_open = bool(self._open_blocks)
                return self.content(raw, completes_tool=kind == "tool_use")
            case "message_delta":
                self._note_usage(mapping(event.get("usage")))
                return self.content(raw)
            case "message_stop":
                return self.finish(raw)
            case kind if kind == "error" or (event.get("error") and not kind):
                return self.fail(raw, event)
        return self.unknown(raw)

    def _start_message(self, raw: bytes, message: Json) -> Event:
        self._note_usage(mapping(message.get("usage")))
        # A call made by code that the server runs comes whole, inside the opening event.
        if blocks := mappings(message.get("content")):
            return self.content(raw, completes_tool=any(block.get("type") == "tool_use" for block in blocks))
        return self.preamble(raw)

    def _start_block(self, raw: bytes, index: int, block: Json) -> Event:
        kind = text(block.get("type"))[:64]
        if kind != "text":
            self._open_blocks[index] = kind
            self.item_open = True
        return self.preamble(raw) if kind in ("text", "thinking") and not block.get(kind) else self.content(raw)

    def _note_usage(self, latest: Json) -> None:
        """A later event can leave out counts that an earlier one gave, and gateways fill the gaps with zeros."""
        for name in (*usage.ANTHROPIC_INPUTS, "output_tokens"):
            tokens = count(latest.get(name))
            if tokens or self._usage.get(name) is None:
                self._usage[name] = tokens
        self.note_tokens(*usage.of_messages(self._usage))


class MessagesReader(MessagesEvents, sse.SseReader):
    def encode_error(self, message: str, *, started: bool) -> bytes:
        # The one type that every client retries in-band: opencode exits on `api_error`.
        return b"event: error\ndata: " + error_body(message, 529) + b"\n\n"


def error_body(message: str, status: int) -> bytes:
    kind = "overloaded_error" if status in (503, 529) else "api_error"
    return dump({"type": "error", "error": {"type": kind, "message": message}})


STREAM = Dialect("anthropic-messages", MessagesReader, error_body)
DOCUMENT = replace(STREAM, reader=DocumentReader)
