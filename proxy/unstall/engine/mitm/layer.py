"""mitmproxy's HTTP layer, with a relay around each request.

Public hooks cannot guard a stream: `flow.kill()` does nothing to a silent one, and the stream callback runs only
when data comes. So each stock stream is wrapped. The wrapper owns the upstream attempts and feeds the stock stream
the events that the client should see, which keeps other addons' hooks working.
"""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mitmproxy.connection import Connection, Server
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers.http import HttpLayer, HTTPMode, HttpStream

from unstall.engine.mitm.http1 import ClientEndpoint
from unstall.engine.mitm.sockets import Sockets
from unstall.engine.mitm.stream import Relay
from unstall.engine.mitm.tunnel import ConnectStream

if TYPE_CHECKING:
    from unstall.engine.core import Engine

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
class Turn(events.Event):
    """Gives a relay the turn, to carry out the actions that it has queued."""


class GuardedHttpLayer(HttpLayer):
    def __init__(self, context: Context, mode: HTTPMode, engine: "Engine", sockets: Sockets) -> None:
        super().__init__(context, mode)
        self.engine, self.sockets = engine, sockets
        self.endpoint = ClientEndpoint(context.fork(), engine, sockets, is_proxy=mode is not HTTPMode.transparent)
        self.connections[context.client] = self.endpoint
        # Each attempt gets a stream id of its own, so that late events of a dropped one go nowhere.
        self.attempt_ids: Callable[[], int] = itertools.count(-1, -1).__next__
        self._doorbell = Doorbell(self)
        self._callers: deque[Relay] = deque()
        self._ringing = False
        sockets.on_wake.append(self._drop_pooled)
        sockets.on_close.append(self._client_gone)

    def ring(self, relay: Relay) -> None:
        self._callers.append(relay)
        if not self._ringing:
            self._ringing = True
            self.sockets.post(Rung(self._doorbell))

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
            relay: Any = self._callers.popleft()
            yield from self.event_to_child(relay, Turn())

    def make_stream(self, stream_id: int) -> CommandGenerator[None]:
        stream: Any
        if self.endpoint.request and self.endpoint.request.method == "CONNECT":
            stream = ConnectStream(self.context.fork(), stream_id, self.engine, self.sockets)
        else:
            self._prune()
            stream = Relay(self, HttpStream(self.context.fork(), stream_id))
        self.streams[stream_id] = stream
        yield from self.event_to_child(stream, events.Start())

    def socket_of(self, conn: Connection) -> Connection:
        """The TCP connection that carries `conn`: itself, or the one to a chained proxy."""
        transports, stack = self.sockets.handler.transports, self.connections.get(conn)
        if conn in transports or stack is None:
            return conn
        return next((other for other in transports if self.connections.get(other) is stack), conn)

    def retire(self, conn: Connection) -> None:
        conn.error = conn.error or "given up"
        self.sockets.abort(self.socket_of(conn))

    def _relays(self) -> list[Relay]:
        streams: list[object] = list(self.streams.values())
        return [stream for stream in streams if isinstance(stream, Relay)]

    def _drop_pooled(self) -> None:
        """After sleep a NAT has most likely forgotten them, and a request would wait for the kernel to notice."""
        in_use = {relay.upstream.conn for relay in self._relays()}
        if self.endpoint.state == self.endpoint.read_headers:
            for conn in list(self.connections):
                if isinstance(conn, Server) and conn.connected and conn not in in_use:
                    self.retire(conn)

    def _client_gone(self) -> None:
        for relay in self._relays():
            relay.client_left()

    def _prune(self) -> None:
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
