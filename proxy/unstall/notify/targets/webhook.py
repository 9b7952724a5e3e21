"""`--notify-url`: POST the event as JSON, signed as https://www.standardwebhooks.com describes."""

import base64
import hmac
import logging
import os
import time
from collections.abc import Mapping

import msgspec

from unstall.errors import SetupError
from unstall.notify.events import Notification
from unstall.notify.targets.base import NotifyTarget, url_name
from unstall.notify.targets.http import Endpoint
from unstall.settings.model import Settings

logger = logging.getLogger(__name__)

_ENCODED = "whsec_"
MAX_DISCORD_CHARS = 2000


def build(settings: Settings, environ: Mapping[str, str]) -> list[NotifyTarget]:
    if settings.notify_secret and not settings.notify_secret.startswith(_ENCODED):
        logger.warning(
            "--notify-secret does not start with whsec_, so its own bytes are the key. The Standard Webhooks "
            "libraries read a secret as base64, and would reject each signature: give both sides whsec_ and base64",
            extra={"event": "webhook_secret"},
        )
    return [Webhook(url, settings, environ) for url in settings.notify_url]


class Webhook(NotifyTarget):
    def __init__(self, url: str, settings: Settings, environ: Mapping[str, str]) -> None:
        self.name = url_name("webhook", url)
        self._endpoint = Endpoint(url, "--notify-url", settings, environ)
        self._key = _key(settings.notify_secret) if settings.notify_secret else None

    async def prepare(self) -> None:
        await self._endpoint.prepare()

    async def send(self, event: Notification) -> None:
        # Slack shows `text`, and Discord `content`.
        body = msgspec.json.encode(msgspec.to_builtins(event) | {"content": event.text[:MAX_DISCORD_CHARS]})
        timestamp = str(int(time.time()))
        headers = {"idempotency-key": event.id, "webhook-id": event.id, "webhook-timestamp": timestamp}
        if self._key:
            digest = hmac.digest(self._key, f"{event.id}.{timestamp}.".encode() + body, "sha256")
            headers["webhook-signature"] = "v1," + base64.b64encode(digest).decode()
        (await self._endpoint.request(body=body, headers=headers, read=False)).check()


def _key(secret: str) -> bytes:
    if not secret.startswith(_ENCODED):
        return os.fsencode(secret)
    text = secret.removeprefix(_ENCODED).rstrip("=")
    try:
        key = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        key = b""
    if not key:
        raise SetupError(f"--notify-secret: what follows {_ENCODED} is not base64; copy the secret again")
    return key
