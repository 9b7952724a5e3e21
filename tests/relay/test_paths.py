"""One connection's packets vanish, or the whole network's do."""

import pytest

from tests.relay.transcript import PEER, RelayRig, answer
from unstall.settings.values import Keepalive

FIRST = answer("first")


def test_a_path_that_dies_before_the_content_is_hedged_after_three_lost_probes():
    rig = RelayRig()
    request = rig.request()
    request.begin(1, FIRST[0])
    request.wires[1].vanish()
    assert 8 <= rig.seconds_until(lambda: 2 in request.wires) <= 8.5
    assert request.wires[2].order.fresh


def test_a_request_that_is_never_acknowledged_is_hedged_as_soon():
    rig = RelayRig()
    request = rig.request()
    request.connect(1)
    wire = request.wires[1]
    wire.heard_at = -100  # It came from the pool, so its last acknowledgement is old.
    wire.unacked = 1
    wire.vanish()
    assert 8 <= rig.seconds_until(lambda: 2 in request.wires) <= 8.5


def test_in_mid_answer_a_witness_that_connects_brings_the_ending():
    rig = RelayRig()
    request = rig.request()
    request.begin(1, *FIRST[:2])
    request.wires[1].vanish()
    assert rig.seconds_until(lambda: request.last == "Abort") <= 13
    assert (rig.verdicts, set(rig.witnesses), request.links) == (["dead_path"], {PEER}, {1: "closed"})


def test_an_outage_of_the_whole_network_ends_nothing():
    rig = RelayRig(filler_interval=0.0)
    request = rig.request()
    request.begin(1, *FIRST[:2])
    request.wires[1].vanish()
    rig.network_is_up = False
    rig.wait(20)
    assert rig.witnesses
    rig.network_is_up = True
    rig.wait(1)
    request.wires[1].lost_at = None
    rig.wait(10)
    request.send(1, FIRST[2])
    request.end(1)
    assert (request.body, rig.verdicts) == (b"".join(FIRST), [])


@pytest.mark.parametrize("keepalive", [Keepalive(5, 1, 25), Keepalive(60, 10, 6)])
def test_a_quiet_model_on_a_live_path_draws_no_witness(keepalive):
    rig = RelayRig(keepalive=keepalive, hedge_after="off")
    request = rig.request()
    request.begin(1, *FIRST[:2])
    rig.wait(120)
    assert (rig.witnesses, request.links, rig.verdicts) == ([], {1: "open"}, [])
