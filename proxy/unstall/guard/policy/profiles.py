"""What each client waits for and which ending it retries. docs/clients.md has the measurements."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from unstall.records.vocabulary import Ending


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


_STAINLESS = Profile("", "", head_wait=280.0, timeouts=(300.0, 600.0))

# The first match wins. Agents come first, as their User-Agent can also name the SDK inside them.
PROFILES = (
    Profile("opencode", "opencode/*", Ending.FIN, timeouts=(300.0,), head_timeouts=(10.0,), hold_tool_calls=True),
    Profile("claude-code", "claude-cli/*", Ending.FIN, timeouts=(180.0, 300.0, 600.0), filler_events=True),
    Profile("codex", "codex*", Ending.FIN, timeouts=(300.0,), filler_events=True),
    Profile(
        "gemini-cli",
        "geminicli*",
        Ending.JSON,
        head_wait=45.0,
        timeouts=(300.0,),
        head_timeouts=(60.0,),
        hold_tool_calls=True,
    ),
    replace(_STAINLESS, name="openai-python", user_agent="*openai/python*"),
    replace(_STAINLESS, name="openai-js", user_agent="*openai/js*"),
    replace(_STAINLESS, name="anthropic-python", user_agent="*anthropic*/python*"),
    replace(_STAINLESS, name="anthropic-js", user_agent="*anthropic*/js*"),
    Profile("boto3", "boto3/*", head_wait=45.0, timeouts=(60.0,)),
    Profile("ai-sdk", "*ai-sdk*", timeouts=(300.0,)),
    Profile("google-genai", "google-genai-sdk/*"),
    Profile("ollama", "ollama-*"),
)

_PRODUCT = re.compile(r"[a-z0-9][a-z0-9._-]{0,39}")


def profile_for(user_agent: str, custom: Sequence[Profile] = ()) -> Profile:
    """The profile of a client. An unknown one is named after the first word of its User-Agent."""
    text = user_agent[:512].lower()
    for profile in (*custom, *PROFILES):
        if fnmatchcase(text, profile.user_agent):
            return profile
    product = _PRODUCT.match(text)
    return Profile(product.group() if product else "unknown", "*")
