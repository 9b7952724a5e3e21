"""mitmproxy's HTTP layer, with a relay around each request.

Public hooks cannot guard a stream: `flow.kill()` does nothing to a silent one, and the stream callback runs only
when data comes. So each stock stream is wrapped. The wrapper owns the upstream attempts and feeds the stock stream
the events that the client should see, which keeps other addons' hooks working.
"""

from typing import Any

from mitmproxy.proxy import events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers.http import HTTPMode, HttpStream

from unstall.engine.core import Engine
from unstall.engine.mitm.http1 import ClientEndpoint
from unstall.engine.mitm.relaying import RelayingLayer
from unstall.engine.mitm.sockets import Sockets
from unstall.engine.mitm.stream import GuardedStream
from unstall.engine.mitm.tunnel import ConnectStream


class GuardedHttpLayer(RelayingLayer):
    def __init__(self, context: Context, mode: HTTPMode, engine: Engine, sockets: Sockets) -> None:
        super().__init__(context, mode, engine, sockets)
        self.endpoint = ClientEndpoint(context.fork(), engine, sockets, is_proxy=mode is not HTTPMode.transparent)
        self.connections[context.client] = self.endpoint
        sockets.on_wake.append(self.drop_pooled)
        sockets.on_close.append(self._client_gone)

    def make_stream(self, stream_id: int) -> CommandGenerator[None]:
        stream: Any
        if self.endpoint.request and self.endpoint.request.method == "CONNECT":
            stream = ConnectStream(self.context.fork(), stream_id, self.engine, self.sockets)
        else:
            self.prune()
            stream = GuardedStream(self, HttpStream(self.context.fork(), stream_id))
        self.streams[stream_id] = stream
        yield from self.event_to_child(stream, events.Start())

    def _client_gone(self) -> None:
        streams: list[object] = list(self.streams.values())
        for stream in streams:
            if isinstance(stream, GuardedStream):
                stream.client_left()
