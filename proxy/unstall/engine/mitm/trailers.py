"""Trailers on HTTP/1, for which mitmproxy raises NotImplementedError when it reads them and asserts when it sends."""

from collections.abc import Callable
from typing import Any

import h11
from mitmproxy import http
from mitmproxy.proxy import commands
from mitmproxy.proxy.layer import CommandGenerator

_LAST_CHUNK = b"0\r\n\r\n"


class _TrailerReader:
    def __init__(self, reader: Any, message: http.Message) -> None:
        self.reader = reader
        self.read_eof: Callable[[], object] = reader.read_eof
        self._message = message

    def __call__(self, buffer: object) -> object:
        event = self.reader(buffer)
        if type(event) is not h11.EndOfMessage or not event.headers:
            return event
        self._message.trailers = http.Headers(event.headers.raw_items())
        return h11.EndOfMessage()


def keep(endpoint: Any, message: http.Message | None) -> None:
    """Have the endpoint put the trailers of the body that it is reading on `message`."""
    if message and not isinstance(endpoint.body_reader, _TrailerReader):
        endpoint.body_reader = _TrailerReader(endpoint.body_reader, message)


def append(ending: CommandGenerator[None], trailers: http.Headers | None) -> CommandGenerator[None]:
    """Put them in the commands that end a body."""
    for command in ending:
        if trailers and isinstance(command, commands.SendData) and command.data == _LAST_CHUNK:
            command.data = b"0\r\n%b\r\n" % bytes(trailers)
        yield command
