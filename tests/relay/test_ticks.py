"""What the sockets say changes how the timers run, and a bug stops no other timer."""

import asyncio

import pytest

from tests.relay.transcript import Stage, answer
from unstall.engine.relay.relay import MAX_DEFERRALS
from unstall.engine.ticker import TICK_SECONDS

FIRST = answer("first")


@pytest.fixture
def stage():
    return Stage(idle_timeout=3.0, hedge_after="off", replays=0)


def streaming(stage):
    request = stage.request()
    request.begin(1, *FIRST[:2])
    return request


@pytest.mark.parametrize("behind", [True, False])
def test_time_for_which_the_client_does_not_read_is_not_silence(stage, behind):
    streaming(stage).wires[1].held_up = behind
    stage.wait(30)
    assert stage.verdicts == ([] if behind else ["idle"])


@pytest.mark.parametrize("moving", [True, False])
def test_the_wait_for_the_head_counts_from_the_uploads_end(stage, moving):
    request = stage.request()
    request.connect(1)
    request.wires[1].uploading = moving
    stage.wait(30)
    assert stage.verdicts == ([] if moving else ["headers"])


@pytest.mark.parametrize("unread", [True, False])
def test_bytes_that_wait_to_be_read_put_off_a_verdict_but_not_for_ever(stage, unread):
    streaming(stage).wires[1].has_unread = unread
    expected = 3 + unread * MAX_DEFERRALS * TICK_SECONDS
    assert stage.seconds_until(lambda: stage.verdicts) == pytest.approx(expected, abs=1.5 * TICK_SECONDS)


def test_time_for_which_the_proxy_is_stopped_is_not_silence(stage):
    streaming(stage)
    stage.time += 3600
    assert stage.seconds_until(lambda: stage.verdicts) == pytest.approx(3, abs=2.5 * TICK_SECONDS)


def fail(*_):
    raise ZeroDivisionError("a secret from the wire")


def test_a_bug_in_one_request_resets_its_client_and_spares_the_others(stage, caplog):
    broken, other = streaming(stage), streaming(stage)
    broken.wires[1].upload_moved = fail
    stage.wait(4)
    assert (broken.dropped, broken.links) == (True, {1: "closed"})
    assert (other.dropped, other.last, stage.engine.flows()) == (False, "Abort", [])
    assert "a bug in unstall ended a request (ZeroDivisionError" in caplog.text
    assert "secret" not in caplog.text


def test_a_bug_in_a_sweep_is_logged_once_fails_the_health_check_and_stops_no_timer(stage, caplog):
    class BrokenClient:
        deadline = None
        client_stuck_for = fail

    async def scenario():
        assert not stage.engine.healthy
        async with stage.engine.ticker.running():
            assert stage.engine.healthy
            stage.engine.add_client("broken", BrokenClient())
            streaming(stage)
            stage.wait(4)
            assert (stage.engine.healthy, stage.verdicts) == (False, ["idle"])
            stage.engine.remove_client("broken")
            stage.wait(1)
            assert stage.engine.healthy
        assert not stage.engine.healthy

    asyncio.run(scenario())
    assert caplog.text.count("keeps timers from running (ZeroDivisionError") == 1
