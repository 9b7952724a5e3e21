"""What each client waits for and which ending it retries. docs/clients.md has the measurements."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from fnmatch import fnmatchcase

from unstall.dialects.base import Filler
from unstall.records.vocabulary import Ending


class SameRetry(StrEnum):
    """When a client's retry after a break in mid-answer is the same request, so that a kept answer fits it."""

    NEVER = "never"
    BEFORE_A_BLOCK_ENDS = "before_a_block_ends"
    ALWAYS = "always"


@dataclass(frozen=True, slots=True)
class Profile:
    name: str
    user_agent: str
    """A glob, matched against the whole User-Agent in lower case."""
    ending: Ending = Ending.EVENT
    head_wait: float = 5.0
    """How long the response head may be kept back, in seconds from the request."""
    timeouts: tuple[float, ...] = ()
    """The silences, in seconds, after which this client gives up by itself."""
    head_timeouts: tuple[float, ...] = ()
    """The same, for timers that run only until the response head."""
    hold_tool_calls: bool = False
    """It runs a tool twice if the stream breaks after the call."""
    filler_events: bool = False
    """It has a timer that comments do not reset."""
    fillers: frozenset[Filler] = frozenset({Filler.COMMENT, Filler.EMPTY_MESSAGE})
    """The forms that are known to do it no harm. Any reader of SSE or of Ollama's lines takes these two."""
    resends: bool = False
    """An agent that sends a failed request again by itself, and has a timer of its own for a silent one."""
    head_patience: float | None = None
    """How long it waits for a response head with its default settings. None if it waits for ever, or is unknown."""
    same_retry: SameRetry = SameRetry.NEVER

    @property
    def harmless_fillers(self) -> frozenset[Filler]:
        return self.fillers | {Filler.PING} if self.filler_events else self.fillers


_STAINLESS = Profile("", "", head_wait=280.0, timeouts=(300.0, 600.0))

# The first match wins. Agents come first, as their User-Agent can also name the SDK inside them.
PROFILES = (
    Profile(
        "opencode",
        "opencode/*",
        Ending.FIN,
        timeouts=(300.0,),
        head_timeouts=(10.0,),
        hold_tool_calls=True,
        resends=True,
        head_patience=300.0,
        same_retry=SameRetry.ALWAYS,
    ),
    Profile(
        "claude-code",
        "claude-cli/*",
        Ending.FIN,
        timeouts=(180.0, 300.0, 600.0),
        filler_events=True,
        resends=True,
        same_retry=SameRetry.BEFORE_A_BLOCK_ENDS,
    ),
    Profile("codex", "codex*", Ending.FIN, timeouts=(300.0,), filler_events=True, resends=True),
    Profile(
        "gemini-cli",
        "geminicli*",
        Ending.JSON,
        head_wait=45.0,
        timeouts=(300.0,),
        head_timeouts=(60.0,),
        hold_tool_calls=True,
        fillers=frozenset({Filler.BLANK_LINE}),
        resends=True,
        head_patience=60.0,
        same_retry=SameRetry.ALWAYS,
    ),
    replace(_STAINLESS, name="openai-python", user_agent="*openai/python*"),
    replace(_STAINLESS, name="openai-js", user_agent="*openai/js*"),
    replace(_STAINLESS, name="anthropic-python", user_agent="*anthropic*/python*"),
    replace(_STAINLESS, name="anthropic-js", user_agent="*anthropic*/js*"),
    Profile(
        "boto3",
        "boto3/*",
        head_wait=45.0,
        timeouts=(60.0,),
        fillers=frozenset({Filler.UNKNOWN_FRAME}),
        head_patience=60.0,
    ),
    Profile("ai-sdk", "*ai-sdk*", timeouts=(300.0,)),
    Profile("google-genai", "google-genai-sdk/*", fillers=frozenset({Filler.BLANK_LINE})),
    Profile("ollama", "ollama-*"),
)

_PRODUCT = re.compile(r"[a-z0-9][a-z0-9._-]{0,39}")


def profile_for(headers: Mapping[str, str], custom: Sequence[Profile] = ()) -> Profile:
    """The profile of a client. An unknown one is named after the first word of its User-Agent."""
    text = headers.get("user-agent", "")[:512].lower()
    for profile in (*custom, *PROFILES):
        if fnmatchcase(text, profile.user_agent):
            return profile
    product = _PRODUCT.match(text)
    return Profile(product.group() if product else "unknown", "*")
