"""What is open across all connections, and the ticker that times it."""

import asyncio
import logging
import secrets
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING

from mitmproxy import ctx, hooks, http

from unstall.dialects.base import Call
from unstall.engine.mitm import fast_lane
from unstall.engine.mitm.sockets import Sockets
from unstall.engine.net.access import Access, Refusal
from unstall.engine.net.admission import Admission
from unstall.engine.net.chain import Chain
from unstall.engine.net.clock import AwakeClock
from unstall.engine.net.destinations import Destinations
from unstall.engine.relay.open_request import OpenRequest
from unstall.guard import drilled
from unstall.guard.policy.limits import Timeouts
from unstall.guard.policy.plan import Incoming, Policy
from unstall.guard.shared.repeats import Budget
from unstall.guard.shared.waits import LearnedWaits
from unstall.guard.stream import Guard
from unstall.guard.watcher import Watcher
from unstall.records.lifecycle import Finished, Record, Stalled
from unstall.records.views import Flow, Sample, WaitKey
from unstall.settings.model import Settings

if TYPE_CHECKING:
    from unstall.engine.mitm.stream import GuardedStream
    from unstall.engine.mitm.tunnel import OpenTunnel

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
_IDLE_TICK_SECONDS = 0.4
_MAX_NOTES = 1000


class Engine:
    def __init__(self, settings: Settings, *, chain: Chain, hosts: Iterable[str] = (), standalone: bool) -> None:
        """`standalone` is false inside a stock mitmdump or mitmweb, whose own options say what is decrypted."""
        self.settings, self.chain, self.standalone = settings, chain, standalone
        self.clock = AwakeClock()
        self.access = Access(settings)
        self.clients: dict[str, Sockets] = {}
        self.waits = LearnedWaits()
        self.healthy = False
        self.admission = Admission(self.access)
        self.fast_lane = settings.fast_lane
        self.drill = settings.drill
        self.subscriber: Callable[[Record], None] | None = None
        self.policy = Policy(
            emit=self.emit,
            wall_clock=time.time,
            timeouts=Timeouts(**{limit.name: getattr(settings, limit.name) for limit in fields(Timeouts)}),
            overrides=settings.overrides,
            clients=settings.clients,
            exempt_paths=settings.exempt_path,
            hold=settings.hold,
            replays=settings.replays,
            filler_interval=settings.filler_interval,
            watch_only=settings.watch_only,
            budget=Budget(settings.max_held_size),
        )
        self.destinations = Destinations(settings, self.policy, hosts, standalone=standalone)
        self._open: dict[str, OpenRequest | OpenTunnel] = {}
        self._noted: set[str] = set()

    def check_fast_lane(self) -> None:
        if self.fast_lane and (missing := fast_lane.missing_names()):
            self.fast_lane = False
            self.note(f"the fast lane is off, as this installation lacks {', '.join(missing)}")

    @property
    def stopping(self) -> bool:
        return self.admission.stopping

    @stopping.setter
    def stopping(self, stopping: bool) -> None:
        self.admission.stopping = stopping

    def decrypts(self, host: str) -> bool:
        return self.destinations.decrypts(host)

    def connect_limit(self, host: str) -> float:
        return self.destinations.connect_limit(host)

    def admit(self, sockets: Sockets, request: http.Request, *, is_proxy: bool) -> Refusal | None:
        credentials = None
        if is_proxy and self.standalone:
            credentials = request.headers.pop("proxy-authorization", "")
            request.headers.pop("proxy-connection", None)
        return self.admission.admit(credentials, over_limit=sockets.over_limit)

    def refused(self, refusal: Refusal) -> None:
        self.admission.refused(refusal)

    def note(self, text: str, error: BaseException | None = None) -> None:
        """Log a cause once. An exception's own message is left out, as it can quote the wire."""
        if text in self._noted or len(self._noted) >= _MAX_NOTES:
            return
        self._noted.add(text)
        if error:
            frames = traceback.extract_tb(error.__traceback__)[-3:]
            places = ", ".join(f"{frame.filename.rpartition('/')[2]}:{frame.lineno}" for frame in frames)
            text = f"{text} ({type(error).__name__} at {places})"
        log.warning("%s", text, extra={"event": "note"})

    def open(self, relay: "GuardedStream", incoming: Incoming, call: Call, *, websocket: bool = False) -> Guard:
        plan, now = self.policy.plan(self.new_id(), incoming, call, websocket=websocket), self.clock.now()
        guard: Guard
        if self.settings.watch_only:
            guard = Watcher(self.policy, plan, now)
        elif self.drill and drilled.suits(self.drill, plan):
            guard, self.drill = drilled.DrilledGuard(self.policy, plan, now, self.drill), None
        else:
            guard = Guard(self.policy, plan, now)
        self._open[plan.request.id] = OpenRequest(
            guard, relay.stream.flow, relay.layer.sockets, relay.upstream, relay.act
        )
        return guard

    def add_client(self, client_id: str, client: Sockets) -> None:
        self.clients[client_id] = client

    def remove_client(self, client_id: str) -> None:
        self.clients.pop(client_id, None)

    def track(self, tunnel: "OpenTunnel") -> str:
        self._open[flow_id := self.new_id()] = tunnel
        return flow_id

    def untrack(self, flow_id: str) -> bool:
        return self._open.pop(flow_id, None) is not None

    def flows(self) -> list[Flow]:
        now = self.clock.now()
        return [entry.view(now) for entry in self._open.values()]

    def learn(self, samples: Mapping[WaitKey, Sequence[Sample]]) -> None:
        self.waits.load(samples)

    def kill(self, flow_id: str, attempt: int | None = None) -> bool:
        if entry := self._open.get(flow_id):
            entry.stop(self.clock.now(), "stopped with `unstall kill`", replay=True)
        return entry is not None

    @property
    def busy(self) -> bool:
        return bool(self._open) or any(sockets.sending for sockets in self.clients.values())

    def end_all(self) -> None:
        for entry in list(self._open.values()):
            entry.stop(self.clock.now(), "the proxy is shutting down", replay=False)

    async def keep_time(self) -> None:
        before = swept = self.clock.now()
        while True:
            await asyncio.sleep(TICK_SECONDS if self.clients else _IDLE_TICK_SECONDS)
            if self.clock.beat():
                self._woke()
            now = self.clock.now()
            for flow_id, entry in list(self._open.items()):
                try:
                    entry.tick(now, now - before)
                except Exception as error:
                    self.note("a bug in unstall ended a request", error)
                    self.untrack(flow_id)
                    entry.sockets.abort(entry.sockets.client)
            if now - swept >= _IDLE_TICK_SECONDS:
                swept = now
                self._drop_slow_clients(now)
            before = now

    def _woke(self) -> None:
        log.info("woke from sleep; dropping idle upstream connections", extra={"event": "woke"})
        for sockets in list(self.clients.values()):
            for drop_pooled in sockets.on_wake:
                drop_pooled()

    def _drop_slow_clients(self, now: float) -> None:
        for sockets in list(self.clients.values()):
            if sockets.deadline is not None and now > sockets.deadline:
                sockets.deadline = None
                self.note("dropped a client that left a request or a half-closed tunnel unfinished")
            elif sockets.client_stuck_for(now) > self.settings.slow_client_timeout:
                log.warning("dropped a client that stopped reading", extra={"event": "slow_client"})
            else:
                continue
            sockets.abort(sockets.client)

    def new_id(self) -> str:
        while (flow_id := secrets.token_hex(4)) in self._open:
            pass
        return flow_id

    def emit(self, record: Record) -> None:
        if isinstance(record, Finished):
            self.untrack(record.request.id)
        elif isinstance(record, Stalled) and not self.standalone:
            self._mark(record)
        if self.subscriber:
            self.subscriber(record)

    def _mark(self, record: Stalled) -> None:
        """Make the flow stand out in mitmweb."""
        if isinstance(entry := self._open.get(record.request.id), OpenRequest):
            entry.flow.marked = ":warning:"
            entry.flow.comment = f"unstall: {record.kind}: {record.detail}; remedy: {record.remedy}"
            ctx.master.addons.trigger(hooks.UpdateHook([entry.flow]))
