"""The events that targets are told of."""

import os
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from msgspec import Struct

from unstall.dialects.base import Category
from unstall.records.lifecycle import Request
from unstall.records.vocabulary import Kind, Remedy
from unstall.text import clip, scrub

# Chat services read these as mentions, links or markup, and names come from the wire.
_MARKUP = str.maketrans({"<": "(", ">": ")", "[": "(", "]": ")", "`": "'", "@": "\N{FULLWIDTH COMMERCIAL AT}"})


class EventType(StrEnum):
    AGENT_FAILED = "agent_failed"
    AGENT_RECOVERED = "agent_recovered"
    AGENT_QUIET = "agent_quiet"
    STALL = "stall"
    MODEL_CHANGED = "model_changed"


class Notification(Struct, frozen=True, kw_only=True):
    """An event as it is stored and sent. A later release may add fields, each with a default."""

    id: str
    type: EventType
    time: datetime
    """When it happened: for `agent_failed`, the failure itself and not the end of the wait."""
    agent: str
    session: str | None
    parent: str | None
    provider: str
    model: str | None
    category: Category | None = None
    retryable: bool = False
    kind: Kind | None = None
    remedy: Remedy | None = None
    status: int | None = None
    error_code: str | None = None
    retry_after_seconds: float | None = None
    previous_model: str | None = None
    retrying: bool = False
    """The agent has had only failures for `--failed-after`, but is not known to have given up."""
    fallback: str | None = None
    """The host of the fallback that answered."""
    flow: str | None = None
    """The quiet request's id, which `unstall kill` takes."""
    quiet_seconds: float | None = None
    text: str

    @property
    def gave_up(self) -> bool:
        return self.type is EventType.AGENT_FAILED and not self.retrying


def notification(
    type: EventType, request: Request, at: float, news: str, category: Category | None = None, **fields: Any
) -> Notification:
    """An event about a request. `news` goes into its text, after the agent's name."""
    who = " ".join(filter(None, (request.agent, request.parent and "subagent", request.session)))
    if request.drill:
        who = f"drill: {who}"
    where = ", ".join(filter(None, (request.provider, request.model)))
    return Notification(
        id=f"evt_{os.urandom(12).hex()}",
        type=type,
        time=datetime.fromtimestamp(at, UTC),
        agent=request.agent,
        session=clip(request.session),
        parent=clip(request.parent),
        provider=scrub(request.provider),
        model=clip(request.model),
        category=category,
        retryable=bool(category and category.retryable),
        text=scrub(f"{who} {news} ({where})").translate(_MARKUP),
        **fields,
    )
