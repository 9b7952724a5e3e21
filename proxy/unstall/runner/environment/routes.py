"""Turn the user's settings into those of a private proxy that guards the user's own gateways too."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from unstall.agents.config_files import configured_urls
from unstall.runner.environment.local_servers import FREE_PORT, Server, named_servers
from unstall.settings.model import Settings, flag_name
from unstall.settings.values import Address, Reverse

# A config file or a variable names these ports for `serve`. Two runs that took them would collide.
_PRIVATE: Mapping[str, object] = {"listen": FREE_PORT, "admin": FREE_PORT, "transparent": None, "reverse": ()}


@dataclass(frozen=True, slots=True)
class Routes:
    settings: Settings
    local: Mapping[str, Server]
    """The variables to point at reverse listeners."""
    notes: Sequence[str]
    """Local servers that only the user can route through the proxy, and how."""

    def rewritten(self, listeners: Mapping[str, Address]) -> dict[str, str]:
        return {name: server.through(listeners[server.origin]) for name, server in self.local.items()}


def plan(settings: Settings, command: Sequence[str], environ: Mapping[str, str]) -> Routes:
    changes = {name: value for name, value in _PRIVATE.items() if settings.sources.get(name) != flag_name(name)}
    settings = dataclasses.replace(settings, **changes, drain_timeout=0.0)  # type: ignore[arg-type]
    given = settings.reverse

    named = named_servers(environ, command)
    local = {name: server for name, server in named.items() if server.local and not server.is_among(given)}
    hosts = [server.address.host for server in named.values() if not server.local]
    notes = []
    for configured in configured_urls(environ, _working_folder()):
        if not (server := Server.parse(configured.expanded(environ))):
            continue
        if not server.local:
            hosts.append(server.address.host)
        elif not server.is_among(given) and not any(f"{{env:{name}}}" in configured.url for name in local):
            notes.append(_how_to_reverse(configured.source, server))

    origins = {server.origin for server in local.values()} - {listener.url for listener in given}
    settings = dataclasses.replace(
        settings,
        guard_host=tuple(dict.fromkeys([*settings.guard_host, *hosts])),
        reverse=(*given, *(Reverse(FREE_PORT, origin) for origin in sorted(origins))),
    )
    return Routes(settings, local, list(dict.fromkeys(notes)))


def _working_folder() -> Path | None:
    try:
        return Path.cwd()
    except FileNotFoundError:
        return None


def _how_to_reverse(source: str, server: Server) -> str:
    listener = Address("127.0.0.1", server.address.port % 65535 + 1)
    return (
        f"{server.origin} in {source} is not guarded, because loopback bypasses a proxy. "
        f"Add --reverse {listener}={server.origin} and put http://{listener}{server.url.path} there instead."
    )
