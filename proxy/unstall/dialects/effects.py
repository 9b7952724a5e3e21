"""What a request can make the provider do, and so whether it is safe to send twice."""

import re
from collections.abc import Iterator
from enum import IntEnum

from unstall.dialects.framing.payload import Json, mapping, mappings, text


class Reach(IntEnum):
    """How far the tools of a request reach. The furthest one decides."""

    NO_TOOLS = 0
    CLIENT = 1
    SERVER_READS = 2
    EFFECTS = 3
    """Every tool that we do not know is taken to have them."""


_CLIENT_TYPES = re.compile(
    r"function|custom|local_shell|apply_patch|computer|computer_use(_preview)?|(bash|text_editor|computer|memory)_\d+"
)
_SEARCH_TYPES = re.compile(
    r"file_search|tool_search|web_search(_preview)?(_[\d_]+)?|tool_search_tool_(regex|bm25)(_\d+)?"
)
# Gemini and Converse name a tool's kind by its key.
_BY_KEY = {
    "functiondeclarations": Reach.CLIENT,
    "computeruse": Reach.CLIENT,
    "toolspec": Reach.CLIENT,
    "cachepoint": Reach.CLIENT,
    "googlesearch": Reach.SERVER_READS,
    "googlesearchretrieval": Reach.SERVER_READS,
    "filesearch": Reach.SERVER_READS,
}
# A stored agent or a cached context, like a stored prompt, can hold tools that the request does not show.
_HIDDEN_TOOLS = ("agent", "agent_reference", "mcp_servers", "container", "thread", "cachedContent", "cached_content")
_SERVER_STATE = ("conversation", "background")
# Groq's systems run code and visit pages with no tool in the request.
_MODEL_WITH_TOOLS = re.compile(r"(.*/)?compound(-beta)?(-mini)?")


def offers_tools(body: Json) -> bool:
    return bool(body.get("functions")) or any(_typed_tools(body)) or bool(_converse_tools(body))


def reach(body: Json) -> Reach:
    """For every dialect but Gemini. Gateways pass one provider's fields through another's API, so all are checked."""
    if _has_any(body, _HIDDEN_TOOLS) or isinstance(body.get("prompt"), dict):
        return Reach.EFFECTS
    if _MODEL_WITH_TOOLS.fullmatch(text(body.get("model"))):
        return Reach.EFFECTS
    return max([_reach_of_keyed(_converse_tools(body)), *map(_reach_of_typed, _typed_tools(body))])


def gemini_reach(body: Json) -> Reach:
    return Reach.EFFECTS if _has_any(body, _HIDDEN_TOOLS) else _reach_of_keyed(body.get("tools"))


def changes_state(body: Json) -> bool:
    """It appends to a conversation, or starts a job that outlives the connection."""
    return _has_any(body, _SERVER_STATE)


def _has_any(body: Json, fields: tuple[str, ...]) -> bool:
    holders = (body, mapping(body.get("additionalModelRequestFields")))
    return any(holder.get(field) not in (None, False, []) for holder in holders for field in fields)


def _typed_tools(body: Json) -> Iterator[object]:
    """Each list of tools that name their type. Responses and Messages can also declare them in the conversation."""
    for holder in (body, mapping(body.get("additionalModelRequestFields")), *mappings(body.get("input"))):
        if "tools" in holder:
            yield holder["tools"]
    for message in mappings(body.get("messages")):
        for block in mappings(message.get("content")):
            if block.get("type") == "tool_addition":
                tool = mapping(block.get("tool"))
                if tool.get("type") != "tool_reference":  # That names a tool which is declared elsewhere.
                    yield [tool.get("definition", tool)]


def _converse_tools(body: Json) -> object:
    return mapping(body.get("toolConfig")).get("tools")


def _reach_of_typed(tools: object, *, nested: bool = False) -> Reach:
    if not isinstance(tools, list):
        return Reach.NO_TOOLS if tools is None else Reach.EFFECTS
    return max((_reach_of_tool(tool, nested=nested) for tool in tools), default=Reach.NO_TOOLS)


def _reach_of_tool(tool: object, *, nested: bool) -> Reach:
    if not isinstance(tool, dict):
        return Reach.EFFECTS
    match tool.get("type"):
        case None:  # Anthropic's client tools have no type.
            return Reach.CLIENT
        case "namespace" if not nested:
            return _reach_of_typed(tool.get("tools"), nested=True)
        case "shell" if tool.get("environment") is None or mapping(tool["environment"]).get("type") == "local":
            return Reach.CLIENT
        case str(kind) if _CLIENT_TYPES.fullmatch(kind):
            return Reach.CLIENT
        case str(kind) if _SEARCH_TYPES.fullmatch(kind):
            return Reach.SERVER_READS
    return Reach.EFFECTS


def _reach_of_keyed(tools: object) -> Reach:
    if tools is None:
        return Reach.NO_TOOLS
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        return Reach.EFFECTS
    kinds = (key.replace("_", "").lower() for tool in tools for key in tool)
    return max((_BY_KEY.get(kind, Reach.EFFECTS) for kind in kinds), default=Reach.NO_TOOLS)
