"""The lines that `unstall env` prints."""

import re
from collections.abc import Mapping

from unstall.ca import authority
from unstall.errors import SetupError
from unstall.runner.environment import inherited
from unstall.runner.environment.variables import proxy_variables
from unstall.settings import values
from unstall.settings.model import Settings, flag_name, variable_name
from unstall.settings.parse import parse_value


def exports(settings: Settings, environ: Mapping[str, str]) -> str:
    """Text for sh and for fish, which has an `export` too. It comes out the same in a shell where it is in force."""
    if not settings.listen.port:
        raise SetupError(f"--listen {settings.listen} names no port; give the address that `unstall serve` printed")
    theirs = dict(environ)
    inherited.undo(theirs)
    changes = proxy_variables(settings, settings.listen, authority.ensure(settings, theirs).bundle, theirs)
    if upstream := _upstream_proxy(settings, theirs, ours=changes["HTTPS_PROXY"]):
        changes[variable_name("upstream_proxy")] = upstream
    return "".join(f"export {name}={quoted(value)};\n" for name, value in inherited.undoable(changes, theirs).items())


def _upstream_proxy(settings: Settings, theirs: Mapping[str, str], ours: str) -> str | None:
    """The user's own proxy, which a later `unstall serve` would otherwise lose with the HTTPS_PROXY that we replace."""
    source, variable = settings.sources.get("upstream_proxy"), variable_name("upstream_proxy")
    if source == flag_name("upstream_proxy"):
        return settings.upstream_proxy
    if source and (source != variable or variable in theirs):
        return None
    proxy = theirs.get("https_proxy") or theirs.get("HTTPS_PROXY")
    # Checked now, or every unstall command in that shell would refuse the variable.
    return parse_value(values.proxy_url, proxy, "HTTPS_PROXY") if proxy and proxy != ours else None


def quoted(value: str) -> str:
    """Inside single quotes the two shells differ only over the backslash, so it goes outside, like the quote."""
    return "'" + re.sub(r"['\\]", lambda match: f"'\\{match[0]}'", value) + "'"
