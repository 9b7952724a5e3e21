"""A lean HTTP/1.1 client, so that one core can read a thousand streams and see exactly how each one ends."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from bench.peers import Peer


def chat_request(**more: object) -> bytes:
    request = {"model": "rehearsal", "stream": True, "messages": [{"role": "user", "content": "Say hello."}]}
    return json.dumps(request | more).encode()


def chunk(text: str) -> bytes:
    """A Chat Completions event, of 150 bytes when the text has 19."""
    head = '{"id":"chatcmpl-1","object":"chat.completion.chunk","created":1,"model":"m","choices":[{"index":0'
    return f'data: {head},"delta":{{"content":"{text}"}}}}]}}\n\n'.encode()


FINISH = b'data: {"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'


@dataclass
class Received:
    status: int | None = None
    body: bytearray = field(default_factory=bytearray)
    whole: bool = False
    """The body ended as HTTP says it must."""
    ended_at: float = 0.0

    def has_events_of(self, body: bytes) -> bool:
        """Heartbeats and fillers aside."""
        return _event_lines(bytes(self.body)) == _event_lines(body)


def _event_lines(body: bytes) -> list[bytes]:
    return [line for line in body.split(b"\n") if line[:1] not in (b"", b":")]


class HttpConnection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def post(self, body: bytes, name: object = 0, on_chunk: Callable[[bytes], None] | None = None) -> Received:
        """`name` reaches the provider and unstall's log as the conversation's id. `on_chunk` takes the body."""
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nx-session-id: {name}\r\n"
        self._writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        answer = Received()
        try:
            await self._read(answer, on_chunk or answer.body.extend)
        except (asyncio.IncompleteReadError, OSError):
            answer.whole = False
        answer.ended_at = time.time()
        return answer

    async def _read(self, answer: Received, take: Callable[[bytes], None]) -> None:
        head = (await self._reader.readuntil(b"\r\n\r\n")).lower()
        answer.status = int(head[9:12])
        if b"transfer-encoding: chunked" in head:
            while size := int(await self._reader.readuntil(b"\r\n"), 16):
                take((await self._reader.readexactly(size + 2))[:-2])
            await self._reader.readexactly(2)
        else:
            take(await self._reader.readexactly(int(head.partition(b"content-length:")[2].split()[0])))
        answer.whole = True


@asynccontextmanager
async def connected(peer: Peer) -> AsyncIterator[HttpConnection]:
    reader, writer = await asyncio.open_connection("127.0.0.1", peer.port)
    try:
        if peer.tunnels:
            writer.write(f"CONNECT {peer.host}:{peer.provider.port} HTTP/1.1\r\n\r\n".encode())
            await reader.readuntil(b"\r\n\r\n")
        await writer.start_tls(peer.context, server_hostname=peer.host)
        yield HttpConnection(reader, writer)
    finally:
        writer.transport.abort()


async def post(
    peer: Peer, body: bytes, name: object = 0, *, after: float = 0.0, on_chunk: Callable[[bytes], None] | None = None
) -> Received:
    await asyncio.sleep(after)
    async with connected(peer) as connection:
        return await connection.post(body, name, on_chunk)


async def admin_text(peer: Peer, route: str) -> str:
    reader, writer = await asyncio.open_connection("127.0.0.1", peer.admin_port)
    writer.write(f"GET {route} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n".encode())
    text = (await reader.read()).partition(b"\r\n\r\n")[2].decode()
    writer.close()
    return text


async def metrics(peer: Peer) -> dict[tuple[str, ...], float]:
    """unstall's samples that are not zero, by name and the values of all labels but the provider."""
    text = await admin_text(peer, "/metrics")
    return {
        (sample.name, *(value for label, value in sample.labels.items() if label != "provider")): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.value
    }
