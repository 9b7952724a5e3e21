"""An answer that does not stream is held whole, inside the cap on held bytes."""

import pytest

from tests.guard.stage import World
from unstall.guard.shared.budgets import Budget
from unstall.records.vocabulary import Kind

DOCUMENT = b'{"choices":[],"padding":"%b"}' % (b"x" * 3000)


def test_a_document_is_charged_while_it_is_held():
    exchange = World(budget=Budget(10_000)).request(stream=False).head().send(DOCUMENT[:2000])
    assert (exchange.world.shared.held.left, exchange.pieces) == (8000, [])
    exchange.send(DOCUMENT[2000:]).end()
    assert (exchange.world.shared.held.left, exchange.body) == (10_000, DOCUMENT)


@pytest.mark.parametrize(("then", "ending"), [(lambda e: e.end(), "clean"), (lambda e: e.broke(Kind.CUT), "abort")])
def test_past_the_cap_it_flows_on_with_its_length(then, ending):
    exchange = World(budget=Budget(1500)).request(stream=False).head(content_length=str(len(DOCUMENT)))
    exchange.send(DOCUMENT[:1000], DOCUMENT[1000:2000])
    assert (exchange.body, exchange.heads, exchange.world.shared.held.left) == (DOCUMENT[:2000], [(0, False)], 1500)
    then(exchange.send(DOCUMENT[2000:]))
    assert (exchange.body, exchange.ending, exchange.attempts) == (DOCUMENT, ending, 1)
