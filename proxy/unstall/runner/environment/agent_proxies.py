"""A proxy that an agent's own settings name. It may be that agent's only way out, and ours must not hide it."""

import dataclasses
from collections.abc import Iterable, Mapping

from unstall.agents.base import Configured, OwnSettings
from unstall.settings.model import Settings

_SPELLINGS = ("https_proxy", "HTTPS_PROXY")


@dataclasses.dataclass(frozen=True, slots=True)
class UnusedProxy:
    """One that is not our upstream, as nothing says that the command is its agent."""

    source: str

    @property
    def note(self) -> str:
        return f"{self.source} names a proxy that unstall is not using; to guard its agent, give --upstream-proxy."

    def leave_room(self, changes: dict[str, str]) -> None:
        """Claude Code and Python prefer this spelling to their settings' HTTPS_PROXY. Without it they work as alone."""
        del changes["https_proxy"]


def unused(others: Iterable[OwnSettings], settings: Settings, environ: Mapping[str, str]) -> UnusedProxy | None:
    if settings.upstream_proxy or any(environ.get(name) for name in _SPELLINGS):
        return None
    for own in others:
        if proxy := named_in(own):
            return UnusedProxy(proxy.source)
    return None


def named_in(own: OwnSettings) -> Configured | None:
    named = (own.variables.get(name) for name in _SPELLINGS)
    return next((each for each in named if each and each.value.strip()), None)
