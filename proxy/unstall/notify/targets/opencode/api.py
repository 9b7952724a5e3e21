"""What the wake-up needs from either version of opencode's server."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

import msgspec

from unstall.notify.targets.base import Refused
from unstall.notify.targets.http import Endpoint, TargetReply

PROMPT = "continue"
RECENT_MESSAGES = 20


class TurnState(Enum):
    """How the conversation's latest turn stands."""

    RUNNING = auto()
    FAILED = auto()
    """It ended on an error, or nothing answered its prompt."""
    STOPPED = auto()
    ANSWERED = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class OpencodeConversation:
    turn: TurnState
    prompt_id: str = ""
    """The latest prompt, whether the user's or ours."""
    prompt_at: float = 0.0
    began: bool = False
    """The agent has started on that prompt."""
    steps: int = 0
    """The recent answers to it that arrived whole."""
    subagent: bool = False
    put_away: bool = False
    """The user has archived the conversation, or undone a part of it."""


class Api(Protocol):
    async def look(self) -> OpencodeConversation: ...

    async def prompt(self, message_id: str) -> None:
        """Send PROMPT, after `look`. Sending one id twice starts one turn."""


class Time(msgspec.Struct):
    """In milliseconds since the epoch."""

    created: float = 0.0
    completed: float | None = None
    archived: float | None = None


def check(answer: TargetReply) -> None:
    hints = {
        401: "; check --wake-opencode-password",
        404: "; the server at --wake-opencode does not have this conversation",
    }
    answer.check(hints.get(answer.status, ""))


async def fetch[T](endpoint: Endpoint, path: str, shape: type[T]) -> T:
    answer = await endpoint.request(path)
    check(answer)
    try:
        return msgspec.json.decode(answer.body, type=shape)
    except ValueError:
        raise Refused("the answer is not that of an opencode v1 or v2 server; check --wake-opencode") from None
