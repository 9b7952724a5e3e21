"""The words that logs, metrics, results and docs share."""

from enum import StrEnum


class Kind(StrEnum):
    """The verdict on a stalled attempt."""

    DEAD_PATH = "dead_path"
    CONNECT = "connect"
    IDLE = "idle"
    HEADERS = "headers"
    NO_PROGRESS = "no_progress"
    CUT = "cut"
    TRUNCATED = "truncated"
    CLIENT_TIMEOUT = "client_timeout"
    MANUAL = "manual"


class Outcome(StrEnum):
    OK = "ok"
    RESCUED = "rescued"
    ABORTED = "aborted"
    PROVIDER_ERROR = "provider_error"
    CANCELLED = "cancelled"


class Phase(StrEnum):
    """How far an attempt has come."""

    CONNECTING = "connecting"
    WAITING = "waiting"
    """The request is sent, or being sent, and no response head has come."""
    PREAMBLE = "preamble"
    """The head has come, but no content."""
    STREAMING = "streaming"
    FINISHED = "finished"
    """The answer or the provider's error is whole, but the body is still open."""
    CLOSED = "closed"


class Hold(StrEnum):
    START = "start"
    ALL = "all"
    NONE = "none"


class Ending(StrEnum):
    """How a client is told of a stall once the response head is out."""

    FIN = "fin"
    """Close the connection with no last chunk."""
    EVENT = "event"
    """The dialect's error event, then as FIN."""
    JSON = "json"
    """The bare JSON error, then a clean end."""


class Remedy(StrEnum):
    """What was done about a verdict."""

    REPLAY = "replay"
    STATUS = "504"
    FIN = "fin"
    EVENT = "event"
    JSON = "json"
    CLOSE = "close_1011"
    NONE = "none"
    """Watch-only mode, or the client had already left."""


class ReplayResult(StrEnum):
    OK = "ok"
    FAILED = "failed"
    CANCELLED = "cancelled"
