"""What mitmproxy's HTTP layer lacks for a relay: a way to act during silence, and control of its pool."""

import asyncio
import itertools
from collections import deque
from dataclasses import dataclass
from typing import Any

from mitmproxy.connection import Connection, Server
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers.http import Http1Client, HttpLayer, HTTPMode

from unstall.engine.core import Engine
from unstall.engine.mitm.sockets import Sockets

_NOWHERE = Server(address=None)
_CONNECTIONS_BEFORE_PRUNING = 8


class Doorbell(commands.ConnectionCommand):
    """Lets timers and the admin API act on a layer, which otherwise runs only when its sockets have news.

    The layers above note where a blocking command came from, and route its completion back there.
    The connection handler ignores the command itself, as it names a connection that was never opened.
    """

    def __init__(self, layer: HttpLayer) -> None:
        super().__init__(_NOWHERE)
        self.blocking = layer


@dataclass(repr=False)
class Rung(events.CommandCompleted):
    command: Doorbell
    reply: None = None


@dataclass
class Answered(events.Event):
    """Lets the stream that rang do the work that it has queued."""


class RelayingLayer(HttpLayer):
    def __init__(self, context: Context, mode: HTTPMode, engine: Engine, sockets: Sockets) -> None:
        super().__init__(context, mode)
        self.engine = engine
        self.sockets = sockets
        # Each attempt gets a stream id of its own, so that late events of a dropped one go nowhere.
        self.attempt_ids = itertools.count(-1, -1)
        self._doorbell = Doorbell(self)
        self._callers: deque[Any] = deque()
        self._ringing = False

    def ring(self, stream: object) -> None:
        """Send this stream `Answered` soon. Never at once, as the caller may be in the middle of something."""
        self._callers.append(stream)
        if not self._ringing:
            self._ringing = True
            asyncio.get_running_loop().call_soon(self.sockets.post, Rung(self._doorbell))

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        if type(event) is Rung and event.command is self._doorbell:
            return self._answer()
        if type(event) is events.Start:
            return self._start(event)
        return super()._handle_event(event)  # type: ignore[no-any-return]

    def _start(self, event: events.Event) -> CommandGenerator[None]:
        yield self._doorbell
        yield from super()._handle_event(event)

    def _answer(self) -> CommandGenerator[None]:
        yield self._doorbell
        self._ringing = False
        while self._callers:
            yield from self.event_to_child(self._callers.popleft(), Answered())

    def socket_of(self, conn: Connection) -> Connection:
        """The TCP connection that carries `conn`: itself, or the one to a chained proxy."""
        transports = self.sockets.handler.transports
        stack = self.connections.get(conn)
        if conn in transports or stack is None:
            return conn
        return next((other for other in transports if self.connections.get(other) is stack), conn)

    def is_in_use(self, conn: Connection) -> bool:
        """Whether a request on it has not been answered in full."""
        holder: Any = self.connections[conn]
        while not isinstance(holder, Http1Client):
            holder = holder.child_layer
        return holder.stream_id is not None

    def retire(self, conn: Connection) -> None:
        conn.error = conn.error or "given up"
        self.sockets.abort(self.socket_of(conn))

    def drop_pooled(self) -> None:
        """After sleep a NAT has most likely forgotten them, and a request would wait for the kernel to notice."""
        if self.streams:
            return
        for conn in list(self.connections):
            if isinstance(conn, Server) and conn.connected:
                self.retire(conn)

    def prune(self) -> None:
        """mitmproxy remembers every upstream connection for as long as the client's lasts."""
        if len(self.connections) < _CONNECTIONS_BEFORE_PRUNING:
            return
        transports = self.sockets.handler.transports
        for conn, io in list(transports.items()):
            if io.writer is None and io.handler and io.handler.done():
                del transports[conn]
        for conn in list(self.connections):
            if self.socket_of(conn) not in transports and conn not in self.waiting_for_establishment:
                del self.connections[conn]
