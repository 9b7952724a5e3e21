"""Answer a client's CONNECT."""

from mitmproxy.proxy import commands, events
from mitmproxy.proxy.layer import CommandGenerator, NextLayer
from mitmproxy.proxy.layers.http import HttpStream, RequestEndOfMessage

from unstall.engine.mitm.client_endpoint import refusal_response
from unstall.engine.mitm.relaying import RelayingLayer
from unstall.engine.mitm.tunnel import OpenTunnel, tunnel
from unstall.engine.net import dialing
from unstall.engine.net.access import Refusal
from unstall.records.lifecycle import Tunnelled

# FTP, SSH, SMTP, POP3, IMAP, mail submission and MySQL: the client may wait for the server to speak.
_SERVER_SPEAKS_FIRST = (21, 22, 25, 110, 143, 587, 3306)


class ConnectStream(HttpStream):
    """A host that we decrypt is connected to later, under its request's guard. Any other is connected to now,
    so that the client hears of a failure in the answer to its CONNECT."""

    def __init__(self, layer: RelayingLayer, stream_id: int) -> None:
        super().__init__(layer.context.fork(), stream_id)
        self._layer = layer
        self._engine = layer.engine
        self._sockets = layer.sockets

    @property
    def _host(self) -> str:
        return self.flow.request.host.lower()

    def handle_connect_regular(self) -> CommandGenerator[None]:
        port = self.flow.request.port
        self.child_layer = NextLayer(self.context)
        if self.flow.response is None and not self._engine.decrypts(self._host):
            if self._engine.chain.parent_for(self._host, port, secure=True) is None:
                yield from self._connect()
            elif port in _SERVER_SPEAKS_FIRST:
                self.child_layer = tunnel(self.context, self._engine, self._sockets, self._host)
        yield from self.handle_connect_finish()  # type: ignore[no-untyped-call]

    def passthrough(self, event: events.Event) -> CommandGenerator[None]:
        if isinstance(event, RequestEndOfMessage) and self._nobody_spoke() and self.context.server.connected:
            # The stock chooser would close both ways on a client that only listens.
            self.child_layer = tunnel(self.context, self._engine, self._sockets, self._host)
            yield from super().passthrough(events.Start())
        yield from super().passthrough(event)
        if isinstance(event, events.ConnectionClosed) and self._nobody_spoke():
            yield commands.CloseConnection(self.context.client)

    def _nobody_spoke(self) -> bool:
        child = self.child_layer
        return isinstance(child, NextLayer) and not (child.layer or child.data_server() or child.data_client())

    def _connect(self) -> CommandGenerator[None]:
        entry = OpenTunnel(self._engine, self._sockets, self._host, self.context.server)
        error = yield commands.OpenConnection(self.context.server)
        if error:
            entry.fail(error)
            self._engine.emit(Tunnelled(host=entry.host, port=self.flow.request.port))
            self._fail(entry.host, error)
        entry.close()

    def _fail(self, host: str, error: str) -> None:
        status = 503 if dialing.is_ours(error) else 502
        self.flow.response = refusal_response(Refusal(status, f"could not connect to {host}: {error}"))
