"""Content encodings, decoded as the bytes arrive and with a cap on how far they expand."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import brotli
import zstandard

MAX_OUTPUT_BYTES = 16 << 20
"""The most that one call returns."""
MAX_RATIO = 128
"""A body expands to at most `MAX_OUTPUT_BYTES` plus this many times its size."""
MAX_ZSTD_WINDOW_BYTES = 16 << 20
"""Twice what RFC 9659 lets an HTTP sender use."""

_STEP_BYTES = 1 << 20


class DecodeError(Exception):
    """The body is corrupt or expands too far. The message holds nothing from the wire."""


class Decoder:
    """Decodes one body. This base is the identity encoding."""

    def feed(self, data: bytes) -> bytes:
        """Return all that can be decoded so far."""
        return data


class _Capped(Decoder, ABC):
    def __init__(self) -> None:
        self._allowance = MAX_OUTPUT_BYTES
        self._failure: str | None = None

    def feed(self, data: bytes) -> bytes:
        if self._failure is None:
            try:
                return self._collect(data)
            except DecodeError as error:
                self._failure = str(error)
            except (zlib.error, brotli.error, zstandard.ZstdError):
                self._failure = "the compressed body is corrupt"
        raise DecodeError(self._failure)

    def _collect(self, data: bytes) -> bytes:
        self._allowance += MAX_RATIO * len(data)
        limit = min(self._allowance, MAX_OUTPUT_BYTES)
        pieces, size = [], 0
        for piece in self._expand(data):
            size += len(piece)
            if size > limit:
                raise DecodeError("the compressed body expands too far")
            pieces.append(piece)
        self._allowance -= size
        return b"".join(pieces)

    @abstractmethod
    def _expand(self, data: bytes) -> Iterator[bytes]:
        """Decode `data` in pieces that are small beside the cap."""


def _slices(data: bytes, size: int) -> Iterator[bytes]:
    return (data[start : start + size] for start in range(0, len(data), size))


class _Gzip(_Capped):
    def __init__(self) -> None:
        super().__init__()
        self._window_bits = 16 + zlib.MAX_WBITS
        self._member = zlib.decompressobj(self._window_bits)

    def _expand(self, data: bytes) -> Iterator[bytes]:
        for piece in _slices(data, 2048):  # Deflate expands at most 1032 times.
            while piece:
                if self._member.eof:
                    piece = piece.lstrip(b"\0")  # Padding may follow a member.
                    if not piece:
                        break
                    self._member = zlib.decompressobj(self._window_bits)
                yield self._member.decompress(piece)
                piece = self._member.unused_data


class _Deflate(_Gzip):
    """Servers disagree on whether "deflate" has zlib's header, so the first two bytes decide."""

    _head: bytes | None = b""

    def _expand(self, data: bytes) -> Iterator[bytes]:
        if self._head is not None:
            data = self._head = self._head + data
            if len(data) < 2:
                return
            wrapped = data[0] & 0x8F == 8 and int.from_bytes(data[:2]) % 31 == 0
            self._window_bits = zlib.MAX_WBITS if wrapped else -zlib.MAX_WBITS
            self._member = zlib.decompressobj(self._window_bits)
            self._head = None
        yield from super()._expand(data)


class _Brotli(_Capped):
    def __init__(self) -> None:
        super().__init__()
        self._stream = brotli.Decompressor()

    def _expand(self, data: bytes) -> Iterator[bytes]:
        # Output can be left over even when all input is used, so ask until none comes.
        while piece := self._stream.process(data, output_buffer_limit=_STEP_BYTES):
            yield piece
            data = b""


class _Zstd(_Capped):
    def __init__(self) -> None:
        super().__init__()
        decompressor = zstandard.ZstdDecompressor(max_window_size=MAX_ZSTD_WINDOW_BYTES)
        self._stream = decompressor.decompressobj(write_size=16384, read_across_frames=True)

    def _expand(self, data: bytes) -> Iterator[bytes]:
        # The library takes no output limit. Four bytes make at most 128 KiB, so a slice makes at most 4 MiB.
        return map(self._stream.decompress, _slices(data, 128))


_DECODERS: dict[str, Callable[[], Decoder]] = {
    "": Decoder,
    "identity": Decoder,
    "gzip": _Gzip,
    "x-gzip": _Gzip,
    "deflate": _Deflate,
    "br": _Brotli,
    "zstd": _Zstd,
}


def decoder_for(content_encoding: str) -> Decoder | None:
    """A new decoder for this Content-Encoding, or None if it is unknown."""
    make = _DECODERS.get(content_encoding.strip().lower())
    return make() if make else None
