import gzip
import random
import tracemalloc
import zlib
from functools import partial

import brotli
import pytest
import zstandard

from tests.dialects.reading import bytewise
from tests.dialects.streams import STREAMS
from unstall.dialects.framing.encoding import MAX_OUTPUT_BYTES, DecodeError, decoder_for

MIB = 1 << 20


def zlib_flusher(window_bits):
    stream = zlib.compressobj(wbits=window_bits)
    return lambda piece: stream.compress(piece) + stream.flush(zlib.Z_SYNC_FLUSH)


def brotli_flusher():
    stream = brotli.Compressor(quality=4)
    return lambda piece: stream.process(piece) + stream.flush()


def zstd_flusher():
    stream = zstandard.ZstdCompressor().compressobj()
    return lambda piece: stream.compress(piece) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)


every_encoding = pytest.mark.parametrize(
    ("encoding", "flusher"),
    [
        ("gzip", partial(zlib_flusher, 31)),
        ("deflate", partial(zlib_flusher, 15)),
        ("deflate", partial(zlib_flusher, -15)),
        ("br", brotli_flusher),
        ("zstd", zstd_flusher),
    ],
    ids=["gzip", "zlib", "raw", "br", "zstd"],
)


@every_encoding
@pytest.mark.parametrize("cut", [lambda piece: [piece], bytewise], ids=["whole", "bytewise"])
def test_what_the_server_flushed_comes_out_at_once(encoding, flusher, cut):
    decoder, flush = decoder_for(encoding), flusher()
    for event in [*STREAMS["chat"].events, b"a" * (3 * MIB + 1), random.Random(1).randbytes(9000), b"end"]:
        assert b"".join(map(decoder.feed, [b"", *cut(flush(event))])) == event


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        (" GZip", gzip.compress(b"one") + b"\0\0" + gzip.compress(b"two") + b"\0"),
        ("deflate", zlib.compress(b"onetwo")),
        ("br", brotli.compress(b"onetwo")),
        ("zstd", zstandard.compress(b"one") + zstandard.compress(b"two")),
        ("identity", b"onetwo"),
        ("", b"onetwo"),
    ],
    ids=range(6),
)
def test_a_whole_body_decodes_across_members(encoding, body):
    for pieces in ([body], bytewise(body)):
        assert b"".join(map(decoder_for(encoding).feed, [*pieces, b""])) == b"onetwo"


@pytest.mark.parametrize("encoding", ["compress", "gzip, br"])
def test_an_unknown_encoding_has_no_decoder(encoding):
    assert decoder_for(encoding) is None


@every_encoding
def test_corrupt_input_raises_from_then_on(encoding, flusher):
    decoder = decoder_for(encoding)
    for piece in (b"\xff" * 64, flusher()(b"fine")):
        with pytest.raises(DecodeError, match="corrupt"):
            decoder.feed(piece)


@every_encoding
def test_a_bomb_is_stopped_near_the_cap(encoding, flusher):
    flush, decoder = flusher(), decoder_for(encoding)
    bomb = b"".join(flush(bytes(16 * MIB)) for _ in range(8))
    tracemalloc.start()
    try:
        with pytest.raises(DecodeError, match="expands"):
            decoder.feed(bomb)
        assert tracemalloc.get_traced_memory()[1] < 2 * MAX_OUTPUT_BYTES
    finally:
        tracemalloc.stop()


@every_encoding
def test_a_slow_bomb_is_stopped(encoding, flusher):
    flush, decoder = flusher(), decoder_for(encoding)
    with pytest.raises(DecodeError, match="expands"):
        all(decoder.feed(flush(bytes(MIB))) for _ in range(64))


@every_encoding
def test_a_long_ordinary_body_is_not_stopped(encoding, flusher):
    flush, decoder, chance = flusher(), decoder_for(encoding), random.Random(1)
    for _ in range(24):
        piece = chance.randbytes(MIB // 32).ljust(MIB)
        assert decoder.feed(flush(piece)) == piece


@pytest.mark.parametrize(("window_log", "accepted"), [(23, True), (27, False)])
def test_a_zstd_window_is_bounded(window_log, accepted):
    frame = b"\x28\xb5\x2f\xfd\x00" + bytes([(window_log - 10) << 3]) + b"\x09\x00\x00a"
    if accepted:
        assert decoder_for("zstd").feed(frame) == b"a"
    else:
        with pytest.raises(DecodeError):
            decoder_for("zstd").feed(frame)
