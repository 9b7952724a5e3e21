"""From records to the last line and the outcome."""

import pytest

from tests.report.making import request
from unstall.dialects.base import Category
from unstall.records.lifecycle import Destination, Finished, HedgeEnded, Stalled, Started
from unstall.records.vocabulary import HedgeResult, Kind, Outcome, Remedy
from unstall.report.store import Store
from unstall.runner import messages
from unstall.runner.result import RunEnd
from unstall.runner.tally import Tally

ANSWERED = {"outcome": Outcome.OK}
REPLAYED = {"outcome": Outcome.RESCUED, "stalls": 1}
OVERTAKEN = REPLAYED | {"hedges": 1, "kind": Kind.OVERTAKEN}
STALLED = {"outcome": Outcome.ABORTED, "stalls": 1, "category": Category.STALL}
ON_STANDBY = STALLED | {"hedges": 1, "kind": Kind.OVERTAKEN}
FALLBACK = Destination(provider="gateway", host="llm.corp.test", port=443, model="small", fallback=True)


def tallied(*requests):
    store = Store()
    tally = Tally(store)
    for number, fields in enumerate(requests):
        fields = dict(fields)
        asked = request(id=str(number), has_tools=True, session=fields.pop("session", "s"))
        records = [Started(request=asked)]
        records += [Stalled(request=asked, at=1, kind=Kind.IDLE, remedy=Remedy.FIN)] * fields.get("stalls", 0)
        records += [HedgeEnded(request=asked, result=HedgeResult.WON)] * fields.get("hedges", 0)
        for record in [*records, Finished(request=asked, at=2, **fields)]:
            store.on_record(record)
            tally.on_record(record)
    return tally.counts(), store


@pytest.mark.parametrize(
    ("requests", "line", "outcome"),
    [
        ([ANSWERED], "1 request, 0 stalls", "ok"),
        ([REPLAYED], "1 request, 1 stall, 1 rescued", "ok"),
        ([OVERTAKEN], "1 request, 1 stall, 1 rescued by a hedge", "ok"),
        ([STALLED, STALLED, ANSWERED], "3 requests, 2 stalls, 2 recovered by the agent's retry", "ok"),
        ([ON_STANDBY, ANSWERED | {"from_standby": True}], "2 requests, 1 stall, 1 rescued by a hedge", "ok"),
        ([STALLED], "1 request, 1 stall, 1 not recovered", "provider_failed"),
        ([STALLED, ANSWERED | {"session": "another"}], "2 requests, 1 stall, 1 not recovered", "ok"),
        (
            [ANSWERED | {"fallback": FALLBACK}] * 2,
            "2 requests, 0 stalls; the fallback small at llm.corp.test answered",
            "ok",
        ),
    ],
)
def test_the_last_line_says_what_happened(requests, line, outcome):
    counts, store = tallied(*requests)
    assert messages.summary(counts, None) == line
    assert RunEnd(0, store.failure()).outcome == outcome
    assert counts.hedges == sum(each.get("hedges", 0) for each in requests)


@pytest.mark.parametrize(("code", "strict", "expected"), [(1, False, 1), (1, True, 1), (0, False, 0), (0, True, 70)])
def test_our_own_failure_never_blames_the_provider(code, strict, expected):
    _, store = tallied({"outcome": Outcome.ABORTED, "category": Category.PROXY})
    ending = RunEnd(code, store.failure())
    assert (ending.outcome, ending.category, ending.retryable) == ("proxy_failed", None, False)
    assert ending.exit_code(strict=strict) == expected
    assert messages.last_line(ending).startswith("PROXY_FAILED: ")
