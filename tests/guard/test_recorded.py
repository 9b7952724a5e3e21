"""Responses of real providers pass through the guard. They are not part of the repository."""

import random

import pytest

from tests.dialects.reading import split
from tests.dialects.test_recorded import FOLDER, INDEX
from tests.guard.stage import OPENCODE, World
from unstall.records.vocabulary import Hold

pytestmark = pytest.mark.skipif(not INDEX, reason="the recorded responses are absent")


@pytest.mark.parametrize("entry", INDEX or [None], ids=lambda entry: entry and entry["file"])
@pytest.mark.parametrize(("hold", "agent"), [*((hold, "curl/8") for hold in Hold), (Hold.START, OPENCODE)])
def test_a_recording_arrives_unchanged_however_it_is_split(entry, hold, agent):
    body, chance = (FOLDER / entry["file"]).read_bytes(), random.Random(1)
    request = {"path": entry["path"], "agent": agent, "body": {"stream": not entry["file"].endswith(".json")}}
    for cuts in (0, 1, 7, 100, len(body) - 1):
        exchange = World(hold=hold).request(**request).head(entry["status"])
        exchange.send(*split(body, chance.sample(range(1, len(body)), cuts))).end()
        finished = exchange.finished
        assert (exchange.body, exchange.ending, exchange.notes) == (body, "clean", [])
        assert finished.outcome == {"complete": "ok", "error": "provider_error"}[entry["ends"]]
        assert (finished.input_tokens, finished.output_tokens) == (entry["input_tokens"], entry["output_tokens"])
