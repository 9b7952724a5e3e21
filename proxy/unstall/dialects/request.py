"""The fields of a request's body that matter here, and whether it is safe to send twice."""

import re
from collections.abc import Mapping
from typing import Any, TypedDict

import msgspec

from unstall.dialects.framing.encoding import DecodeError, decoder_for
from unstall.dialects.framing.payload import Json, load, mapping, mappings

type _KeyedTools = list[dict[str, msgspec.Raw]] | None


class _Tool(TypedDict, total=False):
    type: Any
    environment: Any
    tools: Any


class _InputItem(TypedDict, total=False):
    tools: list[_Tool]


class _ToolConfig(TypedDict, total=False):
    tools: _KeyedTools


class _Common(TypedDict, total=False):
    """The conversation is passed over without being built, which is what keeps a large request cheap."""

    model: Any
    stream: Any
    service_tier: Any
    serviceTier: Any
    jsonrpc: Any


class _Body(_Common, total=False):
    type: Any
    messages: msgspec.Raw
    input: str | list[_InputItem] | None
    tools: list[_Tool] | None
    functions: list[_Tool] | None
    toolConfig: _ToolConfig | None
    additionalModelRequestFields: Any
    n: Any
    generate: Any
    stream_id: Any
    background: Any
    conversation: Any
    prompt: Any
    inputText: msgspec.Raw
    mcp_servers: Any
    container: Any
    thread: Any


class _OtherBody(_Common, total=False):
    prompt: msgspec.Raw


class _GeminiRequest(TypedDict, total=False):
    tools: _KeyedTools
    cachedContent: Any
    cached_content: Any


class _GeminiBody(_Common, _GeminiRequest, total=False):
    request: _GeminiRequest


BODY = msgspec.json.Decoder(_Body)
GEMINI_BODY = msgspec.json.Decoder(_GeminiBody)
ANY_BODY = msgspec.json.Decoder(_OtherBody | list[_Common])

_OPENS_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*+[\[{]")
# Tools that the client runs, and the server's read-only searches. Every other type is taken to have effects.
_HARMLESS_TYPES = re.compile(
    r"function|custom|local_shell|apply_patch|computer|computer_use(_preview)?|file_search|tool_search"
    r"|web_search(_preview)?(_[\d_]+)?|(bash|text_editor|computer|memory)_\d+|tool_search_tool_(regex|bm25)(_\d+)?"
)
_HARMLESS_KEYS = frozenset(
    {
        "functiondeclarations",
        "computeruse",
        "googlesearch",
        "googlesearchretrieval",
        "filesearch",
        "toolspec",
        "cachepoint",
    }
)
# A cached context, like a stored prompt, can hold tools that the request does not show.
_SERVER_STATE = ("conversation", "background", "mcp_servers", "container", "thread", "cachedContent", "cached_content")


def parse(headers: Mapping[str, str], body: bytes | None, fields: msgspec.json.Decoder[Any]) -> Any:
    """The body as JSON, or None if it is not there, not JSON or too large once decompressed."""
    decoder = decoder_for(headers.get("content-encoding", ""))
    if not body or not decoder:
        return None
    try:
        plain = decoder.feed(body)
    except DecodeError:
        return None
    return load(plain, fields) if _OPENS_JSON.match(plain) else None


def offers_tools(body: Json) -> bool:
    return bool(body.get("functions")) or any(_typed_tools(body)) or bool(_converse_tools(body))


def is_replayable(body: Json) -> bool:
    """For every dialect but Gemini. Gateways pass one provider's fields through another's API, so all are checked."""
    return (
        _is_stateless(body)
        and _is_stateless(mapping(body.get("additionalModelRequestFields")))
        and not isinstance(body.get("prompt"), dict)
        and all(map(_typed_are_harmless, _typed_tools(body)))
        and _keyed_are_harmless(_converse_tools(body))
    )


def is_gemini_replayable(body: Json) -> bool:
    return _is_stateless(body) and _keyed_are_harmless(body.get("tools"))


def _is_stateless(body: Json) -> bool:
    return all(body.get(field) in (None, False, []) for field in _SERVER_STATE)


def _typed_tools(body: Json) -> list[object]:
    """Each list of tools that name their type. Responses can also declare them among the input."""
    holders = [body, mapping(body.get("additionalModelRequestFields")), *mappings(body.get("input"))]
    return [holder["tools"] for holder in holders if "tools" in holder]


def _converse_tools(body: Json) -> object:
    return mapping(body.get("toolConfig")).get("tools")


def _typed_are_harmless(tools: object, *, nested: bool = False) -> bool:
    if not isinstance(tools, list):
        return tools is None
    return all(isinstance(tool, dict) and _is_harmless(tool, nested=nested) for tool in tools)


def _is_harmless(tool: Json, *, nested: bool) -> bool:
    match tool.get("type"):
        case None:  # Anthropic's client tools have no type.
            return True
        case "namespace":
            return not nested and _typed_are_harmless(tool.get("tools"), nested=True)
        case "shell":
            return tool.get("environment") is None or mapping(tool["environment"]).get("type") == "local"
        case kind:
            return isinstance(kind, str) and _HARMLESS_TYPES.fullmatch(kind) is not None


def _keyed_are_harmless(tools: object) -> bool:
    """Gemini and Converse name a tool's kind by its key."""
    if not isinstance(tools, list):
        return tools is None
    return all(
        isinstance(tool, dict) and all(key.replace("_", "").lower() in _HARMLESS_KEYS for key in tool) for tool in tools
    )
