"""What the sockets say changes how the timers run, and a bug stops no other timer."""

import asyncio

import pytest

from tests.relay.transcript import RelayRig, answer
from unstall.engine.relay.relay import MAX_DEFERRALS
from unstall.engine.ticker import TICK_SECONDS

FIRST = answer("first")


@pytest.fixture
def rig():
    return RelayRig(idle_timeout=3.0, hedge_after="off", replays=0)


def streaming(rig):
    request = rig.request()
    request.begin(1, *FIRST[:2])
    return request


@pytest.mark.parametrize("behind", [True, False])
def test_time_for_which_the_client_does_not_read_is_not_silence(rig, behind):
    streaming(rig).wires[1].held_up = behind
    rig.wait(30)
    assert rig.verdicts == ([] if behind else ["idle"])


@pytest.mark.parametrize("moving", [True, False])
def test_the_wait_for_the_head_counts_from_the_uploads_end(rig, moving):
    request = rig.request()
    request.connect(1)
    request.wires[1].uploading = moving
    rig.wait(30)
    assert rig.verdicts == ([] if moving else ["headers"])


@pytest.mark.parametrize("unread", [True, False])
def test_bytes_that_wait_to_be_read_put_off_a_verdict_but_not_for_ever(rig, unread):
    streaming(rig).wires[1].has_unread = unread
    expected = 3 + unread * MAX_DEFERRALS * TICK_SECONDS
    assert rig.seconds_until(lambda: rig.verdicts) == pytest.approx(expected, abs=1.5 * TICK_SECONDS)


def test_time_for_which_the_proxy_is_stopped_is_not_silence(rig):
    streaming(rig)
    rig.time += 3600
    assert rig.seconds_until(lambda: rig.verdicts) == pytest.approx(3, abs=2.5 * TICK_SECONDS)


def fail(*_):
    raise ZeroDivisionError("a secret from the wire")


def test_a_bug_in_one_request_resets_its_client_and_spares_the_others(rig, caplog):
    broken, other = streaming(rig), streaming(rig)
    broken.wires[1].upload_moved = fail
    rig.wait(4)
    assert (broken.dropped, broken.links) == (True, {1: "closed"})
    assert (other.dropped, other.last, rig.engine.flows()) == (False, "Abort", [])
    assert "a bug in unstall ended a request (ZeroDivisionError" in caplog.text
    assert "secret" not in caplog.text


def test_a_bug_in_a_sweep_is_logged_once_fails_the_health_check_and_stops_no_timer(rig, caplog):
    class BrokenClient:
        deadline = None
        client_stuck_for = fail

    async def scenario():
        assert not rig.engine.healthy
        async with rig.engine.ticker.running():
            assert rig.engine.healthy
            rig.engine.add_client("broken", BrokenClient())
            streaming(rig)
            rig.wait(4)
            assert (rig.engine.healthy, rig.verdicts) == (False, ["idle"])
            rig.engine.remove_client("broken")
            rig.wait(1)
            assert rig.engine.healthy
        assert not rig.engine.healthy

    asyncio.run(scenario())
    assert caplog.text.count("keeps timers from running (ZeroDivisionError") == 1
