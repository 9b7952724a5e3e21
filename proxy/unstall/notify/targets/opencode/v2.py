"""opencode 2.x. A prompt takes no model or agent: the conversation's own apply."""

from itertools import takewhile
from urllib.parse import quote

import msgspec
from msgspec import Struct, field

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

_OUTCOMES = {"interrupted": TurnState.STOPPED, "succeeded": TurnState.ANSWERED}


class _Data[T](Struct):
    data: T


class _SessionV2(Struct):
    parent: str | None = field(name="parentID", default=None)
    outcome: str = ""
    revert: object = None
    time: Time = field(default_factory=Time)


class _MessageV2(Struct):
    id: str = ""
    type: str = ""
    time: Time = field(default_factory=Time)
    finish: str | None = None
    error: object = None


class V2:
    def __init__(self, endpoint: Endpoint, session: str) -> None:
        self._endpoint = endpoint
        self._id, self._path = session, f"/api/session/{quote(session, safe='')}"

    async def look(self) -> OpencodeConversation:
        active = (await fetch(self._endpoint, "/api/session/active", _Data[dict[str, object]])).data
        session = (await fetch(self._endpoint, self._path, _Data[_SessionV2])).data
        recent = await self._newest(f"limit={RECENT_MESSAGES}")
        since = list(takewhile(lambda message: message.type != "user", recent))
        prompts = recent[len(since) :] or await self._newest("limit=1&type=user") or [_MessageV2()]
        answers = [message for message in since if message.type == "assistant"]
        return OpencodeConversation(
            turn=TurnState.RUNNING if self._id in active else _OUTCOMES.get(session.outcome, TurnState.FAILED),
            prompt_id=prompts[0].id,
            prompt_at=prompts[0].time.created / 1000,
            began=bool(answers),
            steps=sum(1 for answer in answers if answer.finish and not answer.error),
            subagent=bool(session.parent),
            put_away=bool(session.revert or session.time.archived),
        )

    async def prompt(self, message_id: str) -> None:
        body = msgspec.json.encode({"id": message_id, "text": PROMPT})
        check(await self._endpoint.request(f"{self._path}/prompt", body, read=False))

    async def _newest(self, query: str) -> list[_MessageV2]:
        return (await fetch(self._endpoint, f"{self._path}/message?order=desc&{query}", _Data[list[_MessageV2]])).data
