"""From the settings and one request to the plan that its guard follows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from fnmatch import fnmatchcase

from unstall.dialects.base import Call
from unstall.guard.policy import identity, limits
from unstall.guard.policy.limits import Limits, Override, Timeouts
from unstall.guard.policy.profiles import Profile, profile_for
from unstall.guard.policy.providers import is_local
from unstall.guard.shared.provider_names import ProviderNames
from unstall.guard.shared.repeats import Budget, Fingerprint, Repeats, ReplayPause
from unstall.records.lifecycle import Record, Request
from unstall.records.vocabulary import Hold

# Our fillers switch off Claude Code's own watchdog, so we keep to its limit in its place.
CLAUDE_CODE_IDLE_SECONDS = 180.0
# Leaves time for the head to travel before a timeout that the request advertises.
ADVERTISED_SHARE = 0.75
_ADVERTISED = ("x-stainless-read-timeout", "x-stainless-timeout", "x-server-timeout")


@dataclass(frozen=True, slots=True)
class Incoming:
    """A request as it came from the client. Header names are in lower case, and `path` includes the query."""

    host: str
    port: int
    path: str
    headers: Mapping[str, str]
    body: bytes | None


@dataclass(frozen=True, slots=True)
class Plan:
    request: Request
    call: Call
    profile: Profile
    limits: Limits
    hold: Hold
    websocket: bool
    exempt: bool
    """Silence is normal here, so no timer runs once the connection is made."""
    fingerprint: Fingerprint
    advertised_timeout: float | None
    signed_at: float | None
    """When an AWS signature was made, in seconds since the epoch."""

    @property
    def head_wait(self) -> float:
        return min(self.profile.head_wait, (self.advertised_timeout or math.inf) * ADVERTISED_SHARE)


@dataclass(kw_only=True)
class Policy:
    """The settings that guards follow, and the state that they share."""

    emit: Callable[[Record], None]
    wall_clock: Callable[[], float]
    timeouts: Timeouts = field(default_factory=Timeouts)
    overrides: tuple[Override, ...] = ()
    clients: tuple[Profile, ...] = ()
    exempt_paths: tuple[str, ...] = ()
    hold: Hold = Hold.START
    replays: int = 1
    filler_interval: float = 30.0
    watch_only: bool = False
    budget: Budget = field(default_factory=lambda: Budget(256 << 20))
    repeats: Repeats = field(default_factory=Repeats)
    pause: ReplayPause = field(default_factory=ReplayPause)
    providers: ProviderNames = field(default_factory=ProviderNames)

    def plan(self, request_id: str, incoming: Incoming, call: Call, *, websocket: bool = False) -> Plan:
        headers, host = incoming.headers, identity.clip(incoming.host) or "unknown"
        profile = profile_for(headers, self.clients)
        # Other sites use the same header names for their login tokens.
        session, parent = identity.conversation(headers) if call.generates or call.dialect.reader else (None, None)
        request = Request(
            id=request_id,
            started_at=self.wall_clock(),
            provider=self.providers.name(host, incoming.port),
            host=host,
            dialect=call.dialect.name,
            model=identity.clip(call.model),
            agent=profile.name,
            session=session,
            parent=parent,
            generates=call.generates,
            has_tools=call.has_tools,
        )
        path = incoming.path.partition("?")[0]
        # A turn on a socket has no head and is never replayed, so holding its start would gain nothing.
        pointless = self.watch_only or call.background or (websocket and self.hold is Hold.START)
        return Plan(
            request=request,
            call=call,
            profile=profile,
            limits=self._limits(request, call),
            hold=Hold.NONE if pointless else self.hold,
            websocket=websocket,
            exempt=call.mcp or any(fnmatchcase(path, glob) for glob in self.exempt_paths),
            fingerprint=lambda: hash((host, incoming.port, incoming.path, incoming.body)),
            advertised_timeout=_advertised_timeout(headers),
            signed_at=_signed_at(headers),
        )

    def timeouts_for(self, host: str, model: str | None) -> Timeouts:
        """Every matching override applies, and a later one beats an earlier one."""
        chosen = self.timeouts
        for override in self.overrides:
            if override.matches(host, model):
                chosen = chosen.under(override.timeouts)
        return chosen

    def _limits(self, request: Request, call: Call) -> Limits:
        own_watchdog = request.agent == "claude-code" and request.host == "api.anthropic.com"
        return limits.resolve(
            self.timeouts_for(request.host, request.model),
            default_idle=CLAUDE_CODE_IDLE_SECONDS if own_watchdog else limits.DEFAULT_IDLE_SECONDS,
            slow_service=call.flex or is_local(request.host) or call.dialect.name.startswith("ollama"),
            patient=call.dialect.patient,
        )


def _advertised_timeout(headers: Mapping[str, str]) -> float | None:
    values = (headers.get(name, "")[:12] for name in _ADVERTISED)
    seconds = [float(value) for value in values if value.isascii() and value.replace(".", "", 1).isdigit()]
    return min(filter(None, seconds), default=None)


def _signed_at(headers: Mapping[str, str]) -> float | None:
    if (stamp := headers.get("x-amz-date")) is None:
        return None
    try:
        return datetime.strptime(stamp, "%Y%m%dT%H%M%SZ").replace(tzinfo=UTC).timestamp()
    except ValueError:
        return -math.inf  # A signature of unknown age counts as too old to send again.
