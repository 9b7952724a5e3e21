"""Read many HTTP chunks in one step. One at a time, a flood of tiny ones would keep the loop from other streams."""

import re
from typing import Any

import h11
from h11._readers import ChunkedReader

_CHUNK_HEAD = re.compile(rb"([0-9a-fA-F]{1,6})\r\n").match
_CHUNK_END = b"\r\n"
# The readers of dialects are quickest on pieces up to this size.
_MAX_JOINED_BYTES = 16384


def whole_chunks(data: bytes) -> tuple[bytes, int]:
    """The payload of the whole chunks at the start, and where they end. The last chunk and odd ones are left to h11."""
    size, _, rest = data.partition(_CHUNK_END)
    if size == b"%x" % (len(rest) - 2) and rest[-2:] == _CHUNK_END and size != b"0":
        return rest[:-2], len(data)  # Nearly every record of a live stream is one chunk.
    payloads = []
    at = 0
    while head := _CHUNK_HEAD(data, at):
        start = head.end()
        end = start + int(head[1], 16)
        if end == start or data[end : end + 2] != _CHUNK_END:
            break
        payloads.append(data[start:end])
        at = end + 2
    return b"".join(payloads), at


class JoinedChunks(ChunkedReader):
    @property
    def between_chunks(self) -> bool:
        return not (self._bytes_in_chunk or self._bytes_to_discard or self._reading_trailer)

    def __call__(self, buf: Any) -> h11.Data | h11.EndOfMessage | None:
        if self._bytes_to_discard == _CHUNK_END and buf._data.startswith(_CHUNK_END):
            # h11 would take it together with the next chunk, and so never stand between two.
            buf.maybe_extract_at_most(len(_CHUNK_END))
            self._bytes_to_discard = b""
        if self.between_chunks:
            payload, size = whole_chunks(bytes(buf._data[:_MAX_JOINED_BYTES]))
            if size:
                buf.maybe_extract_at_most(size)
                return h11.Data(payload)
        return super().__call__(buf)
