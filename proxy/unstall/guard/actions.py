"""What a guard asks the engine to do, in order."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(slots=True)
class Connect:
    """Send the request upstream; if `fresh`, on a new connection."""

    fresh: bool


@dataclass(slots=True)
class Disconnect:
    """Give up the upstream attempt and its connection."""


@dataclass(slots=True)
class SendHead:
    """Pass on the current attempt's response head; if `decoded`, without its encoding and length."""

    decoded: bool


@dataclass(slots=True)
class Send:
    """Body bytes for the client. On a WebSocket each piece is one message."""

    pieces: list[bytes]


@dataclass(slots=True)
class Wait:
    """Let the client read what it has before the next action."""

    seconds: float


@dataclass(slots=True)
class End:
    """End the body cleanly."""


@dataclass(slots=True)
class Abort:
    """Break off so that the client sees a failure: no last chunk, or close code 1011."""

    reason: str


@dataclass(slots=True)
class Respond:
    """Answer in the provider's place."""

    status: int
    headers: Mapping[str, str]
    body: bytes


@dataclass(slots=True)
class Note:
    """Log, once for each wording, something that no record tells."""

    text: str
    error: Exception | None = None


type Action = Connect | Disconnect | SendHead | Send | Wait | End | Abort | Respond | Note
