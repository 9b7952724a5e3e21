"""mitmproxy's HTTP/1 endpoints, with the limits and the tolerance that they lack."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import h11
import msgspec
from mitmproxy import http
from mitmproxy.net.http import http1
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers.http import (
    ErrorCode,
    Http1Client,
    Http1Server,
    ReceiveHttp,
    RequestData,
    RequestEndOfMessage,
    RequestHeaders,
    RequestProtocolError,
    ResponseProtocolError,
)

from unstall.engine.mitm.sockets import Sockets
from unstall.engine.net.access import Refusal

if TYPE_CHECKING:
    from unstall.engine.core import Engine

# Closing on unread input sends a reset, which can wipe out our answer. So a refused upload may run on for a while.
_DISCARD_SECONDS = 10.0
_MIN_UPLOAD_BYTES_A_SECOND = 1000
_MAX_RESPONSE_HEAD_BYTES = 1 << 20


def refusal_response(refusal: Refusal) -> http.Response:
    body = msgspec.json.encode({"error": {"type": "unstall_refused", "message": f"unstall: {refusal.message}"}})
    headers = {"content-type": "application/json", "connection": "close", **refusal.headers}
    return http.Response.make(refusal.status, body, dict(headers.items()))


class ClientEndpoint(Http1Server):
    """Reads a client's requests, and refuses one that is not allowed or too large before it is buffered."""

    def __init__(self, context: Context, engine: "Engine", sockets: Sockets, *, is_proxy: bool) -> None:
        super().__init__(context)
        self._engine, self._sockets, self._is_proxy = engine, sockets, is_proxy
        self._body_bytes = 0
        self._refused = False

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        if self._refused:
            return self._discard(event)
        if isinstance(event, events.DataReceived) and self.state != self.passthrough:
            return self._receive(event)
        return super()._handle_event(event)

    def _receive(self, event: events.DataReceived) -> CommandGenerator[None]:
        settings = self._engine.settings
        if self._sockets.deadline is None and self.state == self.read_headers and event.data.strip():
            self._sockets.deadline = self._engine.clock.now() + settings.slow_client_timeout
        yield from super()._handle_event(event)
        # Behind an open response, the buffer holds whole pipelined requests.
        most = settings.max_request_size if self.state == self.wait else settings.max_header_size
        if len(self.buf) > most and not self._refused:
            yield from self._refuse(self._head_too_large())

    def read_headers(self, event: events.ConnectionEvent) -> CommandGenerator[None]:
        return self._screen(super().read_headers(event))

    def read_body(self, event: events.Event) -> CommandGenerator[None]:
        _drop_trailers(self)
        return self._screen(super().read_body(event), body=True)

    def _screen(self, stock: CommandGenerator[None], *, body: bool = False) -> CommandGenerator[None]:
        """`read_headers` goes on into `read_body`, so each looks only at its own events."""
        for command in stock:
            event = command.event if isinstance(command, ReceiveHttp) else None
            refusal = None
            if body and isinstance(event, RequestData):
                self._body_bytes += len(event.data)
                self._allow_time_for(len(event.data))
                refusal = self._check_size(self._body_bytes)
            elif body and isinstance(event, RequestEndOfMessage):
                self._sockets.deadline = None
            elif not body and isinstance(event, RequestHeaders):
                refusal = self._check_head(event.request)
            if refusal:
                yield from self._refuse(refusal)
                return
            yield command

    def _allow_time_for(self, size: int) -> None:
        """An upload that keeps moving is not dropped, but a trickle cannot hold its connection for ever."""
        if self._sockets.deadline is not None:
            latest = self._engine.clock.now() + self._engine.settings.slow_client_timeout
            self._sockets.deadline = min(latest, self._sockets.deadline + size / _MIN_UPLOAD_BYTES_A_SECOND)

    def _check_head(self, request: http.Request) -> Refusal | None:
        self._body_bytes = 0
        size = len(request.data.path) + sum(len(name) + len(value) + 4 for name, value in request.headers.fields)
        if size > self._engine.settings.max_header_size:
            return self._head_too_large()
        if refusal := self._engine.admit(self._sockets, request, is_proxy=self._is_proxy):
            return refusal
        self._sockets.responding = request.method != "CONNECT"
        length = request.headers.get("content-length", "")[:20]
        return self._check_size(int(length)) if length.isascii() and length.isdigit() else None

    def _check_size(self, size: int) -> Refusal | None:
        limit = self._engine.settings.max_request_size
        return Refusal(413, f"the request is over {limit} bytes; raise --max-request-size") if size > limit else None

    def _head_too_large(self) -> Refusal:
        limit = self._engine.settings.max_header_size
        return Refusal(431, f"the request's head is over {limit} bytes; raise --max-header-size")

    def _refuse(self, refusal: Refusal) -> CommandGenerator[None]:
        self._refused, self._sockets.responding = True, False
        self._engine.refused(refusal)
        self._sockets.deadline = self._engine.clock.now() + _DISCARD_SECONDS
        self.buf.maybe_extract_at_most(len(self.buf))
        if self.response is None or self.response.status_code == 100:
            yield commands.SendData(self.conn, http1.assemble_response(refusal_response(refusal)))
        yield ReceiveHttp(RequestProtocolError(self.stream_id, refusal.message, ErrorCode.GENERIC_CLIENT_ERROR))

    def _discard(self, event: events.Event) -> CommandGenerator[None]:
        if isinstance(event, events.ConnectionClosed):
            yield commands.CloseConnection(self.conn)


class UpstreamEndpoint(Http1Client):
    """The stock endpoint takes a 1xx for the final response, and buffers a head without end."""

    def read_headers(self, event: events.ConnectionEvent) -> CommandGenerator[None]:
        while (start := bytes(self.buf._data[:12])).startswith(b"HTTP/1.1 1") and start[9:] != b"101":
            if len(start) < 12 or self.buf.maybe_extract_lines() is None:
                break
        yield from super().read_headers(event)
        yield from self._check_buffer()

    def read_body(self, event: events.Event) -> CommandGenerator[None]:
        _drop_trailers(self)
        yield from super().read_body(event)
        yield from self._check_buffer()

    def _check_buffer(self) -> CommandGenerator[None]:
        if len(self.buf) > _MAX_RESPONSE_HEAD_BYTES and self.stream_id is not None:
            self.state = self.done
            yield commands.CloseConnection(self.conn)
            yield ReceiveHttp(ResponseProtocolError(self.stream_id, "too large", ErrorCode.GENERIC_SERVER_ERROR))


def _drop_trailers(endpoint: Any) -> None:
    """mitmproxy crashes on them."""
    if not isinstance(endpoint.body_reader, _WithoutTrailers):
        endpoint.body_reader = _WithoutTrailers(endpoint.body_reader)


class _WithoutTrailers:
    def __init__(self, reader: Any) -> None:
        self.reader = reader
        self.read_eof: Callable[[], object] = reader.read_eof

    def __call__(self, buffer: object) -> object:
        event = self.reader(buffer)
        return h11.EndOfMessage() if type(event) is h11.EndOfMessage and event.headers else event
