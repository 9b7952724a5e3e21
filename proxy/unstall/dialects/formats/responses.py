"""OpenAI Responses. The Codex backend speaks the same events."""

from dataclasses import replace

from unstall.dialects.base import Dialect, Event
from unstall.dialects.formats import usage
from unstall.dialects.formats.generic import error_body, error_object
from unstall.dialects.framing import sse
from unstall.dialects.framing.document import DocumentReader
from unstall.dialects.framing.payload import Json, count, identifier, mapping, text
from unstall.dialects.interpreter import Interpreter, heartbeat, slot
from unstall.dialects.weight import weigh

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
        self._open_items: dict[int, bool] = {}
        """Whether each is a tool call."""
        self._id: str | None = None
        self._sequence_number = -1

    def interpret(self, raw: bytes, event: Json) -> Event:
        kind = text(event.get("type"))
        self._sequence_number = count(event.get("sequence_number")) or self._sequence_number + 1
        if kind.endswith(".delta"):
            return self.content(raw, weigh(event.get("delta", event)))
        if kind in ("keepalive", "ping"):
            return heartbeat(raw)
        if kind in ("error", "response.error") or (event.get("error") and not kind):
            return self.fail(raw, event)

        response = mapping(event.get("response"))
        self._id = identifier(response.get("id")) or self._id
        if kind in _WHOLE or kind in _FAILED:
            self.note_tokens(*usage.of_messages(mapping(response.get("usage"))))
            if kind in _FAILED or response.get("status") == "failed":
                return self.fail(raw, response, disguised=kind in _WHOLE)
            return self.finish(raw)

        index = slot(event.get("output_index"))
        item_kind = text(mapping(event.get("item")).get("type"))
        if kind == "response.output_item.added" and item_kind != "message":
            self._open_items[index] = item_kind not in ("reasoning", "compaction")
            self._note_items()
        if kind == "response.output_item.done":
            self._open_items.pop(index, None)
            self._note_items()
            return self.remark(raw, completes_tool=item_kind not in _NOT_RUN_BY_CLIENT, ends_block=True)
        if kind in _PREAMBLE:
            return self.reads_prompt(raw, event) or self.preamble(raw)
        if kind.startswith("response."):
            return self.remark(raw, completes_tool=kind in _ARGUMENTS_DONE)
        return self.unknown(raw)

    def _note_items(self) -> None:
        self.note_open(tool=any(self._open_items.values()), reasoning=bool(self._open_items))


class ResponsesReader(ResponsesEvents, sse.SseReader):
    """Its `ping` is for Codex alone: the SDKs' accumulators raise on any event before `response.created`."""

    def encode_error(self, message: str, status: int, *, started: bool) -> bytes:
        # The SDKs raise only on the nested form, and Codex retries only on `response.failed`.
        number = self._sequence_number + 1 if started else 0
        error = error_object(message, status)
        response = {
            "id": (started and self._id) or "resp_unstall",
            "object": "response",
            "status": "failed",
            "error": {"code": error["code"], "message": error["message"]},
            "output": [],
        }
        first = {"type": "error", "sequence_number": number, "error": error}
        second = {"type": "response.failed", "sequence_number": number + 1, "response": response}
        return sse.encode(first, "error") + sse.encode(second, "response.failed")


STREAM = Dialect("openai-responses", ResponsesReader, error_body)
DOCUMENT = replace(STREAM, reader=DocumentReader)
