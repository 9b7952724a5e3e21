"""uvicorn's HTTP protocol as a guest on the proxy's loop.

Its `Server` is left out: that takes the signal handlers, and wakes ten times a second.
"""

import asyncio
import logging
import socket

import prometheus_client  # noqa: F401 (loaded here, off the loop, ahead of the first scrape)
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from unstall.admin.routes import build
from unstall.admin.site import Site

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 256
REQUEST_SECONDS = 10.0
STOP_SECONDS = 1


class _Protocol(H11Protocol):
    """uvicorn waits for ever for a request, so silent callers could use up the proxy's descriptors."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch = self.loop.call_later(REQUEST_SECONDS, self._check, None)
        if len(self.connections) > MAX_CONNECTIONS:
            # The newcomer may be the health check, so one that has asked for nothing goes first.
            waiting = (each for each in self.connections if each is not self and _is_waiting(each))
            next(waiting, self).transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def _check(self, seen: object) -> None:
        if self.cycle is seen and _is_waiting(self):
            self.transport.abort()
        else:
            self._watch = self.loop.call_later(REQUEST_SECONDS, self._check, self.cycle)


def _is_waiting(connection: object) -> bool:
    if not isinstance(connection, _Protocol) or connection.transport.is_closing():
        return False
    return connection.cycle is None or connection.cycle.response_complete


class _Forward(logging.Handler):
    """Without a handler, uvicorn's lines would go to stderr and draw over a full-screen agent."""

    def emit(self, record: logging.LogRecord) -> None:
        logger.error("admin: %s", record.getMessage().strip(), exc_info=record.exc_info)


_uvicorn_log = logging.getLogger("uvicorn")
_uvicorn_log.addHandler(_Forward(logging.ERROR))
_uvicorn_log.propagate = False


class WebServer:
    def __init__(self, site: Site) -> None:
        self._state = ServerState()
        self._config = uvicorn.Config(
            build(site),
            http=_Protocol,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
        )
        self._config.load()

    async def adopt(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        await loop.connect_accepted_socket(lambda: _Protocol(self._config, self._state, {}), connection)

    async def close(self) -> None:
        """Responses that are under way get a moment to end."""
        for connection in list(self._state.connections):
            connection.shutdown()
        if self._state.tasks:
            await asyncio.wait(self._state.tasks, timeout=STOP_SECONDS)
        for task in self._state.tasks:
            task.cancel()
        for connection in list(self._state.connections):
            connection.transport.abort()
