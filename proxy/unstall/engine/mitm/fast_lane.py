"""GuardedStream a stream's chunks inside the socket's read callback, past mitmproxy's reader, task, lock and layers.

The lane feeds the same guard as the usual path. It takes a TLS record only if the record holds whole HTTP chunks and
nothing is under way on the usual path. It peeks first, so a record that it declines is still in OpenSSL, in order,
for mitmproxy to read.
"""

import asyncio
import re
from typing import TYPE_CHECKING, Any

from h11._readers import ChunkedReader
from mitmproxy.proxy import events
from mitmproxy.proxy.layers.http import HttpClient
from mitmproxy.proxy.layers.tls import ClientTLSLayer, ServerTLSLayer
from OpenSSL import SSL

from unstall.guard.actions import Send

if TYPE_CHECKING:
    from unstall.engine.mitm.stream import GuardedStream

_RECORD_BYTES = 16384
_CHUNK_HEAD = re.compile(rb"([0-9a-fA-F]{1,6})\r\n").match

# pyOpenSSL's methods allocate a buffer for each call and raise when no data is ready, which doubles the cost.
_lib: Any = getattr(SSL, "_lib", None)
_ffi: Any = getattr(SSL, "_ffi", None)
_scratch = _ffi.new("char[]", 2 * _RECORD_BYTES) if _ffi else None


def missing_names() -> list[str]:
    """The private names that the lane needs and this installation lacks."""
    needs = {
        _lib: ("BIO_write", "BIO_read", "SSL_peek", "SSL_read", "SSL_write", "SSL_get_error", "SSL_ERROR_WANT_READ"),
        SSL.Connection(SSL.Context(SSL.TLS_METHOD)): ("_ssl", "_into_ssl", "_from_ssl"),
        ChunkedReader(): ("_bytes_in_chunk", "_bytes_to_discard", "_reading_trailer"),
        asyncio.StreamReader(): ("_waiter",),
    }
    return [name for owner, names in needs.items() for name in names if not hasattr(owner, name)]


def attach(relay: "GuardedStream") -> None:
    """Offer the lane to a response whose head has just come."""
    layer, conn = relay.layer, relay.upstream.conn
    if not layer.engine.fast_lane or conn is None or (transport := layer.sockets.transport(conn)) is None:
        return
    top = layer.connections[conn]
    client_tls = [above for above in layer.context.layers if isinstance(above, ClientTLSLayer)]
    if not isinstance(top, HttpClient | ServerTLSLayer) or len(client_tls) > 1:
        return
    lane = transport.get_protocol()
    if not isinstance(lane, Lane):
        upstream_tls = top.tls if isinstance(top, ServerTLSLayer) else None
        lane = Lane(relay, lane, upstream_tls, client_tls[0].tls if client_tls else None)
        transport.set_protocol(lane)
    lane.serve(relay)


def _payload(record: bytes) -> bytes | None:
    """The data of a record that holds whole chunks only. The last, empty chunk is left to mitmproxy."""
    payload, at = b"", 0
    while at < len(record):
        if (head := _CHUNK_HEAD(record, at)) is None:
            return None
        start = head.end()
        at = start + int(head[1], 16) + 2
        if at == start + 2 or record[at - 2 : at] != b"\r\n":
            return None
        payload += record[start : at - 2]
    return payload


class Lane(asyncio.Protocol):
    def __init__(self, relay: "GuardedStream", stock: Any, upstream_tls: Any, client_tls: Any) -> None:
        assert relay.upstream.conn
        self._stock, self._up, self._down = stock, upstream_tls, client_tls
        self._sockets, self._conn = relay.layer.sockets, relay.upstream.conn
        self._reader: Any = self._sockets.reader(self._conn)
        self._client: Any = self._sockets.client_transport
        self._now = relay.layer.engine.clock.now
        self._relay = relay
        self._chunks: Any = None

    def serve(self, relay: "GuardedStream") -> None:
        self._relay, self._chunks = relay, None

    def connection_lost(self, exc: Exception | None) -> None:
        self._stock.connection_lost(exc)

    def eof_received(self) -> Any:
        return self._stock.eof_received()

    def pause_writing(self) -> None:
        self._stock.pause_writing()

    def resume_writing(self) -> None:
        self._stock.resume_writing()

    def data_received(self, data: bytes) -> None:
        # Only a parked reader has nothing in hand. A client that is behind needs the usual path's backpressure.
        if self._reader._waiter is None or self._client.get_write_buffer_size() or not self._clear():
            self._stock.data_received(data)
        elif self._up is not None:
            self._decrypt(data)
        elif len(data) <= _RECORD_BYTES and (payload := _payload(data)):
            self._feed(payload)
        else:
            self._stock.data_received(data)

    def _clear(self) -> bool:
        relay = self._relay
        endpoint, chunks = relay.upstream.endpoint, self._chunks or self._first_look()
        return not (
            chunks is None
            or endpoint is None
            or relay.upstream.conn is not self._conn
            or relay.todo
            or relay.stream._paused
            or chunks._bytes_in_chunk
            or chunks._bytes_to_discard
            or chunks._reading_trailer
            or endpoint.buf._data
        )

    def _first_look(self) -> Any:
        """The upstream's chunk reader, once the client has a chunked head and no other addon wants the chunks."""
        stream, endpoint = self._relay.stream, self._relay.upstream.endpoint
        response = stream.flow.response
        if endpoint is None or response is None or stream.server_state != stream.state_stream_response_body:
            return None
        wanted = response.stream is not True or stream.context.options.store_streamed_bodies
        chunks = getattr(endpoint.body_reader, "reader", None)
        if not wanted and isinstance(chunks, ChunkedReader) and response.headers.get("transfer-encoding") == "chunked":
            self._chunks = chunks
        return self._chunks

    def _decrypt(self, data: bytes) -> None:
        ssl = self._up._ssl
        _lib.BIO_write(self._up._into_ssl, data, len(data))
        while (size := _lib.SSL_peek(ssl, _scratch, _RECORD_BYTES)) > 0:
            payload = None if self._relay.todo else _payload(_ffi.unpack(_scratch, size))
            if payload is None or self._relay.upstream.conn is not self._conn:
                break
            _lib.SSL_read(ssl, _scratch, size)
            self._feed(payload)
        else:
            if _lib.SSL_get_error(ssl, size) == _lib.SSL_ERROR_WANT_READ:
                return
        self._sockets.post(events.DataReceived(self._conn, b""))

    def _feed(self, payload: bytes) -> None:
        relay = self._relay
        if relay.guard is None or not (actions := relay.guard.data(self._now(), payload)):
            return
        action = actions[0]
        data = b"".join(action.pieces) if type(action) is Send and len(actions) == 1 else b""
        if not 0 < len(data) < _RECORD_BYTES - 16 or relay.stream._paused:
            relay.act(actions)
            return
        chunk = b"%x\r\n%b\r\n" % (len(data), data)
        if (down := self._down) is not None:
            if _lib.SSL_write(down._ssl, chunk, len(chunk)) <= 0:
                # The client has shut its TLS session down; mitmproxy reports that when it reads the alert.
                _lib.ERR_clear_error()
                return
            chunk = _ffi.unpack(_scratch, _lib.BIO_read(down._from_ssl, _scratch, 2 * _RECORD_BYTES))
        if not self._client.is_closing():
            self._client.write(chunk)
