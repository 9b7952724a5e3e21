"""Stands between the provider and mitmproxy's stream for one request, and carries out its guard's actions.

A relay never blocks, so timers work even while the stock stream waits for another addon's hook.
All actions pass through one queue, which keeps them in order whoever asked for them.
"""

import asyncio
from collections import deque
from typing import TYPE_CHECKING

from mitmproxy import http
from mitmproxy.net.http.validate import validate_headers
from mitmproxy.proxy import events
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers.http import (
    DropStream,
    ErrorCode,
    GetHttpConnection,
    GetHttpConnectionCompleted,
    HttpEvent,
    HttpStream,
    RequestProtocolError,
    ResponseData,
    ResponseEndOfMessage,
    ResponseHeaders,
    ResponseProtocolError,
    SendHttp,
)
from mitmproxy.proxy.layers.websocket import WebsocketMessageHook, WebsocketStartHook

from unstall.engine.mitm import fast_lane, messages
from unstall.engine.mitm.upstream import Upstream
from unstall.engine.mitm.websocket import Socket
from unstall.engine.net import tcp
from unstall.guard.actions import Abort, Action, Connect, Disconnect, End, Note, Respond, Send, SendHead, Wait
from unstall.guard.stream import Guard
from unstall.records.vocabulary import Kind

if TYPE_CHECKING:
    from unstall.engine.mitm.relaying import RelayingLayer

_FROM_UPSTREAM = (ResponseData, ResponseHeaders, ResponseEndOfMessage, ResponseProtocolError)
_READ_ONLY_METHODS = ("GET", "HEAD", "OPTIONS")


class GuardedStream:
    def __init__(self, layer: "RelayingLayer", stream: HttpStream) -> None:
        self.layer, self.stream = layer, stream
        self.upstream = Upstream(layer)
        self.guard: Guard | None = None
        self.todo: deque[Action] = deque()
        self._now = layer.engine.clock.now
        self._wanted: GetHttpConnection | None = None
        self._request: list[HttpEvent] = []
        self._head: ResponseHeaders | None = None
        self._socket: Socket | None = None
        self._waiting = False

    def act(self, actions: list[Action]) -> None:
        """Queue actions from outside the layers."""
        self.todo += actions
        self.layer.ring(self)

    def client_left(self) -> None:
        if self.guard and not self.guard.closed:
            self.guard.client_left(self._now())
            self.todo.clear()
            self.upstream.disconnect()
        if self._socket:
            self._socket.client_left()

    def handle_event(self, event: events.Event) -> CommandGenerator[None]:
        if isinstance(event, _FROM_UPSTREAM):
            if event.stream_id == self.upstream.stream_id and Disconnect() not in self.todo:
                yield from self._from_upstream(event)
        elif isinstance(event, GetHttpConnectionCompleted):
            if event.command is self.upstream.getting and Disconnect() not in self.todo:
                yield from self._connected(event)
        elif isinstance(event, HttpEvent | events.Start | events.CommandCompleted | events.MessageInjected):
            if isinstance(event, RequestProtocolError):
                self.client_left()
            yield from self._to_stream(event)
        if self._socket:
            self._socket.check_size()
        while self.todo and not self._waiting:
            yield from self._carry_out(self.todo.popleft())

    def _begin(self, wanted: GetHttpConnection) -> None:
        self._wanted = wanted
        incoming, call = messages.read_request(self.stream.flow)
        self.guard = self.layer.engine.open(self, incoming, call)
        self.todo += self.guard.start(self._now())

    def _connected(self, event: GetHttpConnectionCompleted) -> CommandGenerator[None]:
        assert self.guard
        conn, error = event.reply
        if conn is None:
            self.todo += self.guard.broke(self._now(), Kind.CONNECT, messages.connect_failure(error or ""))
            return
        self.upstream.connected(conn)
        self.stream.context.server = self.stream.flow.server_conn = conn  # type: ignore[assignment]
        self.guard.connected(self._now())
        for part in self._request:
            yield from self.upstream.send(part)

    def _from_upstream(self, event: HttpEvent) -> CommandGenerator[None]:
        guard, now = self.guard, self._now()
        if self._socket:
            self._socket.heard(event)
            event.stream_id = self.stream.stream_id
            yield from self._to_stream(event)
        elif guard is None:
            return
        elif isinstance(event, ResponseData):
            self.todo += guard.data(now, event.data)
        elif isinstance(event, ResponseHeaders):
            self.todo += self._on_head(guard, event)
        elif isinstance(event, ResponseProtocolError):
            kind, detail = self.upstream.failure() or (Kind.CUT, "the connection broke off")
            stale = kind is Kind.CUT and self.upstream.reused and self._head is None
            if stale and self.stream.flow.request.method in _READ_ONLY_METHODS:
                self.todo += guard.reconnect(now)
            else:
                self.todo += guard.broke(now, kind, detail)
        elif self._head and messages.ends_with_connection(self._head) and (failure := self.upstream.failure()):
            self.todo += guard.broke(now, *failure)
        else:
            self.todo += guard.end(now)
            if self._head and self._head.response.status_code == 101:
                self._socket = Socket(self)

    def _on_head(self, guard: Guard, event: ResponseHeaders) -> list[Action]:
        try:
            validate_headers(event.response)
        except ValueError:
            return guard.broke(self._now(), Kind.CUT, "the response head is malformed")
        self._head = event
        fast_lane.attach(self)
        return guard.head(self._now(), messages.read_head(event.response))

    def _to_stream(self, event: events.Event) -> CommandGenerator[None]:
        client = self.layer.context.client
        for command in self.stream.handle_event(event):
            if isinstance(command, SendHttp):
                if command.connection is client:
                    if isinstance(command.event, ResponseProtocolError):
                        self.client_left()  # Another addon may have killed the flow.
                    yield command
                else:
                    yield from self._to_upstream(command.event)
            elif isinstance(command, GetHttpConnection):
                # The stock stream gets a stand-in at once, and hands over the request for us to send.
                self._begin(command)
                yield from self._to_stream(GetHttpConnectionCompleted(command, (self.stream.flow.server_conn, None)))
            else:
                if isinstance(command, DropStream):
                    self._forget()
                elif self._socket and isinstance(command, WebsocketStartHook):
                    self._socket.start()
                elif self._socket and isinstance(command, WebsocketMessageHook):
                    yield from self._socket.message()
                yield command

    def _to_upstream(self, event: HttpEvent) -> CommandGenerator[None]:
        if self._socket or (self.upstream.conn and not isinstance(event, RequestProtocolError)):
            yield from self.upstream.send(event)
        elif self.guard and not self.guard.closed:
            self._request.append(event)

    def _carry_out(self, action: Action) -> CommandGenerator[None]:
        stream_id, flow = self.stream.stream_id, self.stream.flow
        match action:
            case Note():
                self.layer.engine.note(action.text, action.error)
            case Disconnect():
                self.upstream.disconnect()
            case _ if self._socket and not self._socket.upgrading:
                yield from self._socket.carry_out(action, self._to_stream)
            case Send():
                if data := b"".join(action.pieces):
                    yield from self._to_stream(ResponseData(stream_id, data))
            case Connect():
                assert self._wanted
                yield self.upstream.connect(self, self._wanted, flow.request, fresh=action.fresh)
            case SendHead():
                assert self._head
                reframe = not self.layer.engine.settings.watch_only
                head = messages.head_for_client(flow.request, self._head, decoded=action.decoded, reframe=reframe)
                head.stream_id = stream_id
                if not self.layer.engine.standalone and messages.is_small(head.response):
                    head.response.stream = False  # Other addons and mitmweb then have its body.
                yield from self._to_stream(head)
            case Wait():
                self._waiting = True
                asyncio.get_running_loop().call_later(action.seconds, self._resume)
            case End():
                if self._socket:
                    self._socket.upgrading = self.layer.sockets.responding = False
                elif self.stream.client_state != self.stream.state_done:
                    self.upstream.disconnect()  # It was answered before all of it was sent.
                else:
                    self.upstream.release()
                yield from self._to_stream(ResponseEndOfMessage(stream_id))
            case Abort():
                if flow.response and not messages.is_framed(flow.response):
                    # Its body ends with the connection, so only a reset shows the cut.
                    self.layer.sockets.ask(self.layer.context.client, tcp.reset_on_close)
                yield from self._to_stream(ResponseProtocolError(stream_id, action.reason, ErrorCode.KILL))
            case Respond():
                response = http.Response.make(action.status, action.body, dict(action.headers.items()))
                yield from self._to_stream(ResponseHeaders(stream_id, response))
                if flow.request.method != "HEAD":
                    yield from self._to_stream(ResponseData(stream_id, action.body))
                yield from self._to_stream(ResponseEndOfMessage(stream_id))

    def _resume(self) -> None:
        self._waiting = False
        if self.layer.context.client.connected:
            self.layer.ring(self)

    def _forget(self) -> None:
        """Layers refer to each other, so without this a large request would stay in memory until a collection."""
        self.client_left()
        self.todo.clear()
        self._request.clear()
        self.guard = self._wanted = self._head = None
        self.layer.sockets.responding = False
        if self.layer.engine.standalone:
            self.stream.flow.request.data.content = None
