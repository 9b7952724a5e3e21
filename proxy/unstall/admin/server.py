"""The admin listener. It is bound at once, but the web server loads only when someone first connects."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from unstall.admin import registry
from unstall.admin.access import Access
from unstall.errors import SetupError
from unstall.records.views import Live
from unstall.reporting import Reporting
from unstall.settings.model import Settings
from unstall.settings.values import Address

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Site:
    """All that the routes need."""

    reporting: Reporting
    live: Live
    ca_cert: Path
    access: Access
    closing: asyncio.Event


@asynccontextmanager
async def serving(
    settings: Settings, reporting: Reporting, live: Live, ca_cert: Path, proxy: Address | None
) -> AsyncIterator[Address]:
    """Yield the bound address. Raise SetupError if it cannot be bound."""
    with _listen(settings.admin) as listener, ExitStack() as cleanup:
        address = Address(*listener.getsockname()[:2])
        key = None if address.loopback else os.urandom(24).hex()
        registration = registry.Registration(
            pid=os.getpid(),
            admin=str(address.reachable),
            proxy=str(proxy.reachable) if proxy else None,
            started_at=time.time(),
            key=key,
        )
        try:
            cleanup.enter_context(registry.registered(settings.home, registration))
        except SetupError as error:
            logger.warning("commands will need --admin %s to find this proxy: %s", registration.admin, error)

        tokens = tuple(filter(None, (settings.admin_token, key)))
        access = Access(loopback=address.loopback, name=settings.admin.host, tokens=tokens)
        site = Site(reporting, live, ca_cert, access, asyncio.Event())
        wanted = asyncio.Event()
        server = asyncio.create_task(_serve_when_wanted(listener, site, wanted))
        try:
            yield address
        finally:
            site.closing.set()
            wanted.set()
            await server


def _listen(address: Address) -> socket.socket:
    try:
        # A name such as `localhost` has both families, and 127.0.0.1 is the one that users try.
        family, *_, place = min(socket.getaddrinfo(*address, type=socket.SOCK_STREAM), key=lambda found: found[0])
        both = address.host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(place, family=family, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number).lower() if number > 0 else "no such host"
        raise SetupError(f"--admin: cannot listen on {address}: {reason}; choose another HOST:PORT") from None


async def _serve_when_wanted(listener: socket.socket, site: Site, wanted: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()
    loop.add_reader(listener, wanted.set)
    try:
        await wanted.wait()
    finally:
        loop.remove_reader(listener)
    if site.closing.is_set():
        return
    try:
        # On a thread, since the imports take longer than a stream should wait.
        web = await asyncio.to_thread(import_module, "unstall.admin.web")
        await web.serve(listener, site)
    except Exception:
        logger.exception("the admin server has stopped; traffic is not affected", extra={"event": "admin_failed"})
        listener.close()
