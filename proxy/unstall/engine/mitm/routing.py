"""Choose a connection's next layer: decrypt and guard it, or pass it on."""

from typing import TYPE_CHECKING, Any

from mitmproxy import ctx
from mitmproxy.net.tls import starts_like_tls_record
from mitmproxy.proxy.layer import Layer, NextLayer
from mitmproxy.proxy.layers import modes
from mitmproxy.proxy.layers.http import HttpLayer
from mitmproxy.proxy.layers.tcp import TCPLayer
from mitmproxy.proxy.layers.tls import HTTP1_ALPNS, parse_client_hello

from unstall.engine.mitm.layer import GuardedHttpLayer
from unstall.engine.mitm.sockets import Sockets
from unstall.engine.mitm.tunnel import ConnectStream, tunnel

if TYPE_CHECKING:
    from unstall.engine.core import Engine

_HTTP1_STARTS = (b"GET /", b"POST /", b"PUT /", b"PATCH /", b"DELETE /", b"HEAD /", b"OPTIONS /")
_TLS_START = b"\x16\x03"
_MAX_HELLO_BYTES = 64 << 10


def choose(engine: "Engine", sockets: Sockets, choice: NextLayer) -> None:
    context, sent = choice.context, choice.data_client()
    host = (context.client.sni or (context.server.address or ("",))[0]).lower()
    if isinstance(context.layers[-1], ConnectStream | modes.TransparentProxy):
        readable = sent.startswith(_HTTP1_STARTS)
        if starts_like_tls_record(sent) and not context.server.connected:
            try:
                hello = parse_client_hello(sent)
            except ValueError:
                hello = None
            else:
                if hello is None and len(sent) < _MAX_HELLO_BYTES:
                    return
            if hello:
                if isinstance(context.layers[-1], modes.TransparentProxy) and hello.sni:
                    host = hello.sni.lower()
                # A client that offers only h2 speaks gRPC, and could not fall back to HTTP/1.1.
                speaks_http1 = not hello.alpn_protocols or any(alpn in HTTP1_ALPNS for alpn in hello.alpn_protocols)
                readable = speaks_http1 and engine.decrypts(host)
        elif not (readable or choice.data_server()) and any(s.startswith(sent) for s in (*_HTTP1_STARTS, _TLS_START)):
            return
        if not readable:
            choice.layer = tunnel(context, engine, sockets, host)
            return

    # Scripts run before the stock chooser, so it is asked here, and its last layer is swapped for ours.
    depth = len(context.layers)
    ctx.master.addons.get("nextlayer").next_layer(choice)
    added: list[Any] = context.layers[depth:]
    replacement: Layer
    if added and type(added[-1]) is HttpLayer:
        context.layers.pop()
        replacement = GuardedHttpLayer(context, added[-1].mode, engine, sockets)
    elif added and type(added[-1]) is TCPLayer and (engine.standalone or added[-1].flow is None):
        context.layers.pop()
        replacement = tunnel(context, engine, sockets, host)
    else:
        if added and type(added[-1]) is TCPLayer:
            sockets.deadline = None
        return
    if len(added) == 1:
        choice.layer = replacement
    else:
        added[-2].child_layer = replacement
