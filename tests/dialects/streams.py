"""A small whole answer in each wire format, as a list of events with the meaning that each must be given.

In `roles`, a letter is a role's initial, in lower case if the event can complete a tool call. In `opens`, a 1 says
that a tool call or reasoning item is open after the event.
"""

import json
from base64 import b64encode
from dataclasses import dataclass

from unstall.dialects.base import Dialect, Reader
from unstall.dialects.formats import anthropic, bedrock, chat, cohere, gemini, interactions, ollama, responses, turns
from unstall.dialects.framing import eventstream


@dataclass(frozen=True)
class Stream:
    dialect: Dialect
    events: list[bytes]
    roles: str
    opens: str
    tokens: tuple[int, int] = (11, 7)

    @property
    def body(self) -> bytes:
        return b"".join(self.events)

    def reader(self) -> Reader:
        assert self.dialect.reader
        return self.dialect.reader()


def encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()


def data(value: object) -> bytes:
    return b"data: " + encode(value) + b"\n\n"


def named(kind: str, **fields: object) -> bytes:
    return f"event: {kind}\n".encode() + data({"type": kind, **fields})


def step(kind: str, **fields: object) -> bytes:
    return f"event: {kind}\n".encode() + data({"event_type": kind, **fields})


def chunk(finish: object = None, index: int = 0, **delta: object) -> bytes:
    return data({"id": "c1", "choices": [{"index": index, "delta": delta, "finish_reason": finish}]})


def call(arguments: object) -> bytes:
    return chunk(tool_calls=[{"index": 0, "function": {"name": "ls", "arguments": arguments}}])


def candidate(*parts: object, **fields: object) -> dict[str, object]:
    usage = {"promptTokenCount": 11, "candidatesTokenCount": 7, "thoughtsTokenCount": 40}
    return {"candidates": [{"content": {"parts": parts}, **fields}], "usageMetadata": usage, "responseId": "g1"}


def frame(kind: str, **body: object) -> bytes:
    return eventstream.encode({":event-type": kind, ":message-type": "event"}, encode(body))


def invoked(event: object) -> bytes:
    return frame("chunk", bytes=b64encode(encode(event)).decode())


def line(**fields: object) -> bytes:
    return encode({"model": "m", "done": False, **fields}) + b"\n"


DONE = b"data: [DONE]\n\n"
TRICKY_TEXT = 'é\u2028🙂 "}]\\ \n\ndata: [DONE]'
METRICS = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 11, "outputTokenCount": 7}}

_RESPONSES = [
    named("response.created", response={"id": "resp_1"}, sequence_number=0),
    named("response.output_item.added", output_index=0, item={"type": "reasoning"}),
    named("keepalive"),
    named("response.output_item.done", output_index=0, item={"type": "reasoning"}),
    named("response.output_item.added", output_index=1, item={"type": "message"}),
    named("response.output_text.delta", delta=TRICKY_TEXT),
    named("response.output_text.delta", delta=""),
    named("response.output_item.done", output_index=1, item={"type": "message"}),
    named("response.output_item.added", output_index=2, item={"type": "function_call"}),
    named("response.function_call_arguments.delta", delta="{}"),
    named("response.function_call_arguments.done"),
    named("response.output_item.done", output_index=2, item={"type": "function_call"}),
    named("response.completed", response={"id": "resp_1", "usage": {"input_tokens": 11, "output_tokens": 7}}),
]
_MESSAGES = [
    named("message_start", message={"content": [], "usage": {"input_tokens": 3, "cache_read_input_tokens": 8}}),
    named("content_block_start", index=0, content_block={"type": "thinking", "thinking": ""}),
    named("ping"),
    named("content_block_delta", index=0, delta={"type": "thinking_delta", "thinking": TRICKY_TEXT}),
    named("content_block_stop", index=0),
    named("content_block_start", index=1, content_block={"type": "tool_use", "input": {}}),
    named("content_block_delta", index=1, delta={"type": "input_json_delta", "partial_json": ""}),
    named("content_block_delta", index=1, delta={"type": "input_json_delta", "partial_json": "{}"}),
    named("content_block_stop", index=1),
    named("message_delta", delta={"stop_reason": "tool_use"}, usage={"input_tokens": 0, "output_tokens": 7}),
    named("message_stop"),
]
_GEMINI = [
    candidate({"text": ""}),
    candidate({"text": TRICKY_TEXT, "thought": True}),
    candidate({"functionCall": {"name": "ls", "args": {}}}),
    candidate({"text": ""}, finishReason="STOP"),
]


def _payload(event: bytes) -> bytes:
    return event.partition(b"data: ")[2].strip()


STREAMS = {
    "chat": Stream(
        chat.STREAM,
        [
            b": queued\n\n",
            chunk(role="assistant", content=""),
            chunk(reasoning_content="hm"),
            chunk(content=TRICKY_TEXT),
            chunk(content=""),
            call('{"a":'),
            call("1}"),
            chunk("tool_calls"),
            data({"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 7}}),
            DONE,
        ],
        "HPCCHCcmMf",
        "0010011000",
    ),
    "responses": Stream(responses.STREAM, _RESPONSES, "PPHCPCHCPCccF", "0110000011100"),
    "messages": Stream(anthropic.STREAM, _MESSAGES, "PPHCCCHCcMF", "01110111000"),
    "gemini": Stream(gemini.SSE, [data(event).replace(b"\n", b"\r\n") for event in _GEMINI], "PCcM", "0100"),
    "code-assist": Stream(gemini.SSE, [data({"response": event}) for event in _GEMINI], "PCcM", "0100"),
    "gemini-array": Stream(
        gemini.ARRAY,
        [(b"\n,\r\n" if n else b"[") + json.dumps(event, indent=1).encode() for n, event in enumerate(_GEMINI)]
        + [b"\n]"],
        "PCcMF",
        "01000",
    ),
    "converse": Stream(
        bedrock.CONVERSE,
        [
            frame("messageStart", role="assistant"),
            frame("contentBlockDelta", contentBlockIndex=0, delta={"text": ""}),
            frame("contentBlockDelta", contentBlockIndex=0, delta={"reasoningContent": {"text": TRICKY_TEXT}}),
            frame("contentBlockStop", contentBlockIndex=0),
            frame("contentBlockStart", contentBlockIndex=1, start={"toolUse": {"name": "ls"}}),
            frame("contentBlockDelta", contentBlockIndex=1, delta={"toolUse": {"input": "{}"}}),
            frame("contentBlockStop", contentBlockIndex=1),
            frame("messageStop", stopReason="tool_use"),
            frame("metadata", usage={"inputTokens": 11, "outputTokens": 7}),
        ],
        "PPCCCCcFF",
        "001011000",
    ),
    "invoke": Stream(
        bedrock.INVOKE, [invoked(json.loads(_payload(event))) for event in _MESSAGES], "PPHCCCHCcMF", "01110111000"
    ),
    "invoke-llama": Stream(
        bedrock.INVOKE,
        [
            invoked({"generation": "a", "stop_reason": None}),
            invoked({"generation": "", "stop_reason": "stop", **METRICS}),
        ],
        "CF",
        "00",
    ),
    "ollama": Stream(
        ollama.STREAM,
        [
            line(message={"role": "assistant", "content": ""}),
            line(message={"role": "assistant", "content": "", "thinking": "hm"}),
            line(message={"role": "assistant", "content": TRICKY_TEXT}),
            line(message={"role": "assistant", "tool_calls": [{"function": {"name": "ls", "arguments": {}}}]}),
            line(message={"role": "assistant", "content": ""}, done=True, prompt_eval_count=11, eval_count=7),
        ],
        "PCCcF",
        "01000",
    ),
    "cohere": Stream(
        cohere.STREAM,
        [
            named("message-start", id="c1", delta={"message": {"role": "assistant", "content": []}}),
            named("content-start", delta={"message": {"content": {"type": "thinking", "thinking": ""}}}),
            named("content-delta", delta={"message": {"content": {"thinking": TRICKY_TEXT}}}),
            named("content-end"),
            named("tool-call-start", delta={"message": {"tool_calls": {"function": {"name": "ls"}}}}),
            named("tool-call-end"),
            named("message-end", delta={"usage": {"tokens": {"input_tokens": 11, "output_tokens": 7}}}),
            DONE,
        ],
        "PPCCCcFF",
        "01101000",
    ),
    "interactions": Stream(
        interactions.STREAM,
        [
            step("interaction.created", interaction={"id": "i1", "status": "in_progress"}),
            step("interaction.status_update", status="in_progress"),
            step("step.start", index=0, step={"type": "model_output"}),
            step("step.delta", index=0, delta={"type": "text", "text": TRICKY_TEXT}),
            step("step.stop", index=0),
            step("step.start", index=1, step={"type": "function_call", "id": "c", "name": "ls", "arguments": {}}),
            step("step.stop", index=1),
            step("interaction.completed", interaction={"usage": {"total_input_tokens": 11, "total_output_tokens": 7}}),
            b"event: done\n" + DONE,
        ],
        "PPPCCCcFF",
        "000001000",
    ),
    "completions": Stream(
        chat.COMPLETIONS,
        [
            data({"choices": [{"index": 0, "text": TRICKY_TEXT}]}),
            data({"choices": [{"index": 0, "text": "", "finish_reason": "length"}]}),
            data({"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 7}}),
            DONE,
        ],
        "CMMF",
        "0000",
    ),
    "document": Stream(
        chat.DOCUMENT,
        [
            encode(
                {
                    "choices": [{"message": TRICKY_TEXT}],
                    "n": -1.5e9,
                    "usage": {"prompt_tokens": 11, "completion_tokens": 7},
                }
            )
        ],
        "F",
        "0",
    ),
}
TURN = Stream(turns.TURN, [_payload(event) for event in _RESPONSES], "PPHCPCHCPCccF", "0110000011100")
