"""Superset's agent hook: mark the terminal that we run in as failed."""

from collections.abc import Mapping

import msgspec

from unstall.errors import SetupError
from unstall.notify.events import Notification
from unstall.notify.targets.base import NotifyTarget, Refused, target_name
from unstall.notify.targets.http import Endpoint
from unstall.report.store import Store
from unstall.settings import values
from unstall.settings.model import Settings

URL_VARIABLE = "SUPERSET_HOST_AGENT_HOOK_URL"
TERMINAL_VARIABLE = "SUPERSET_TERMINAL_ID"
AGENT_VARIABLE = "SUPERSET_AGENT_ID"
_WAY_OUT = "or give --no-notify-superset"


def build(settings: Settings, environ: Mapping[str, str]) -> list[NotifyTarget]:
    return [Superset(settings, environ)] if settings.notify_superset and environ.get(URL_VARIABLE) else []


class Superset(NotifyTarget):
    """Superset stamps an event when it arrives, so a late one would overwrite the terminal's newer status."""

    newest_only = True
    outlives_proxy = False

    def __init__(self, settings: Settings, environ: Mapping[str, str]) -> None:
        try:
            url = values.url(environ[URL_VARIABLE])
        except ValueError as error:
            raise SetupError(f"{URL_VARIABLE} is wrong; {error}, {_WAY_OUT}") from None
        if not (terminal := environ.get(TERMINAL_VARIABLE)):
            raise SetupError(f"{URL_VARIABLE} is set and {TERMINAL_VARIABLE} is not; set both, {_WAY_OUT}")
        self._terminal, self._agent = terminal, environ.get(AGENT_VARIABLE)
        self._endpoint = Endpoint(url, URL_VARIABLE, settings, environ)
        # The URL changes whenever Superset restarts. The terminal does not.
        self.name = target_name("superset", "terminal", terminal)

    def wants(self, event: Notification, store: Store) -> bool:
        """The terminal has failed only if its work ended there. The agent's own hooks tell of a recovery."""
        return event.gave_up and not event.parent and store.failure() is not None

    async def prepare(self) -> None:
        await self._endpoint.prepare()

    async def send(self, event: Notification) -> None:
        hook: dict[str, object] = {"terminalId": self._terminal, "eventType": "Failed"}
        if self._agent:
            hook["agent"] = {"agentId": self._agent} | ({"sessionId": event.session} if event.session else {})
        answer = await self._endpoint.request(body=msgspec.json.encode({"json": hook}))
        answer.check()
        if (ignored := _ignored(answer.body)) is True:
            raise Refused("Superset ignored it: it does not know this terminal, or the Failed event")
        if ignored is not False:
            raise Refused(f"the answer is not Superset's; check {URL_VARIABLE}")


def _ignored(body: bytes) -> object:
    try:
        found = msgspec.json.decode(body)
    except ValueError:
        return None
    # tRPC's envelope, and its serialiser's.
    for wrapper in ("result", "data", "json"):
        found = found.get(wrapper, found) if isinstance(found, dict) else None
    return found.get("ignored") if isinstance(found, dict) else None
