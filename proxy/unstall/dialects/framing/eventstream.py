"""AWS's binary event stream: two lengths, their checksum, headers, a payload and the checksum of it all."""

import struct
from abc import abstractmethod
from zlib import crc32

from unstall.dialects.base import Event
from unstall.dialects.framing.framer import Framer, check_size
from unstall.dialects.framing.payload import WHITESPACE, Scanner, Unreadable, require_json_start, skip

_PRELUDE = struct.Struct(">III")
_CHECKSUM_BYTES = 4
_MAX_HEADER_BYTES = 128 << 10
_BYTES, _STRING = 6, 7
_FIXED_VALUE_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


def encode(headers: dict[str, str], payload: bytes) -> bytes:
    block = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name.encode(), _STRING, len(value)) + value.encode()
        for name, value in headers.items()
    )
    return frame(block, payload)


def frame(block: bytes, payload: bytes) -> bytes:
    """A frame around a block of encoded headers and a payload."""
    lengths = struct.pack(">II", _PRELUDE.size + len(block) + len(payload) + _CHECKSUM_BYTES, len(block))
    checked = lengths + crc32(lengths).to_bytes(4) + block + payload
    return checked + crc32(checked).to_bytes(4)


class EventStreamReader(Framer):
    _bare_json: Scanner | None = None

    @abstractmethod
    def on_frame(self, raw: bytes, headers: dict[str, str], payload: bytes) -> Event:
        """Say what one frame means."""

    def _next(self) -> Event | None:
        if self._buffer[0] > 1:  # The length of a frame within the size limit starts with 0 or 1.
            return self._next_text()
        if len(self._buffer) < _PRELUDE.size:
            return None
        size, header_size, checksum = _PRELUDE.unpack_from(self._buffer)
        payload_start = _PRELUDE.size + header_size
        sizes_fit = header_size <= _MAX_HEADER_BYTES and payload_start + _CHECKSUM_BYTES <= size
        if checksum != crc32(self._buffer[:8]) or not sizes_fit:
            raise Unreadable("a frame's prelude is corrupt")
        check_size(size)
        if len(self._buffer) < size:
            return None
        raw = self._raw(size)
        if crc32(raw[:-_CHECKSUM_BYTES]) != int.from_bytes(raw[-_CHECKSUM_BYTES:]):
            raise Unreadable("a frame's checksum is wrong")
        return self.on_frame(raw, _headers(raw[_PRELUDE.size : payload_start]), raw[payload_start:-_CHECKSUM_BYTES])

    def _next_text(self) -> Event | None:
        if not self._bare_json:
            start = self._cursor = skip(WHITESPACE, self._buffer, self._cursor)
            if start == len(self._buffer):
                return None
            if self._buffer[start] != ord("{"):
                raise Unreadable("the body is not a binary event stream")
            self._bare_json = Scanner(start)
        start, end = self._bare_json.start, self._bare_json.find_end(self._buffer)
        if end is None:
            return None
        self._bare_json = None
        return self._bare_document(start, end)

    def _last(self) -> Event | None:
        if self._bare_json:
            require_json_start(self._buffer, self._bare_json.start)
        return None


def _headers(block: bytes) -> dict[str, str]:
    """The headers whose values are strings."""
    headers, position = {}, 0
    while position < len(block):
        name_end = position + 1 + block[position]
        kind = block[name_end] if name_end < len(block) else -1
        start = name_end + 1
        if kind in (_BYTES, _STRING):
            start += 2
            size = int.from_bytes(block[start - 2 : start])
        else:
            size = _FIXED_VALUE_SIZES.get(kind, len(block))
        if start + size > len(block):
            raise Unreadable("a frame's headers are corrupt")
        if kind == _STRING:
            headers[block[position + 1 : name_end].decode("latin-1")] = block[start : start + size].decode("latin-1")
        position = start + size
    return headers
