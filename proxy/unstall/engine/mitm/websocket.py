"""Guard the turns on a WebSocket. Between turns, and on sockets that carry no Responses, no timer runs."""

import logging
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from mitmproxy.proxy import commands, events
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers.http import HttpEvent, ResponseData, ResponseEndOfMessage, SendHttp
from mitmproxy.proxy.layers.websocket import WebsocketLayer
from wsproto import ConnectionState
from wsproto.events import CloseConnection, Event, TextMessage

from unstall.dialects.base import Call
from unstall.dialects.classify import classify_turn, is_responses_socket, turn_of
from unstall.engine.mitm import messages
from unstall.guard.actions import Abort, Action, Disconnect, Send
from unstall.guard.attempt.body import Head
from unstall.guard.policy.plan import Incoming
from unstall.guard.stream import Guard
from unstall.records.vocabulary import Kind, Phase

if TYPE_CHECKING:
    from unstall.engine.mitm.stream import GuardedStream

log = logging.getLogger(__name__)

_INTERNAL_ERROR = 1011
_NO_CLOSE_FRAME = 1006
_MAX_TURNS = 64
# mitmproxy keeps every message of a socket. In mitmweb someone may want to read the latest.
_MESSAGES_KEPT = 1000


class Socket:
    def __init__(self, relay: "GuardedStream") -> None:
        self._relay, self._engine, self._flow = relay, relay.layer.engine, relay.stream.flow
        self._has_turns = is_responses_socket(self._flow.request.path)
        self._turns: dict[str | None, Guard] = {}
        self._queued: deque[tuple[str | None, Incoming, Call]] = deque(maxlen=_MAX_TURNS)
        self._layer: WebsocketLayer | None = None
        self._failure: tuple[Kind, str] | None = None
        self._aborted: str | None = None
        self.upgrading = True

    def start(self) -> None:
        """mitmproxy tells the client of a dead upstream with close code 1000, which means success."""
        layer = self._relay.stream.child_layer
        assert isinstance(layer, WebsocketLayer)
        self._layer, send = layer, layer.client_ws.send2

        def send_checked(event: Event) -> commands.SendData:
            return send(self._closing(event) if isinstance(event, CloseConnection) else event)

        layer.client_ws.send2 = send_checked  # type: ignore[method-assign]

    def heard(self, event: HttpEvent) -> None:
        """Any frame shows that the path is alive, a ping too."""
        if not isinstance(event, ResponseData):
            self._failure = self._relay.upstream.failure()
            return
        now = self._engine.clock.now()
        for guard in self._turns.values():
            guard.attempt.heard(now)

    def check_size(self) -> None:
        """mitmproxy collects a message's frames without a limit."""
        sides = (self._layer.server_ws, self._layer.client_ws) if self._layer and not self._aborted else ()
        if any(sum(map(len, side.frame_buf)) > self._engine.settings.max_request_size for side in sides):
            self._failure = (Kind.CUT, "a message is over --max-request-size")
            self._end_turns(*self._failure)
            self._relay.todo += [Disconnect(), Abort("unstall: a message is too large")]

    def message(self) -> CommandGenerator[None]:
        assert self._flow.websocket
        kept = self._flow.websocket.messages
        del kept[: -1 if self._engine.standalone else -_MESSAGES_KEPT]
        message = kept[-1]
        if self._aborted:
            message.drop()
        elif message.from_client:
            if self._has_turns and (turn := classify_turn(message.content)):
                self._queued.append((turn[1], messages.incoming(self._flow, message.content), turn[0]))
                self._begin_turns()
        elif guard := self._turn_for(message.content):
            now, passed = self._engine.clock.now(), False
            for action in guard.data(now, message.content):
                if not isinstance(action, Send):
                    self._relay.todo.append(action)
                    continue
                # The message itself stays on mitmproxy's path, where other addons see it.
                passed = action.pieces[-1] == message.content
                yield from self._send(action.pieces[:-1] if passed else action.pieces)
            if not passed:
                message.drop()
            # A turn that cannot be read would never end, and its timer would close a healthy socket.
            if guard.attempt.phase is Phase.FINISHED or not (guard.attempt.answer and guard.attempt.answer.readable):
                guard.end(now)
                self._begin_turns()

    def carry_out(
        self, action: Action, to_stream: Callable[[events.Event], CommandGenerator[None]]
    ) -> CommandGenerator[None]:
        if isinstance(action, Send):
            yield from self._send(action.pieces)
        elif isinstance(action, Abort) and not self._aborted:
            self._aborted = action.reason
            self._end_turns(Kind.CUT, "its socket was closed for another turn's stall")
            yield from to_stream(ResponseEndOfMessage(self._relay.stream.stream_id))

    def client_left(self) -> None:
        self._queued.clear()
        for guard in self._turns.values():
            guard.client_left(self._engine.clock.now())

    def _turn_for(self, content: bytes) -> Guard | None:
        turns = self._turns
        if not turns:
            return None
        key = None if list(turns) == [None] else turn_of(content)
        return turns.get(key) or (next(iter(turns.values())) if key is None else None)

    def _begin_turns(self) -> None:
        """The provider answers the turns of one stream in order, so only the first of each is timed."""
        self._turns = {key: guard for key, guard in self._turns.items() if not guard.closed}
        for turn in list(self._queued):
            key, incoming, call = turn
            if key not in self._turns and len(self._turns) < _MAX_TURNS:
                self._queued.remove(turn)
                guard = self._turns[key] = self._engine.open(self._relay, incoming, call, websocket=True)
                now = self._engine.clock.now()
                guard.connected(now)
                guard.head(now, Head(200, {}))

    def _send(self, pieces: list[bytes]) -> CommandGenerator[None]:
        for piece in pieces:
            if self._layer and self._layer.client_ws.state is ConnectionState.OPEN:
                frame = self._layer.client_ws.send(TextMessage(piece.decode(errors="replace")))
                yield SendHttp(ResponseData(self._relay.stream.stream_id, frame), self._flow.client_conn)

    def _end_turns(self, kind: Kind, detail: str) -> bool:
        self._queued.clear()
        unfinished = [guard for guard in self._turns.values() if not guard.closed]
        for guard in unfinished:
            guard.broke(self._engine.clock.now(), kind, detail)
        return bool(unfinished)

    def _closing(self, close: CloseConnection) -> CloseConnection:
        assert self._flow.websocket
        if self._flow.websocket.closed_by_client:
            self.client_left()
            return close
        broken = close.code == _NO_CLOSE_FRAME
        kind, detail = self._failure or (
            (Kind.CUT, "the connection broke off") if broken else (Kind.TRUNCATED, "the socket closed in mid-turn")
        )
        in_turn = self._end_turns(kind, detail)
        if broken and not in_turn and not (self._aborted and self._turns):
            host = self._flow.request.host
            fields = {"host": host, "detail": detail}
            log.warning("the WebSocket to %s failed: %s", host, detail, extra={"event": "websocket", "fields": fields})
        if broken or (in_turn and not self._engine.settings.watch_only):
            return CloseConnection(_INTERNAL_ERROR, (self._aborted or f"unstall: {kind}")[:100])
        return close
