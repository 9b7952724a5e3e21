"""The one stream of typed records that everything in `report` reads.

Records hold metadata only: never a key, a query string, a prompt, an answer or a provider's message.
`model`, `agent`, `session`, `parent`, `host`, `error_code` and `provider_request_id` come from the wire.
They are cut to a bounded length but not escaped. Times named `at` are seconds since the epoch.

Each request gives one `Started`, any number of `Stalled` and `Replayed`, and then exactly one `Finished`.
"""

from msgspec import Struct

from unstall.dialects.base import Category
from unstall.records.vocabulary import Kind, Outcome, Remedy, ReplayResult


class Request(Struct, frozen=True, kw_only=True):
    """One HTTP request, or one turn on a WebSocket."""

    id: str
    started_at: float
    provider: str
    host: str
    dialect: str
    model: str | None = None
    agent: str = "unknown"
    """The client's short name, such as `opencode`, `claude-code`, `codex` or `gemini-cli`."""
    session: str | None = None
    """The conversation's id, or the subagent's own."""
    parent: str | None = None
    """The `session` of the conversation that started this subagent."""
    generates: bool = True
    """False for a token count, a login, telemetry and the like."""
    has_tools: bool = False
    drill: bool = False
    """`--drill` faked a fault in this request."""


class Started(Struct, frozen=True, kw_only=True, tag="started"):
    request: Request


class Stalled(Struct, frozen=True, kw_only=True, tag="stalled"):
    """A verdict on one attempt."""

    request: Request
    at: float
    kind: Kind
    remedy: Remedy
    attempt: int = 1
    silent_seconds: float = 0.0
    detail: str = ""
    """What happened, in words, such as "no bytes for 300 s"."""
    why_no_replay: str | None = None
    tool_call_seen: bool = False
    """The client had been sent a complete tool call, which it may have run."""


class Replayed(Struct, frozen=True, kw_only=True, tag="replayed"):
    """A replay has come to its end."""

    request: Request
    result: ReplayResult


class Step(Struct, frozen=True, array_like=True):
    """A point on a request's timeline."""

    seconds: float
    """Since the request began."""
    what: str
    """`connected`, `head`, `content`, `finished`, `error`, `replay`, `stall:<kind>` or `end:<outcome>`."""


class Finished(Struct, frozen=True, kw_only=True, tag="finished"):
    request: Request
    at: float
    outcome: Outcome
    category: Category | None = None
    """Set when the outcome is `aborted` or `provider_error`."""
    kind: Kind | None = None
    """The last verdict, if there was one."""
    stalls: int = 0
    attempts: int = 1
    status: int | None = None
    error_code: str | None = None
    provider_request_id: str | None = None
    retry_after_seconds: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    bytes: int = 0
    duration_seconds: float = 0.0
    first_content_seconds: float | None = None
    max_gap_seconds: float | None = None
    """The last attempt's longest silence that bytes ended, the wait for the head included. Streams only."""
    timeline: tuple[Step, ...] = ()


class Tunnelled(Struct, frozen=True, kw_only=True, tag="tunnelled"):
    """A connection was passed on without being decrypted."""

    host: str
    port: int


class CaRejected(Struct, frozen=True, kw_only=True, tag="ca_rejected"):
    """A client broke off its TLS handshake with us, most likely because it does not trust our CA."""

    host: str


type Record = Started | Stalled | Replayed | Finished | Tunnelled | CaRejected
