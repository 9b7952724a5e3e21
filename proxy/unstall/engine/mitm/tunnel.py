"""Connections that are passed on without being read. They still get keepalive and the connect limit."""

import logging
from typing import TYPE_CHECKING

from mitmproxy.connection import Connection, ConnectionState
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import CommandGenerator, Layer, NextLayer
from mitmproxy.proxy.layers.http import HttpStream
from mitmproxy.proxy.layers.http._upstream_proxy import HttpUpstreamProxy
from mitmproxy.proxy.layers.tcp import TCPLayer

from unstall.engine.mitm.http1 import refusal_response
from unstall.engine.mitm.sockets import Sockets
from unstall.engine.net import tcp
from unstall.engine.net.access import Refusal
from unstall.guard.diagnosis import diagnose
from unstall.guard.policy.identity import clip
from unstall.records.lifecycle import Tunnelled
from unstall.records.views import Flow
from unstall.records.vocabulary import Phase

if TYPE_CHECKING:
    from unstall.engine.core import Engine

log = logging.getLogger(__name__)

# FTP, SSH, SMTP, POP3, IMAP, mail submission and MySQL: the client may wait for the server to speak.
_SERVER_SPEAKS_FIRST = (21, 22, 25, 110, 143, 587, 3306)


class OpenTunnel:
    """A tunnel as the ticker and the admin API see it."""

    def __init__(self, engine: "Engine", sockets: Sockets, host: str, socket: Connection) -> None:
        self.sockets, self.host, self.socket = sockets, clip(host) or "unknown", socket
        self.connected = self._uploading = False
        self.bytes = 0
        self._began = self.last_byte = engine.clock.now()
        self._engine = engine
        self._limit = engine.connect_limit(self.host)
        self.id = engine.track(self)
        sockets.on_close.append(self.close)

    def close(self) -> None:
        self._engine.untrack(self.id)

    def tick(self, now: float, elapsed: float) -> None:
        if not self.connected and now - self._began >= self._limit:
            self.fail(f"no connection within {self._limit:g} s")
            self.sockets.abort(self.socket)
        elif self._uploading:
            self._uploading = bool(self.sockets.follow_upload(self.socket))

    def passed(self, size: int, *, from_client: bool) -> None:
        now = self._engine.clock.now()
        if from_client:
            self._uploading = True
        else:
            self.bytes += size
            self.last_byte = now
        if self.sockets.deadline is not None:
            self.sockets.deadline = now + self._engine.settings.slow_client_timeout

    def half_close(self, conn: Connection) -> None:
        """One side has no more to say. It may also be gone for good, so the other must now keep moving."""
        self.sockets.deadline = self._engine.clock.now() + self._engine.settings.slow_client_timeout
        self.sockets.handler.close_connection(conn, half_close=True)

    def broke(self, error: BaseException) -> None:
        if tcp.is_dead_path(error):
            self.fail("the network path stopped answering")
        # A FIN would look like the server's own, clean end.
        self.sockets.ask(self.sockets.client, tcp.reset_on_close)

    def fail(self, why: str) -> None:
        if self._engine.untrack(self.id):
            fields = {"host": self.host, "detail": why}
            log.warning("the tunnel to %s failed: %s", self.host, why, extra={"event": "tunnel", "fields": fields})

    def stop(self, now: float, detail: str, *, replay: bool) -> None:
        self.fail(detail)
        self.sockets.abort(self.sockets.client)

    def view(self, now: float) -> Flow:
        info, silent = self.sockets.tcp_info(self.socket), now - self.last_byte
        return Flow(
            id=self.id,
            provider=self.host,
            host=self.host,
            phase="tunnel",
            bytes=self.bytes,
            age_seconds=round(now - self._began, 1),
            silent_seconds=round(silent, 1),
            tcp=info,
            diagnosis=diagnose(None if self.connected else Phase.CONNECTING, silent, 0.0, info),
            guard_flag=None if self._engine.decrypts(self.host) else f"--guard-host {self.host}",
        )


class Tunnel(TCPLayer):
    def __init__(self, context: Context, entry: OpenTunnel) -> None:
        super().__init__(context, ignore=True)
        self._entry = entry

    def relay_messages(self, event: events.Event) -> CommandGenerator[None]:
        entry, client, server = self._entry, self.context.client, self.context.server
        if isinstance(event, events.DataReceived):
            entry.passed(len(event.data), from_client=event.connection is client)
        elif isinstance(event, events.ConnectionClosed):
            if error := entry.sockets.failure(entry.socket):
                entry.broke(error)
                yield commands.CloseConnection(client)
                return
            other = server if event.connection is client else client
            if event.connection.state is ConnectionState.CAN_WRITE and other.state & ConnectionState.CAN_READ:
                # Inside CONNECT, mitmproxy would close both directions and lose the reply.
                entry.half_close(entry.socket if other is server else client)
                return
            yield commands.CloseConnection(server)
            yield commands.CloseConnection(client)
            return
        yield from super().relay_messages(event)

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        yield from self.start(event)
        if self.context.server.timestamp_start and not (self.context.server.error or self._entry.socket.error):
            self._entry.connected = True
        else:
            self._entry.fail(self._entry.socket.error or "could not connect")


def tunnel(context: Context, engine: "Engine", sockets: Sockets, host: str) -> Layer:
    """The layers that pass this connection on, through the user's own proxy if they have one."""
    assert context.server.address
    port = context.server.address[1]
    sockets.deadline = None
    engine.policy.emit(Tunnelled(host=clip(host) or "unknown", port=port))
    parent = None if context.server.connected else engine.chain.parent_for(host, port, secure=True)
    if parent is None:
        return Tunnel(context, OpenTunnel(engine, sockets, host, context.server))
    context.server.via = (parent.scheme, parent.address)
    stack = HttpUpstreamProxy.make(context, True)
    handshake = stack[-1]
    assert isinstance(handshake, HttpUpstreamProxy)
    stack /= Tunnel(context, OpenTunnel(engine, sockets, host, handshake.tunnel_connection))
    return stack[0]


class ConnectStream(HttpStream):
    """A host that we decrypt is connected to later, under its request's guard. Any other is connected to now,
    so that the client hears of a failure in the answer to its CONNECT."""

    def __init__(self, context: Context, stream_id: int, engine: "Engine", sockets: Sockets) -> None:
        super().__init__(context, stream_id)
        self._engine, self._sockets = engine, sockets

    def handle_connect_regular(self) -> CommandGenerator[None]:
        engine, host, port = self._engine, self.flow.request.host.lower(), self.flow.request.port
        self.child_layer = NextLayer(self.context)
        if self.flow.response is None and not engine.decrypts(host):
            if engine.chain.parent_for(host, port, secure=True) is None:
                yield from self._connect(host)
            elif port in _SERVER_SPEAKS_FIRST:
                self.child_layer = tunnel(self.context, engine, self._sockets, host)
        yield from self.handle_connect_finish()  # type: ignore[no-untyped-call]

    def passthrough(self, event: events.Event) -> CommandGenerator[None]:
        yield from super().passthrough(event)
        child = self.child_layer
        if (
            isinstance(event, events.ConnectionClosed)
            and isinstance(child, NextLayer)
            and not (child.layer or child.data_server())
        ):
            yield commands.CloseConnection(self.context.client)  # The server left before anyone spoke.

    def _connect(self, host: str) -> CommandGenerator[None]:
        entry = OpenTunnel(self._engine, self._sockets, host, self.context.server)
        if error := (yield commands.OpenConnection(self.context.server)):
            entry.fail(error)
            self._engine.policy.emit(Tunnelled(host=entry.host, port=self.flow.request.port))
            self.flow.response = refusal_response(Refusal(502, f"could not connect to {entry.host}: {error}"))
        entry.close()
