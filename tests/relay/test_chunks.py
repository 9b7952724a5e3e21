"""Joined chunks hold what h11 reads one by one, in far fewer steps."""

import h11
import pytest
from h11._readers import ChunkedReader
from h11._receivebuffer import ReceiveBuffer

from unstall.engine.mitm.chunks import JoinedChunks

ODD_BODY = b"2\r\nab\r\nA\r\n\r\n01\r\n3456\r\n1;name=value\r\nc\r\n01\r\nd\r\n0\r\nx-sum: 1\r\n\r\n"


def read(reader, *pieces):
    buffer, events = ReceiveBuffer(), []
    for piece in pieces:
        buffer += piece
        while not (events and isinstance(events[-1], h11.EndOfMessage)) and (event := reader(buffer)):
            events.append(event)
    return events


def meaning(events):
    return b"".join(event.data for event in events[:-1]), events[-1]


def test_a_body_reads_the_same_wherever_it_is_split():
    expected = meaning(read(ChunkedReader(), ODD_BODY))
    assert expected[0] == b"ab\r\n01\r\n3456cd"
    for at in range(len(ODD_BODY)):
        assert meaning(read(JoinedChunks(), ODD_BODY[:at], ODD_BODY[at:])) == expected


def test_a_flood_takes_few_steps_also_after_a_split_inside_a_chunk():
    flood = b"3\r\n:\n\n\r\n" * 1000
    for at in range(8):
        assert len(read(JoinedChunks(), flood[:at], flood[at:])) <= 3


def test_a_chunk_that_is_longer_than_it_says_is_still_an_error():
    with pytest.raises(h11.ProtocolError):
        read(JoinedChunks(), b"1\r\na\r\n1\r\nbcd\r\n")
