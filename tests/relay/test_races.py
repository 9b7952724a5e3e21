"""Two attempts at once, in every order."""

import itertools

import pytest

from tests.relay.transcript import RelayRig, answer
from unstall.guard import inputs
from unstall.guard.actions import SendHead
from unstall.records.vocabulary import Hold, Kind

FIRST = answer("first")
HEDGE = answer("hedge")


@pytest.fixture
def rig():
    return RelayRig(hedge_after=5.0)


@pytest.fixture
def hedged(rig):
    """A request whose first attempt has sent no content, and whose hedge is still connecting."""
    request = rig.request()
    request.begin(1, FIRST[0])
    rig.seconds_until(lambda: 2 in request.wires)
    return request


def interleavings(steps):
    for turns in itertools.combinations(range(2 * steps), steps):
        yield [1 if turn in turns else 2 for turn in range(2 * steps)]


@pytest.mark.parametrize("hold", ["start", "all"])
def test_in_any_order_the_client_gets_one_whole_answer_and_its_own_head(hold):
    winners = set()
    for order in interleavings(4):
        rig = RelayRig(hedge_after=1.0, hold=Hold(hold))
        request = rig.request()
        request.connect(1)
        rig.seconds_until(lambda request=request: 2 in request.wires)
        left = {1: [*FIRST, None], 2: [*HEDGE, None]}
        for attempt in order:
            piece = left[attempt].pop(0)
            if piece is None:
                request.end(attempt)
            elif len(left[attempt]) == 3:
                request.begin(attempt, piece)
            else:
                request.send(attempt, piece)
        [winner] = [action.attempt for action in request.got if isinstance(action, SendHead)]
        assert (request.body, request.last) == (b"".join((FIRST, HEDGE)[winner - 1]), "End"), order
        assert request.links == {winner: "pooled", 3 - winner: "closed"}, order
        assert rig.engine.flows() == []
        winners.add(winner)
    assert winners == {1, 2}


def test_the_loser_is_closed_with_the_winners_first_content(hedged):
    hedged.begin(2, HEDGE[0])
    assert hedged.links == {1: "open", 2: "open"}
    hedged.send(2, HEDGE[1])
    assert hedged.links == {1: "closed", 2: "open"}


def test_a_hedge_that_is_still_connecting_is_given_up_when_the_first_attempt_answers(rig, hedged):
    hedged.send(1, FIRST[1])
    assert hedged.links == {1: "open", 2: "closed"}
    hedged.begin(2, *HEDGE)
    hedged.send(1, FIRST[2])
    hedged.end(1)
    assert (hedged.body, rig.verdicts, rig.outcomes) == (b"".join(FIRST), [], ["ok"])


@pytest.mark.parametrize("failure", ["refused", "cut", "429"])
def test_a_hedge_that_fails_changes_nothing(rig, hedged, failure):
    if failure == "refused":
        hedged.relay.heard(2, inputs.NotConnected(2, "refused"))
    elif failure == "cut":
        hedged.begin(2, HEDGE[0])
        hedged.relay.heard(2, inputs.Broke(2, Kind.CUT, "reset"))
    else:
        hedged.begin(2, b'{"error":{"type":"rate_limit_error"}}', head=inputs.Head(429, {}))
        hedged.end(2)
    assert hedged.links[2] != "open"
    hedged.send(1, *FIRST[1:])
    hedged.end(1)
    assert (hedged.body, hedged.last, hedged.links[1]) == (b"".join(FIRST), "End", "pooled")


@pytest.mark.parametrize("happened", [inputs.ClientLeft(), inputs.Shutdown()])
def test_both_connections_close_when_the_request_is_given_up(rig, hedged, happened):
    hedged.relay.tell(happened)
    assert (hedged.links, rig.engine.flows()) == ({1: "closed", 2: "closed"}, [])


def test_a_kill_hits_the_attempt_that_it_names_once(rig, hedged):
    assert [rig.engine.kill(hedged.relay.id, 1) for _ in range(2)] == [True, False]
    assert hedged.links == {1: "closed", 2: "open"}
    hedged.begin(2, *HEDGE)
    hedged.end(2)
    assert hedged.body == b"".join(HEDGE)
    assert not rig.engine.kill(hedged.relay.id)


def test_the_view_has_the_kernels_figures_for_both(rig, hedged):
    hedged.connect(2)
    [flow] = rig.engine.flows()
    assert [(attempt.number, attempt.tcp is not None) for attempt in flow.attempts] == [(1, True), (2, True)]
