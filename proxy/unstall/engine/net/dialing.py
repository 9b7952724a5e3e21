"""Open upstream connections: a few at a time, and racing each host's addresses as curl and browsers do.

mitmproxy tries the addresses in turn, so one that is silent, such as broken IPv6, would use up the connect limit every
time. asyncio's own race hangs under eager tasks on Python 3.13.0.
"""

import asyncio
import socket
from functools import partial
from types import SimpleNamespace
from typing import Any

import aiohappyeyeballs
from mitmproxy.proxy import server

from unstall.engine.net.pacing import Pacer

_HEAD_START_SECONDS = 0.25


async def _open_connection(
    pacer: Pacer, host: str, port: int, *, local_addr: tuple[str, int] | None = None
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    await pacer.enter()
    if local_addr:
        return await asyncio.open_connection(host, port, local_addr=local_addr)
    try:
        addresses = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise OSError("the host name is not valid") from None
    sock = await aiohappyeyeballs.start_connection(addresses, happy_eyeballs_delay=_HEAD_START_SECONDS)
    return await asyncio.open_connection(sock=sock)


def install() -> None:
    """mitmproxy has no hook for this, so its connection module gets an `asyncio` with one function replaced."""
    module: Any = server
    open_connection = partial(_open_connection, Pacer())
    module.asyncio = SimpleNamespace(**{**vars(asyncio), "open_connection": open_connection})
