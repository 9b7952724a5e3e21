"""WebSocket turns that wait for their client, and turns that the server starts."""

import pytest

from tests.dialects.streams import encode
from unstall.dialects.base import Role
from unstall.dialects.classify import classify_server_turn, classify_turn

CREATED = encode({"type": "response.created", "stream_id": "s", "response": {"id": "resp_1", "model": "m"}})


def begin(**fields):
    call, _ = classify_turn(encode({"type": "response.create", **fields}))
    reader = call.dialect.reader()
    reader.feed(CREATED)
    return reader


def called(call_id, **fields):
    item = {"type": "function_call", "call_id": call_id, **fields}
    return encode({"type": "response.output_item.done", "item": item})


def result(call_id, response_id="resp_1"):
    return encode({"type": "response.inject", "response_id": response_id, "input": [{"call_id": call_id}]})


@pytest.mark.parametrize(
    ("request_fields", "item_fields"),
    [({"multi_agent": {"enabled": True}}, {}), ({}, {"agent": {"agent_name": "a"}}), ({}, {"async": True})],
)
def test_a_turn_that_takes_results_waits_for_each_and_holds_no_call(request_fields, item_fields):
    reader = begin(**request_fields)
    events = reader.feed(called("a", **item_fields)) + reader.feed(called("b", **item_fields))
    assert not any(event.completes_tool for event in events)
    for message in (result("a"), result("b", "resp_other"), b"not JSON"):
        reader.client_sent(message)
        assert reader.awaits_client
    reader.client_sent(result("b"))
    assert not reader.awaits_client


def test_an_ordinary_turn_waits_for_nobody():
    reader = begin()
    [event] = reader.feed(called("a"))
    assert (event.completes_tool, reader.awaits_client) == (True, False)


def test_a_turn_that_ends_waits_no_longer():
    reader = begin(multi_agent={"enabled": True})
    reader.feed(called("a"))
    reader.feed(encode({"type": "response.completed"}))
    assert not reader.awaits_client


@pytest.mark.parametrize("kind", ["response.inject.failed", "response.steer.failed"])
def test_refused_input_does_not_fail_the_turn(kind):
    [event] = begin().feed(encode({"type": kind, "error": {"code": "response_not_found"}}))
    assert event.role is Role.CONTENT


def test_the_server_starts_a_turn_with_response_created():
    call, stream_id = classify_server_turn(CREATED)
    assert (call.model, call.generates, call.replayable, stream_id) == ("m", True, False, "s")
    assert classify_server_turn(encode({"type": "response.steer.pending", "reason": "response.created"})) is None
