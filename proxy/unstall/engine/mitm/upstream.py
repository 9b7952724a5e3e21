"""One request's link to the provider, across its attempts."""

import copy
from typing import TYPE_CHECKING, Any, cast

from mitmproxy import http
from mitmproxy.connection import Connection
from mitmproxy.net.http import url
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers.http import GetHttpConnection, HttpClient, HttpEvent, HttpStream, RequestHeaders, SendHttp

from unstall.engine.mitm.http1 import UpstreamEndpoint
from unstall.engine.net import tcp
from unstall.engine.net.chain import Parent
from unstall.records.vocabulary import Kind

if TYPE_CHECKING:
    from unstall.engine.mitm.relaying import RelayingLayer


class _GetHealthy(GetHttpConnection):
    """Steers mitmproxy's pool: it skips failed connections, and all of them for a replay."""

    fresh = False

    def connection_spec_matches(self, connection: Connection) -> bool:
        return not (self.fresh or connection.error) and super().connection_spec_matches(connection)


class Upstream:
    def __init__(self, layer: "RelayingLayer") -> None:
        self._layer = layer
        self.stream_id: int | None = None
        self.conn: Connection | None = None
        self.socket: Connection | None = None
        self.endpoint: UpstreamEndpoint | None = None
        self.getting: GetHttpConnection | None = None
        self.reused = False
        self._plain_parent: Parent | None = None

    def connect(
        self, relay: Any, wanted: GetHttpConnection, request: http.Request, *, fresh: bool
    ) -> GetHttpConnection:
        layer = self._layer
        self.stream_id = next(layer.attempt_ids)
        layer.streams[self.stream_id] = relay
        secure = wanted.tls or any(isinstance(above, HttpStream) for above in layer.context.layers)
        parent = layer.engine.chain.parent_for(wanted.address[0].lower(), wanted.address[1], secure=secure)
        if parent and not secure and "upgrade" not in request.headers:
            # Proxies commonly refuse CONNECT to port 80, so plain HTTP goes to them as a plain request.
            self._plain_parent = parent
            getting = _GetHealthy(parent.address, parent.scheme == "https", None)
        else:
            getting = _GetHealthy(wanted.address, wanted.tls, (parent.scheme, parent.address) if parent else wanted.via)
        getting.fresh = fresh
        self.getting = getting
        return getting

    def connected(self, conn: Connection) -> None:
        self.getting, self.conn, self.socket = None, conn, self._layer.socket_of(conn)
        holder: Any = self._layer.connections[conn]
        while not isinstance(holder, HttpClient):
            holder = holder.child_layer
        self.reused = isinstance(holder.child_layer, UpstreamEndpoint)
        if not self.reused:
            endpoint = holder.child_layer = UpstreamEndpoint(holder.context)
            endpoint.state = endpoint.read_headers
            holder._handle_event = endpoint.handle_event
        self.endpoint = cast(UpstreamEndpoint, holder.child_layer)

    def send(self, event: HttpEvent) -> CommandGenerator[None]:
        if self.conn is None or self.stream_id is None:
            return
        event = copy.copy(event)
        event.stream_id = self.stream_id
        if isinstance(event, RequestHeaders) and (parent := self._plain_parent):
            request = event.request = event.request.copy()
            request.authority = request.host_header or url.hostport(request.scheme, request.host, request.port)
            if parent.authorization:
                request.headers["proxy-authorization"] = parent.authorization
        yield SendHttp(event, self.conn)

    def failure(self) -> tuple[Kind, str] | None:
        """The verdict, if the kernel has failed the connection."""
        error = self._layer.sockets.failure(self.socket) if self.socket else None
        if tcp.is_dead_path(error):
            return Kind.DEAD_PATH, "the network path stopped answering"
        return (Kind.CUT, "the connection was reset") if error else None

    def release(self) -> None:
        """Leave the connection in the pool."""
        if self.stream_id is not None:
            self._layer.streams.pop(self.stream_id, None)
        self.stream_id = self.conn = self.socket = self.endpoint = self.getting = None

    def disconnect(self) -> None:
        layer, doomed = self._layer, [self.conn] if self.conn else []
        for conn, waiting in layer.waiting_for_establishment.items():
            if any(command is self.getting for command in waiting):
                doomed.append(conn)
        self.release()
        for conn in doomed:
            layer.retire(conn)
