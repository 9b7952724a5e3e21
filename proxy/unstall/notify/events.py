"""The events that targets are told of, and when each one falls due."""

import asyncio
import os
from collections.abc import Callable
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from msgspec import Struct

from unstall.dialects.base import Category
from unstall.records.lifecycle import Finished, Request, Stalled
from unstall.records.vocabulary import Kind, Remedy
from unstall.report.status import Began, Cancelled, Change, Failed, ModelChanged, Recovered
from unstall.report.store import MAX_CONVERSATIONS, Key
from unstall.report.text import duration, encodable, escape
from unstall.settings.model import Settings

# Chat services read these as mentions, links or markup, and names come from the wire.
_MARKUP = str.maketrans({"<": "(", ">": ")", "[": "(", "]": ")", "`": "'", "@": "\N{FULLWIDTH COMMERCIAL AT}"})


class EventType(StrEnum):
    AGENT_FAILED = "agent_failed"
    AGENT_RECOVERED = "agent_recovered"
    STALL = "stall"
    MODEL_CHANGED = "model_changed"


class Notification(Struct, frozen=True, kw_only=True):
    """What is stored and sent. A later release may add fields, each with a default."""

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
    text: str

    @property
    def gave_up(self) -> bool:
        return self.type is EventType.AGENT_FAILED and not self.retrying


class EventRaiser:
    """Turns the store's changes into events. A failure waits first, because most are retried."""

    def __init__(self, settings: Settings, clock: Callable[[], float], publish: Callable[[Notification], None]) -> None:
        self._settings = settings
        self._clock = clock
        self._publish = publish
        self._waiting: dict[Key, tuple[asyncio.TimerHandle, Finished]] = {}
        self._announced: dict[Key, Finished] = {}

    def on_change(self, change: Change) -> None:
        request = change.request
        key = request.agent, request.session
        match change:
            case Began() | Cancelled():
                self._stop_waiting(key)
            case Failed(finished=finished):
                self._stop_waiting(key)
                if len(self._waiting) >= MAX_CONVERSATIONS:
                    self._announce(next(iter(self._waiting)))
                timer = asyncio.get_running_loop().call_later(self._settings.failed_after, self._announce, key)
                self._waiting[key] = timer, finished
                # An agent that retries for ever never lets the timer run out.
                if key not in self._announced and 0 < self._settings.failed_after <= change.failing_seconds:
                    self._tell_failure(key, finished, change.failing_seconds)
            case Recovered(finished=finished) if key in self._announced:
                cause = _category(self._announced.pop(key).category)
                self._publish(_event(EventType.AGENT_RECOVERED, request, finished.at, "is working again", **cause))
            case ModelChanged(previous=previous) if EventType.MODEL_CHANGED in self._settings.notify_on:
                news, old = f"changed its model from {previous}", storable(previous)
                self._publish(_event(EventType.MODEL_CHANGED, request, self._clock(), news, previous_model=old))

    def on_stall(self, stall: Stalled) -> None:
        if EventType.STALL in self._settings.notify_on:
            fields = _category(Category.STALL) | {"kind": stall.kind, "remedy": stall.remedy}
            news = f"stalled: {stall.detail or stall.kind}"
            self._publish(_event(EventType.STALL, stall.request, stall.at, news, **fields))

    def flush(self) -> None:
        """Announce the failures that are still waiting: nothing will retry them now."""
        for key in list(self._waiting):
            self._announce(key)

    def _stop_waiting(self, key: Key) -> None:
        if waiting := self._waiting.pop(key, None):
            waiting[0].cancel()

    def _announce(self, key: Key) -> None:
        failure = self._waiting[key][1]
        self._stop_waiting(key)
        self._tell_failure(key, failure)

    def _tell_failure(self, key: Key, failure: Finished, retrying_seconds: float = 0.0) -> None:
        self._announced[key] = failure
        if len(self._announced) > MAX_CONVERSATIONS:
            del self._announced[next(iter(self._announced))]
        category = failure.category or Category.UNKNOWN
        news = f"has been failing for {duration(retrying_seconds)}" if retrying_seconds else "failed"
        self._publish(
            _event(
                EventType.AGENT_FAILED,
                failure.request,
                failure.at,
                f"{news}: {category}, {'retryable' if category.retryable else 'not retryable'}",
                **_category(category),
                kind=failure.kind if category is Category.STALL else None,
                status=failure.status,
                error_code=storable(failure.error_code),
                retry_after_seconds=failure.retry_after_seconds,
                retrying=bool(retrying_seconds),
            )
        )


def storable(text: str | None) -> str | None:
    return text and encodable(text)


def _category(category: Category | None) -> dict[str, Any]:
    return {"category": category, "retryable": bool(category and category.retryable)}


def _event(type: EventType, request: Request, at: float, news: str, **fields: Any) -> Notification:
    drill = "drill:" if request.drill else None
    who = " ".join(filter(None, (drill, request.agent, request.parent and "subagent", request.session)))
    where = ", ".join(filter(None, (request.provider, request.model)))
    return Notification(
        id=f"evt_{os.urandom(12).hex()}",
        type=type,
        time=datetime.fromtimestamp(at, UTC),
        agent=request.agent,
        session=storable(request.session),
        parent=storable(request.parent),
        provider=escape(request.provider),
        model=storable(request.model),
        text=escape(f"{who} {news} ({where})").translate(_MARKUP),
        **fields,
    )
