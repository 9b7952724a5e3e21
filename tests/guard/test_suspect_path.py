"""A path whose keepalive probes go unanswered."""

import pytest

from tests.guard.stage import World, parts
from unstall.guard.inputs import Witnessed

PREAMBLE, CONTENT, CLOSING = parts()


def in_mid_answer(**settings):
    return World(**settings).request().head().send(CONTENT[0]).wait(8)


@pytest.mark.parametrize("request_", [{}, {"stream": False}, {"host": "127.0.0.1"}, {"body": {"service_tier": "flex"}}])
def test_it_starts_the_hedge_at_once_and_outside_the_budget(request_):
    world = World(hedge_budget=0)
    assert [world.request(**request_).wait(8).probe(4).attempts for _ in range(5)] == [2] * 5


def test_a_path_that_answers_is_not_suspect():
    exchange = World().request().wait(8).probe(1, suspect=False)
    assert (exchange.attempts, exchange.witnesses) == (1, [])


def test_its_hedge_is_dropped_when_the_path_answers_again():
    assert World().request().wait(8).probe(4).on(1).wait(1).probe(0, suspect=False).live == {1}


@pytest.mark.parametrize("exchange", [in_mid_answer, lambda: World(replays=0).request(), lambda: World().turn()])
def test_with_no_hedge_possible_a_witness_and_more_unanswered_probes_make_it_dead(exchange):
    exchange = exchange().probe(4).tell(Witnessed(1, True))
    for probes in (5, 6, 7):
        assert exchange.wait(1).probe(probes).verdicts == []
    assert (exchange.wait(1).probe(8).verdicts[0].kind, exchange.witnesses) == ("dead_path", [1])


def test_a_witness_that_cannot_connect_leaves_the_verdict_to_the_kernel():
    assert in_mid_answer().probe(4).tell(Witnessed(1, False)).wait(20).probe(24).verdicts == []


def test_a_witness_that_connects_as_the_network_comes_back_harms_nothing():
    exchange = in_mid_answer().probe(4).wait(12).probe(16).tell(Witnessed(1, True)).wait(1).probe(17)
    exchange.probe(0, suspect=False).send(*CONTENT[1:], *CLOSING).end()
    assert exchange.finished.outcome == "ok"


def test_bytes_clear_the_suspicion_and_its_witness():
    exchange = in_mid_answer().probe(4).tell(Witnessed(1, True)).send(CONTENT[1]).wait(12).probe(8)
    assert (exchange.verdicts, exchange.witnesses) == ([], [1, 1])


@pytest.mark.parametrize(("witness_takes", "verdicts"), [(0, ["dead_path"]), (3, [])])
def test_unacknowledged_data_is_dead_only_beside_a_witness_that_connected_at_once(witness_takes, verdicts):
    exchange = World(replays=0).request().wait(8).probe(0, unacked=3).wait(witness_takes).tell(Witnessed(1, True))
    assert [verdict.kind for verdict in exchange.wait(4).probe(0, unacked=3).verdicts] == verdicts


def test_the_kernels_figures_at_the_verdict_are_kept():
    exchange = in_mid_answer().probe(4).tell(Witnessed(1, True)).wait(4).probe(8)
    assert (exchange.ended[1].tcp.probes, exchange.ended[1].peer) == (8, "192.0.2.1:443")
