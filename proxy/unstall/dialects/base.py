"""What every dialect offers the guard."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto


class Category(StrEnum):
    """Why a request failed."""

    STALL = "stall"
    RATE_LIMIT = "rate_limit"
    OVERLOADED = "overloaded"
    SERVER_ERROR = "server_error"
    AUTH = "auth"
    BILLING = "billing"
    INVALID_REQUEST = "invalid_request"
    MODEL_NOT_FOUND = "model_not_found"
    UNKNOWN = "unknown"

    @property
    def retryable(self) -> bool:
        return self in (Category.STALL, Category.RATE_LIMIT, Category.OVERLOADED, Category.SERVER_ERROR)


class Role(Enum):
    """What an event means for the answer."""

    HEARTBEAT = auto()
    """Shows that the connection lives, and nothing else."""
    PREAMBLE = auto()
    """Opens the answer without adding to it. It carries ids, so a replay must replace it."""
    CONTENT = auto()
    """Progress. An event that the dialect does not know is content, since providers keep adding them."""
    FINISH = auto()
    """The answer is whole. Usage or an error can still follow."""
    ERROR = auto()
    """The provider reports a failure; `Reader.error` describes it."""
    UNREADABLE = auto()
    """The reader gave up; `Reader.problem` says why. All later bytes come back in this role as they arrive.

    From `Reader.close` it can have no bytes.
    """


@dataclass(slots=True)
class Event:
    raw: bytes
    role: Role
    completes_tool: bool = False
    """A client could run a tool on seeing this event."""


@dataclass(frozen=True, slots=True)
class ProviderError:
    """The provider's message is left out on purpose: it can echo keys and prompts."""

    category: Category
    code: str | None = None
    retry_after_seconds: float | None = None


class Reader(ABC):
    """Reads one decoded response body. It never raises, and its buffer is capped.

    The events' `raw` bytes, followed by `unfinished()`, are exactly the bytes that were fed.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    response_id: str | None = None
    """Set where the provider names the request in the body instead of a header."""
    error: ProviderError | None = None
    problem: str | None = None
    """Why the reader gave up, in fixed words that hold nothing from the wire."""
    item_open: bool = False
    """A tool call or a reasoning item is open, so a long silence can be healthy."""

    @abstractmethod
    def feed(self, data: bytes) -> list[Event]:
        """Return the events that `data` completes. A WebSocket reader takes one whole message a call."""

    @abstractmethod
    def close(self) -> list[Event]:
        """The body ended cleanly: return what only that makes whole, such as a JSON document."""

    @abstractmethod
    def unfinished(self) -> bytes:
        """The bytes that are in no event yet."""

    @property
    @abstractmethod
    def buffered(self) -> int:
        """The length of `unfinished()`, without the copy."""

    def closing(self) -> bytes:
        """The framing that a finished answer still lacks, such as a JSON array's bracket. Never an event.

        It follows the last event, in place of `unfinished()`.
        """
        return b""

    def filler(self, *, as_event: bool) -> bytes:
        """Bytes that are harmless before or between any events, or none if no such bytes are known.

        `as_event` asks for a parsed event, for a client whose timer ignores comments.
        """
        return b""

    def error_event(self, message: str, *, started: bool) -> bytes:
        """A retryable in-band error that the SDKs raise on, or no bytes where one would pass for success.

        `started` tells whether the client has seen any of this reader's events.
        """
        return b""


@dataclass(frozen=True, slots=True)
class Dialect:
    name: str
    reader: Callable[[], Reader] | None
    """None for the generic dialect, whose bodies are only timed."""
    error_body: Callable[[str, int], bytes]
    """The JSON of a retryable error response, given a message and the HTTP status."""
    error_headers: Mapping[str, str] = field(default_factory=dict)
    patient: bool = False
    """Healthy streams of this dialect can go silent for minutes at any point."""


@dataclass(frozen=True, slots=True)
class Call:
    """What a request asks for, from its path and body."""

    dialect: Dialect
    streaming: bool = False
    model: str | None = None
    replayable: bool = False
    """Sending it twice has no effect beyond the bill."""
    generates: bool = False
    has_tools: bool = False
    flex: bool = False
    background: bool = False
    """The job outlives the connection, so the client needs its id at once."""
    mcp: bool = False
