"""opencode 2 leaves its requests to a shared background service.

A service that was running before us goes round the proxy. One that starts under us keeps our address after we have
gone, and every later opencode then hangs on it, with or without unstall.
"""

import asyncio
import logging
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from unstall.runner.process.descendants import Descendants

log = logging.getLogger(__name__)

STANDALONE = "--standalone"
_VERSION_SECONDS = 20
_CONVERSING = ("run", "mini")
_OTHER_SUBCOMMANDS = re.compile(
    "acp|api|attach|auth|debug|mcp|models|pair|plugin|reload|serve|service|session|stats|uninstall|update|upgrade|web"
)
# With one of these the user has chosen a server, or no conversation follows.
_DECIDED = {STANDALONE, "--no-standalone", "--server", "--attach", "--help", "-h", "--version", "-v"}


def with_standalone(command: Sequence[str]) -> list[str] | None:
    """The command for opencode 2, if this is opencode about to hold a conversation."""
    program, *words = command
    if Path(program).name != "opencode" or _DECIDED & {word.partition("=")[0] for word in words}:
        return None
    if words and words[0] in _CONVERSING:
        return [program, words[0], STANDALONE, *words[1:]]
    return None if any(map(_OTHER_SUBCOMMANDS.fullmatch, words)) else [program, STANDALONE, *words]


def private_command(command: Sequence[str]) -> asyncio.Future[Sequence[str]]:
    """Starts at once, in a thread, so that asking for the version overlaps our own start-up."""
    loop = asyncio.get_running_loop()
    if changed := with_standalone(command):
        return loop.run_in_executor(None, lambda: changed if _has_service(command[0]) else command)
    unchanged: asyncio.Future[Sequence[str]] = loop.create_future()
    unchanged.set_result(command)
    return unchanged


def _has_service(program: str) -> bool:
    """Version 1 refuses the flag."""
    try:
        asked = subprocess.run(
            [program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=_VERSION_SECONDS
        )
    except FileNotFoundError:
        return False
    except (OSError, subprocess.TimeoutExpired) as error:
        log.warning("cannot learn opencode's version (%s); version 2 needs %s", error, STANDALONE)
        return False
    version = re.search(rb"(\d+)\.\d+\.\d+", asked.stdout)
    return bool(version and int(version[1]) >= 2)


async def end_service(proxy_url: str) -> bool:
    """End a service that depends on this proxy, and no other. The next opencode starts a new one."""
    import psutil

    services, found = Descendants(), False
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if {"serve", "--service"} <= set(process.cmdline()) and process.environ().get("HTTPS_PROXY") == proxy_url:
                services.note(process.pid)
                found = True
    await services.end()
    return found
