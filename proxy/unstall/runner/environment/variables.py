"""The variables that send a program through the proxy."""

from collections.abc import Collection, Mapping
from pathlib import Path
from urllib.parse import quote

from unstall import no_proxy
from unstall.agents.base import PROXY_VARIABLES
from unstall.ca import variables as ca_variables
from unstall.guard.policy.providers import KNOWN_HOSTS
from unstall.settings.gateways import gateway_hosts, is_loopback
from unstall.settings.model import Settings
from unstall.settings.values import Address

# Literal names, because Bun matches neither 127.* nor a CIDR range.
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


def proxy_variables(settings: Settings, proxy: Address, bundle: Path, environ: Mapping[str, str]) -> dict[str, str]:
    login = f"unstall:{quote(settings.token, safe='')}@" if settings.token else ""
    guarded = [
        *(glob for globs in KNOWN_HOSTS.values() for glob in globs),
        *(host for host in gateway_hosts(environ) if not is_loopback(host)),
        *settings.guard_host,
    ]
    return {
        **dict.fromkeys(PROXY_VARIABLES, f"http://{login}{proxy.reachable}"),
        **dict.fromkeys(no_proxy.VARIABLES, _no_proxy(guarded, environ)),
        "NODE_USE_ENV_PROXY": "1",
        **dict.fromkeys(ca_variables.needed(settings, environ), str(bundle)),
    }


def _no_proxy(guarded: Collection[str], environ: Mapping[str, str]) -> str:
    """The user's list, less what would let a guarded host go round us. The proxy itself still honours all of it."""
    kept = [each.text for each in no_proxy.exemptions(environ) if not any(map(each.may_cover, guarded))]
    return ",".join(dict.fromkeys([*LOOPBACK_NAMES, *kept]))
