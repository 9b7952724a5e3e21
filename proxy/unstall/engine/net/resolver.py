"""Look up names so that one whose resolver hangs holds up nothing else.

asyncio runs `getaddrinfo` on its default pool of a few threads, which all other names and the admin API share, and
which the process waits for when it exits. Here each name gets one thread, however many requests wait for it.
"""

import asyncio
import socket
import threading
from concurrent.futures import Future
from typing import Any

type Found = tuple[Any, ...]
"""One entry of `socket.getaddrinfo`."""

NO_THREAD = "unstall cannot start a thread to look up the name; raise its limit on processes"

_under_way: dict[tuple[str, int], Future[list[Found]]] = {}


async def resolve(host: str, port: int) -> list[Found]:
    """Raises OSError."""
    try:
        return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except UnicodeError:
        raise OSError("the host name is not valid") from None
    except socket.gaierror:
        lookup = _under_way.get((host, port)) or _start(host, port)
    return await asyncio.wrap_future(lookup)


def _start(host: str, port: int) -> Future[list[Found]]:
    lookup: Future[list[Found]] = Future()
    # A running future cannot be cancelled, so a request that gives up leaves it to the others.
    lookup.set_running_or_notify_cancel()
    _under_way[host, port] = lookup
    try:
        threading.Thread(target=_look_up, args=(host, port, lookup), name="resolver", daemon=True).start()
    except RuntimeError:
        del _under_way[host, port]
        raise OSError(NO_THREAD) from None
    return lookup


def _look_up(host: str, port: int, lookup: Future[list[Found]]) -> None:
    try:
        found: list[Found] = list(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except OSError as error:
        del _under_way[host, port]
        lookup.set_exception(error)
    else:
        del _under_way[host, port]
        lookup.set_result(found)
