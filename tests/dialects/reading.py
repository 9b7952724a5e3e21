"""Feeds a reader, and checks what must hold for any input."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from unstall.dialects.base import Dialect, Event, ProviderError, Role


@dataclass
class Reading:
    events: list[Event]
    unfinished: bytes
    tokens: tuple[int | None, int | None]
    error: ProviderError | None
    problem: str | None
    item_open: bool
    cut_short: bool

    @property
    def roles(self) -> str:
        return spell(self.events)

    @property
    def ending(self) -> str:
        if self.problem:
            return "unreadable"
        if self.error:
            return "error"
        ends = self.roles.upper().replace("H", "").replace("P", "")
        return "complete" if ends.endswith(("F", "M")) and not self.cut_short else "truncated"


def spell(events: Iterable[Event]) -> str:
    return "".join(event.role.name[0].lower() if event.completes_tool else event.role.name[0] for event in events)


def split(body: bytes, cuts: Iterable[int]) -> list[bytes]:
    return [body[start:end] for start, end in pairwise([0, *sorted(cuts), len(body)])]


def bytewise(body: bytes) -> list[bytes]:
    return split(body, range(1, len(body)))


def read(dialect: Dialect, *pieces: bytes) -> Reading:
    assert dialect.reader
    reader = dialect.reader()
    events = [event for piece in pieces for event in reader.feed(piece)] + reader.close()
    assert b"".join(event.raw for event in events) + reader.unfinished() == b"".join(pieces)
    assert all(type(event.raw) is bytes for event in events)
    assert reader.buffered == len(reader.unfinished())
    assert not any(event.advances for event in events if event.role is Role.HEARTBEAT)
    assert reader.item_open or not reader.tool_open
    roles = {event.role for event in events}
    assert (Role.ERROR in roles) == (reader.error is not None)
    assert (Role.UNREADABLE in roles) == (reader.problem is not None)
    assert isinstance(reader.closing() + reader.error_event("x", started=bool(events)), bytes)
    tokens = reader.input_tokens, reader.output_tokens
    return Reading(
        _join_runs(events, reader.error),
        reader.unfinished(),
        tokens,
        reader.error,
        reader.problem,
        reader.item_open,
        reader.cut_short,
    )


def _join_runs(events: list[Event], error: ProviderError | None) -> list[Event]:
    """Unreadable bytes, heartbeats and a page have no units: they come back as they arrive."""
    joined: list[Event] = []
    for event in events:
        last = joined[-1] if joined else None
        if last and last.role is Role.UNREADABLE:
            assert event.role is Role.UNREADABLE
            last.raw += event.raw
        elif (last and last.role is event.role is Role.HEARTBEAT) or (
            last and last.role is Role.ERROR and error.code == "html_page"
        ):
            last.raw += event.raw
        else:
            joined.append(event)
    return joined
