"""Snapshots of what is open right now, as the admin API serves them."""

from typing import Protocol

from msgspec import Struct


class Deadline(Struct, frozen=True, kw_only=True):
    kind: str
    """The verdict that falls due, or `finish` when a finished answer's body will be ended."""
    limit_seconds: float
    remaining_seconds: float


class Tcp(Struct, frozen=True, kw_only=True):
    """What the kernel knows of the upstream connection."""

    last_send_seconds: float
    last_receive_seconds: float
    last_ack_seconds: float
    unacked: int
    probes: int


class Flow(Struct, frozen=True, kw_only=True):
    """An open request or, with the phase `tunnel`, a connection that is not decrypted."""

    id: str
    provider: str
    host: str
    model: str | None = None
    agent: str | None = None
    session: str | None = None
    phase: str
    attempt: int = 1
    bytes: int = 0
    age_seconds: float = 0.0
    silent_seconds: float = 0.0
    since_progress_seconds: float | None = None
    deadline: Deadline | None = None
    tcp: Tcp | None = None
    diagnosis: str = ""
    """In words: whether the path is alive and the model quiet, or the path is not answering."""
    guard_flag: str | None = None
    """For a tunnel, the flag that would guard its host."""


class Live(Protocol):
    """The running proxy, as reporters and the admin API see it. Call it on the event loop only."""

    @property
    def healthy(self) -> bool:
        """False before the proxy listens, and once it is shutting down."""

    def flows(self) -> list[Flow]: ...

    def kill(self, flow_id: str) -> bool:
        """Give a flow the `manual` verdict, or close a tunnel. False if none has that id."""
