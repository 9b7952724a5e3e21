"""An HTTP proxy that leads every name to the fake provider, so that it can stand in for a host on the internet."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from unstall.rehearsal.provider import Provider


@asynccontextmanager
async def forwarding(provider: Provider) -> AsyncIterator[str]:
    """Gives its URL."""

    async def tunnel(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await reader.readuntil(b"\r\n\r\n")
        from_provider, to_provider = await asyncio.open_connection(provider.host, provider.port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(_copy(reader, to_provider), _copy(from_provider, writer))

    server = await asyncio.start_server(tunnel, "127.0.0.1", 0)
    try:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
    except ConnectionResetError:
        writer.transport.abort()
    finally:
        writer.close()
