"""Checks of the environment. A proxy's URL can hold a password, so only hosts and ports are shown."""

import os
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from urllib.parse import urlsplit

from unstall import no_proxy
from unstall.admin.registry import Registration
from unstall.ca import home as layout
from unstall.ca.roots import from_pem
from unstall.ca.variables import CA_VARIABLES, needed
from unstall.doctor.finding import Finding, Level
from unstall.runner.environment.inherited import UNDO_VARIABLE
from unstall.runner.environment.variables import LOOPBACK_NAMES, proxy_variables
from unstall.runner.nesting import OUTER_VARIABLE
from unstall.settings import values
from unstall.settings.model import SPECS, Settings, variable_name
from unstall.settings.values import Address

CHECK = "variables"
_EXPORT = 'run eval "$(unstall env)"'


def check_variables(
    settings: Settings, environ: Mapping[str, str], running: Sequence[Registration]
) -> Iterator[Finding]:
    yield from _misspelt(environ)
    upper = environ.get("HTTPS_PROXY")
    lower = environ.get("https_proxy")
    if upper and lower and upper != lower:
        message = "HTTPS_PROXY and https_proxy differ, and clients disagree on which one wins"
        yield Finding(CHECK, Level.WARN, message, "give both the same value")
    if environ.get("NODE_TLS_REJECT_UNAUTHORIZED") == "0":
        message = "NODE_TLS_REJECT_UNAUTHORIZED=0 makes Node trust every certificate"
        yield Finding(CHECK, Level.WARN, message, "unset it; unstall needs only NODE_EXTRA_CA_CERTS")
    for name in CA_VARIABLES:
        if (file := environ.get(name)) and not (os.path.isfile(file) and os.access(file, os.R_OK)):
            yield Finding(CHECK, Level.FAIL, f"{name} names {file}, which cannot be read", f"unset it, or {_EXPORT}")

    if not (url := lower or upper):
        yield Finding(CHECK, Level.OK, "no proxy is set here; `unstall run` sets what its command needs")
    elif not (proxy := _address(url)):
        fix = "give --upstream-proxy an http:// or https:// proxy, or unset it"
        yield Finding(CHECK, Level.FAIL, "HTTPS_PROXY is not an HTTP proxy's URL, so unstall cannot chain to it", fix)
    elif str(proxy) in (entry.proxy for entry in running):
        yield from list(_through_us(settings, environ, proxy)) or [
            Finding(CHECK, Level.OK, f"this shell's programs go through unstall at {proxy}")
        ]
    elif proxy == settings.listen.reachable:
        message = f"HTTPS_PROXY names {proxy}, but no proxy of this home runs there"
        yield Finding(CHECK, Level.FAIL, message, "start `unstall serve`, or unset the proxy variables")
    else:
        yield Finding(CHECK, Level.OK, f"unstall will connect through your proxy at {proxy}")


def _address(url: str) -> Address | None:
    try:
        parts = urlsplit(values.proxy_url(url))
    except ValueError:
        return None
    host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname or ""
    return Address(host, parts.port or (443 if parts.scheme == "https" else 80))


def _misspelt(environ: Mapping[str, str]) -> Iterator[Finding]:
    known = [*map(variable_name, SPECS), "UNSTALL_CONFIG", UNDO_VARIABLE, OUTER_VARIABLE]
    for name in environ:
        if name.startswith("UNSTALL_") and name not in known and (close := get_close_matches(name, known, 1, 0.85)):
            yield Finding(CHECK, Level.WARN, f"{name} is not a setting", f"rename it to {close[0]}")


def _through_us(settings: Settings, environ: Mapping[str, str], proxy: Address) -> Iterator[Finding]:
    ours = from_pem(_read(settings.ca_cert or settings.home / layout.CERT))
    trusting = {name for name in CA_VARIABLES if environ.get(name) and ours & from_pem(_read(Path(environ[name])))}
    if others := [name for name in needed(settings, environ) if name not in trusting]:
        level = Level.WARN if trusting else Level.FAIL
        yield Finding(CHECK, level, f"unstall's CA is missing from {', '.join(others)}", _EXPORT)
    if environ.get("NODE_USE_ENV_PROXY") != "1":
        yield Finding(CHECK, Level.WARN, "without NODE_USE_ENV_PROXY=1, Node's fetch goes round the proxy", _EXPORT)

    exempt = [each.text for each in no_proxy.exemptions(environ)]
    harmless = proxy_variables(settings, proxy, Path(), environ)["NO_PROXY"].split(",")
    if harmful := [entry for entry in dict.fromkeys(exempt) if entry not in harmless]:
        yield Finding(
            CHECK, Level.WARN, f"NO_PROXY lets guarded hosts go round the proxy: {', '.join(harmful)}", _EXPORT
        )
    if not set(LOOPBACK_NAMES[:2]) <= set(exempt):
        yield Finding(CHECK, Level.WARN, "NO_PROXY lacks localhost or 127.0.0.1, so local calls are proxied", _EXPORT)


def _read(file: Path) -> bytes:
    """A file that cannot be read trusts nobody, and has a finding of its own."""
    return file.read_bytes() if os.path.isfile(file) and os.access(file, os.R_OK) else b""
