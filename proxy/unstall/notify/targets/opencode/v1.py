"""opencode 1.x. A prompt that names no model or agent moves the conversation to the defaults for good."""

from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct, field

from unstall.notify.targets.base import Refused
from unstall.notify.targets.http import Endpoint
from unstall.notify.targets.opencode.api import (
    PROMPT,
    RECENT_MESSAGES,
    OpencodeConversation,
    Time,
    TurnState,
    check,
    fetch,
)

_NO_REASON = ("unknown", "other", "error")


class _Model(Struct):
    provider: str | None = field(name="providerID", default=None)
    id: str | None = None
    message_id: str | None = field(name="modelID", default=None)
    """A message's spelling of `id`."""
    variant: str | None = None


class _SessionV1(Struct):
    directory: str | None = None
    parent: str | None = field(name="parentID", default=None)
    agent: str | None = None
    model: _Model | None = None
    revert: object = None
    time: Time = field(default_factory=Time)


class _Error(Struct):
    name: str = ""


class _Info(Struct):
    id: str = ""
    role: str = ""
    time: Time = field(default_factory=Time)
    parent: str | None = field(name="parentID", default=None)
    error: _Error | None = None
    finish: str | None = None
    agent: str | None = None
    model: _Model | None = None
    variant: str | None = None
    system: object = None
    tools: object = None
    format: object = None


class _MessageV1(Struct):
    info: _Info


class _Status(Struct):
    type: str


class V1:
    def __init__(self, endpoint: Endpoint, session: str) -> None:
        self._endpoint = endpoint
        self._id, self._path = session, f"/session/{quote(session, safe='')}"
        self._session, self._prompt, self._project = _SessionV1(), _Info(), ""

    async def look(self) -> OpencodeConversation:
        session = self._session = await fetch(self._endpoint, self._path, _SessionV1)
        # Each project has its own list of busy conversations. Without this, all of them look idle.
        project = self._project = f"directory={quote(session.directory, safe='')}" if session.directory else ""
        statuses = await fetch(self._endpoint, f"/session/status?{project}", dict[str, _Status])
        path = f"{self._path}/message?limit={RECENT_MESSAGES}&{project}"
        recent = [message.info for message in await fetch(self._endpoint, path, list[_MessageV1])]
        prompt = self._prompt = await self._latest_prompt(recent)
        answers = [info for info in recent if info.role == "assistant" and info.parent in (prompt.id, None)]
        busy = self._id in statuses and statuses[self._id].type != "idle"
        return OpencodeConversation(
            turn=TurnState.RUNNING if busy else _ending(answers[-1]) if answers else TurnState.FAILED,
            prompt_id=prompt.id,
            prompt_at=prompt.time.created / 1000,
            began=any(info.parent for info in answers),
            steps=sum(1 for info in answers if info.finish and _ending(info) is TurnState.ANSWERED),
            subagent=bool(session.parent),
            put_away=bool(session.revert or session.time.archived),
        )

    async def prompt(self, message_id: str) -> None:
        last = self._prompt
        # Older servers keep the selection on each prompt only.
        model, agent = self._session.model or last.model or _Model(), self._session.agent or last.agent
        variant = model.variant or (None if self._session.model else last.variant)
        if not (model.provider and (model.id or model.message_id) and agent):
            raise Refused("the server does not tell this conversation's model and agent, which a prompt would reset")
        body: dict[str, Any] = {
            "messageID": message_id,
            # Without an id of its own, a repeated part is appended.
            "parts": [{"id": message_id.replace("msg_", "prt_", 1), "type": "text", "text": PROMPT}],
            "agent": agent,
            "model": {"providerID": model.provider, "modelID": model.id or model.message_id},
            "variant": None if variant == "default" else variant,
            # These hold for one prompt, so the work would go on without its instructions and restrictions.
            "system": last.system,
            "tools": last.tools,
            "format": last.format,
        }
        given = msgspec.json.encode({name: value for name, value in body.items() if value is not None})
        check(await self._endpoint.request(f"{self._path}/prompt_async?{self._project}", given, read=False))

    async def _latest_prompt(self, recent: list[_Info]) -> _Info:
        if prompts := [info for info in recent if info.role == "user"]:
            return prompts[-1]
        if not (recent and (parent := recent[-1].parent)):
            return _Info()
        path = f"{self._path}/message/{quote(parent, safe='')}?{self._project}"
        return (await fetch(self._endpoint, path, _MessageV1)).info


def _ending(answer: _Info) -> TurnState:
    if answer.error:
        return TurnState.STOPPED if answer.error.name == "MessageAbortedError" else TurnState.FAILED
    if answer.finish:
        return TurnState.FAILED if answer.finish in _NO_REASON else TurnState.ANSWERED
    # A stop between two retries leaves no error. An open answer on an idle server is another process's.
    return TurnState.STOPPED if answer.time.completed else TurnState.RUNNING
