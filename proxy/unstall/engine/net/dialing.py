"""Open upstream connections, racing each host's addresses as curl and browsers do (RFC 8305)."""

import asyncio
import socket

import aiohappyeyeballs

from unstall.engine.net import descriptors, resolver
from unstall.engine.net.pacing import Pacer

_HEAD_START_SECONDS = 0.25


async def dial(host: str, port: int) -> socket.socket:
    """Raises OSError."""
    try:
        addresses = await resolver.resolve(host, port)
        # asyncio's own race hangs under eager tasks on Python 3.13.0.
        return await aiohappyeyeballs.start_connection(
            addresses,
            happy_eyeballs_delay=_HEAD_START_SECONDS,
            socket_factory=lambda address: descriptors.upstream_socket(address[0]),
        )
    except OSError:
        # A resolver that cannot open a file reports that the name does not exist.
        if descriptors.are_exhausted():
            raise OSError(descriptors.EXHAUSTED) from None
        raise


def is_ours(error: str) -> bool:
    """Whether a connection failed through no fault of the provider. mitmproxy keeps only an error's text."""
    return descriptors.EXHAUSTED in error or resolver.NO_THREAD in error


async def open_connection(
    pacer: Pacer, host: str, port: int, *, local_addr: tuple[str, int] | None = None
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    await pacer.enter()
    if local_addr:
        return await asyncio.open_connection(host, port, local_addr=local_addr)
    return await asyncio.open_connection(sock=await dial(host, port))
