"""The variables that send a program through the proxy."""

import ipaddress
import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import quote

from unstall.ca.variables import CA_VARIABLES
from unstall.guard.policy.providers import KNOWN_HOSTS
from unstall.settings.gateways import gateway_hosts, is_loopback
from unstall.settings.model import Settings
from unstall.settings.values import Address

PROXY_VARIABLES = ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy")
NO_PROXY_VARIABLES = ("NO_PROXY", "no_proxy")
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
        **dict.fromkeys(NO_PROXY_VARIABLES, _no_proxy(guarded, environ)),
        "NODE_USE_ENV_PROXY": "1",
        **dict.fromkeys(CA_VARIABLES, str(bundle)),
    }


def _no_proxy(guarded: Collection[str], environ: Mapping[str, str]) -> str:
    """The user's list, less what would let a guarded host go round us. The proxy itself still honours all of it."""
    theirs = " ".join(environ.get(name, "") for name in NO_PROXY_VARIABLES).replace(",", " ").split()
    kept = [entry for entry in theirs if not any(_may_cover(entry, glob) for glob in guarded)]
    return ",".join(dict.fromkeys([*LOOPBACK_NAMES, *kept]))


def _may_cover(entry: str, glob: str) -> bool:
    """Whether some client could read this NO_PROXY entry as naming a host that matches the glob."""
    host = re.sub(r"^\w+://", "", entry.lower())
    if with_port := re.fullmatch(r"\[(.*)\](?::\d+)?|([^:]*):\d+", host):
        host = with_port[1] or with_port[2] or ""
    try:
        network = ipaddress.ip_network(host, strict=False)
    except ValueError:
        return _suffix_may_cover(host.lstrip("*.").rstrip("."), glob)
    try:
        return ipaddress.ip_address(glob) in network
    except ValueError:
        return fnmatchcase(str(network.network_address), glob)


def _suffix_may_cover(suffix: str, glob: str) -> bool:
    # Some clients compare the ends of the names with no regard for dots.
    if glob.endswith(suffix) or fnmatchcase(suffix, glob) or fnmatchcase(glob, suffix):
        return True
    _, star, tail = glob.rpartition("*")
    return bool(star) and suffix.endswith(tail)
