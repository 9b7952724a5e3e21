"""Send "continue" to a conversation whose turn failed, and see that a turn begins.

The server's own record decides, so the rules hold across restarts and between proxies. Our prompt's id says which
event it is for, which makes a repeat harmless, and how many wake-ups in a row it makes.
"""

import asyncio
import re
import time
from collections.abc import Mapping
from urllib.parse import quote, urlsplit

from unstall.errors import SetupError
from unstall.notify.events import Notification
from unstall.notify.targets.base import NotifyTarget, NotYet, Refused, Unavailable, Unwanted, url_name
from unstall.notify.targets.http import Endpoint
from unstall.notify.targets.opencode.api import Api, OpencodeConversation, TurnState, check
from unstall.notify.targets.opencode.v1 import V1
from unstall.notify.targets.opencode.v2 import V2
from unstall.report.store import Store
from unstall.settings.model import Settings

MAX_IN_A_ROW = 3
STEPS_THAT_END_A_ROW = 5
"""One good answer is not enough: an agent that reads a file and then fails on the same write would loop."""
CLOCK_SLACK_SECONDS = 2.0
"""The server's clock may be this far ahead without the failed prompt passing for a newer one."""
CONFIRM_INTERVAL_SECONDS = 0.25
_OURS = re.compile(r"msg_[0-9a-f]{12}unstall(\d)(\w{6})")


def build(settings: Settings, environ: Mapping[str, str]) -> list[NotifyTarget]:
    return [Wake(settings.wake_opencode, settings, environ)] if settings.wake_opencode else []


class Wake(NotifyTarget):
    newest_only = True

    def __init__(self, url: str, settings: Settings, environ: Mapping[str, str]) -> None:
        if "?" in url or urlsplit(url).fragment:
            raise SetupError("--wake-opencode: give the server's address with no query, such as http://127.0.0.1:4096")
        self.name = url_name("opencode", url.rstrip("/"))
        self._endpoint = Endpoint(url.rstrip("/"), "--wake-opencode", settings, environ)
        if settings.wake_opencode_password:
            self._endpoint.log_in(settings.wake_opencode_user, settings.wake_opencode_password)
        self._confirm_seconds = settings.notify_timeout / 2

    def wants(self, event: Notification, store: Store) -> bool:
        """A subagent's failure goes to its parent as a tool's error, and nobody would read its later answer."""
        return event.gave_up and event.retryable and event.agent == "opencode" and not event.parent

    def lane(self, session: str | None) -> str:
        return session or ""

    async def prepare(self) -> None:
        await self._endpoint.prepare()

    async def send(self, event: Notification) -> None:
        if not event.session or not re.fullmatch(r"[\w-]+", event.session):
            raise Refused("the failed request did not name its conversation; a newer opencode does")
        wait = event.time.timestamp() + (event.retry_after_seconds or 0) - time.time()
        if event.retry_after_seconds and wait > 0:
            raise NotYet("the provider asked for a pause", wait)
        api = await self._api(event.session)
        conversation = await api.look()
        if _is_woken(conversation, event):
            return
        await api.prompt(_message_id(conversation, event))
        # The server accepts a prompt before it acts on it, and may never do so.
        deadline = time.monotonic() + self._confirm_seconds
        while not _is_woken(await api.look(), event):
            if time.monotonic() > deadline:
                raise Unavailable("the server took the prompt, but no turn began")
            await asyncio.sleep(CONFIRM_INTERVAL_SECONDS)

    async def _api(self, session: str) -> Api:
        """v1 is asked first, as it serves some of v2's routes too. v2 answers v1's routes with its web page."""
        answer = await self._endpoint.request(f"/session/{quote(session)}")
        if answer.status in (404, 405):
            return V2(self._endpoint, session)
        check(answer)
        return (V1 if answer.body.lstrip().startswith(b"{") else V2)(self._endpoint, session)


def _is_woken(conversation: OpencodeConversation, event: Notification) -> bool:
    ours = _OURS.fullmatch(conversation.prompt_id)
    return bool(ours and event.id.endswith(ours[2]) and conversation.began)


def _message_id(conversation: OpencodeConversation, event: Notification) -> str:
    """The id for this event's prompt. Raises if none should be sent."""
    ours = _OURS.fullmatch(conversation.prompt_id)
    repeat = bool(ours and event.id.endswith(ours[2]))
    if conversation.subagent:
        raise Unwanted("it is a subagent, and its parent has been given the error")
    if conversation.turn is TurnState.STOPPED or conversation.put_away:
        raise Unwanted("the user stopped the conversation")
    prompted_since = conversation.prompt_at > event.time.timestamp() + CLOCK_SLACK_SECONDS
    if not repeat and (conversation.turn is TurnState.ANSWERED or prompted_since):
        raise Unwanted("the conversation has moved on")
    if conversation.turn is TurnState.RUNNING:
        raise NotYet("opencode is still working on this turn")
    if repeat:
        return conversation.prompt_id
    before = int(ours[1]) if ours and conversation.steps < STEPS_THAT_END_A_ROW else 0
    if before >= MAX_IN_A_ROW:
        raise Refused(f"the conversation failed again after {MAX_IN_A_ROW} wake-ups in a row")
    # opencode's ids begin with the time in this form, and older servers order messages by them.
    stamp = (int(event.time.timestamp() * 1000) + 1 << 12) % (1 << 48)
    return f"msg_{stamp:012x}unstall{before + 1}{event.id[-6:]}"
