"""OpenAI Chat Completions, and the many services that copy it."""

from dataclasses import replace
from functools import partial

import msgspec

from unstall.dialects.base import Dialect, Event, Filler, Role
from unstall.dialects.formats import usage
from unstall.dialects.formats.generic import error_body
from unstall.dialects.framing import sse
from unstall.dialects.framing.document import DocumentReader
from unstall.dialects.framing.payload import Json, identifier, mapping, mappings
from unstall.dialects.interpreter import slot

_REASONING = frozenset({"reasoning", "reasoning_content", "reasoning_details", "reasoning_text"})
_LABELS = frozenset({"role", "channel"})
_EMPTY_CHUNK = sse.encode({"id": "", "object": "chat.completion.chunk", "created": 0, "model": "", "choices": []})
_CONTENT = Role.CONTENT


class _TextDelta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: None = None
    function_call: None = None


class _TextChoice(msgspec.Struct, gc=False):
    delta: _TextDelta
    index: int = 0
    finish_reason: None = None
    error: None = None


class _TextChunk(msgspec.Struct, gc=False):
    """Most chunks add text to the first choice and do nothing else. No other kind fits this type."""

    choices: tuple[_TextChoice]
    usage: None = None
    error: None = None
    x_groq: None = None


_decode_text_chunk = msgspec.json.Decoder(_TextChunk).decode


class ChatReader(sse.SseReader):
    def __init__(self, choices: int = 1) -> None:
        super().__init__()
        self._expected = choices
        self._seen: set[int] = set()
        self._ended: set[int] = set()
        self._calls_tools = False
        self._underway = False
        """The first choice has had content, so more text for it changes nothing but `item_open`."""

    def read(self, raw: bytes, payload: bytes, name: bytes = b"") -> Event:
        if self._underway and not name:
            try:
                choice = _decode_text_chunk(payload).choices[0]
            except (ValueError, RecursionError):
                return super().read(raw, payload)
            delta = choice.delta
            if not choice.index and (delta.content or delta.reasoning or delta.reasoning_content):
                self.item_open = self._calls_tools or not delta.content
                return Event(raw, _CONTENT)
        return super().read(raw, payload, name)

    def interpret(self, raw: bytes, event: Json) -> Event:
        groq = mapping(event.get("x_groq"))
        self.response_id = self.response_id or identifier(groq.get("id"))
        tokens = mapping(event.get("usage") or groq.get("usage"))
        self.note_tokens(*usage.of_chat(tokens))
        if event.get("error") or "error" in (event.get("type"), event.get("object")):
            return self.fail(raw, event)
        if groq.get("error"):
            return self.fail(raw, groq)
        if "choices" not in event and not tokens:
            return Event(raw, Role.HEARTBEAT) if event.get("type") in ("ping", "keepalive") else self.unknown(raw)

        adds = ends = completes_tool = False
        for choice in mappings(event.get("choices")):
            reason = choice.get("finish_reason")
            if choice.get("error") or reason == "error":
                return self.fail(raw, choice)
            index = slot(choice.get("index"))
            self._seen.add(index)
            delta = mapping(choice.get("delta"))
            if self._take_delta(delta) or choice.get("text") or choice.get("message"):
                adds = True
                self._underway = self._underway or index == 0
                completes_tool = completes_tool or _could_complete_call(delta)
            if reason:
                ends = True
                self._ended.add(index)

        completes_tool = completes_tool or (ends and self._calls_tools)
        if (ends and len(self._ended) >= max(len(self._seen), self._expected)) or (self.finished and tokens):
            return self.finish(raw, completes_tool=completes_tool)
        return self.content(raw, completes_tool=completes_tool) if adds or ends else self.empty(raw)

    def _take_delta(self, delta: Json) -> bool:
        """Note what the delta opens, and return whether it adds anything."""
        filled = {key for key, value in delta.items() if value and key not in _LABELS}
        if not filled:
            return False
        # No event closes a call, and the next one can be written in silence, so calls stay open to the finish.
        self._calls_tools = self._calls_tools or "tool_calls" in filled or "function_call" in filled
        thinks = any(part.get("type") == "thinking" for part in mappings(delta.get("content")))  # Mistral
        self.item_open = self._calls_tools or thinks or ("content" not in filled and not filled.isdisjoint(_REASONING))
        return True

    def on_done(self, raw: bytes) -> Event:
        return self.finish(raw, completes_tool=self._calls_tools)

    def filler(self, harmless: frozenset[Filler]) -> bytes:
        return _EMPTY_CHUNK if Filler.PING in harmless else sse.COMMENT

    def encode_error(self, message: str, *, started: bool) -> bytes:
        return b"data: " + error_body(message, 503) + b"\n\n"


def _could_complete_call(delta: Json) -> bool:
    """The ai SDK runs a tool as soon as its arguments parse, without waiting for the finish."""
    functions = [call.get("function") for call in mappings(delta.get("tool_calls"))] + [delta.get("function_call")]
    pieces = (mapping(function).get("arguments") for function in functions)
    return any(piece.rstrip().endswith("}") if isinstance(piece, str) else piece is not None for piece in pieces)


STREAM = Dialect("openai-chat", ChatReader, error_body)
DOCUMENT = replace(STREAM, reader=DocumentReader)


def stream_of(choices: int) -> Dialect:
    """The first of several choices can finish before the next has begun, so the reader must know how many to expect."""
    return replace(STREAM, reader=partial(ChatReader, choices)) if choices > 1 else STREAM
