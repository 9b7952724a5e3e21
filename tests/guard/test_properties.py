"""The guard's rules hold for any order of events and times."""

import re

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.guard.stage import CODEX, GEMINI_CLI, OPENAI_SDK, OPENCODE, TOOL, World, parts
from unstall.guard.policy.limits import Timeouts
from unstall.guard.shared.repeats import Budget
from unstall.records.lifecycle import Finished
from unstall.records.vocabulary import Hold, Kind

MOVES = st.one_of(
    st.sampled_from(["head", "head", "error_head", "end", "leave", "heartbeat"]).map(lambda name: (name, None)),
    st.tuples(st.just("bytes"), st.integers(1, 400)),
    st.tuples(st.just("bytes"), st.integers(400, 9000)),
    st.tuples(st.just("wait"), st.sampled_from([0.5, 1, 3, 6, 25])),
    st.tuples(st.just("broke"), st.sampled_from([Kind.CUT, Kind.DEAD_PATH, Kind.MANUAL])),
)


def parts_of(dialect, attempt):
    """Every event that differs between attempts carries the attempt's number."""
    return parts(dialect, id=f"try{attempt}", text=f"try{attempt} " * 4, tool=TOOL)


def body_of(dialect, attempt):
    return b"".join(event for part in parts_of(dialect, attempt) for event in part)


@seed(20261225)
@settings(max_examples=1500, deadline=None, database=None)
@given(
    dialect=st.sampled_from(["chat", "responses", "anthropic", "gemini", "ollama", "converse"]),
    agent=st.sampled_from([OPENCODE, CODEX, GEMINI_CLI, OPENAI_SDK, "curl/8"]),
    hold=st.sampled_from(list(Hold)),
    replays=st.integers(0, 3),
    budget=st.sampled_from([500, 1 << 20]),
    moves=st.lists(MOVES, max_size=25),
)
def test_each_request_ends_once_and_its_client_sees_one_attempt(dialect, agent, hold, replays, budget, moves):
    limits = Timeouts(connect_timeout=2, idle_timeout=5)
    world = World(hold=hold, replays=replays, filler_interval=2, timeouts=limits, budget=Budget(budget))
    exchange = world.request(dialect, agent=agent)
    sent, left = {}, False
    for move, value in moves:
        attempt, has_head = exchange.attempts, exchange.guard.attempt.head is not None
        if move == "bytes":
            if not has_head:
                exchange.head()
            at = sent.get(attempt, 0)
            sent[attempt] = at + value
            exchange.send(*filter(None, [body_of(dialect, attempt)[at : at + value]]))
        elif move == "heartbeat" and attempt not in sent and dialect in ("chat", "responses", "anthropic"):
            exchange.send(b": hi\n\n")
        elif move == "head":
            exchange.head()
        elif move == "error_head":
            exchange.head(503)
        elif move == "leave":
            left = left or not exchange.guard.closed
            exchange.leave()
        elif move in ("end", "wait", "broke"):
            getattr(exchange, move)(*filter(None, [value]))
    exchange.wait(200)

    finished = exchange.finished
    assert isinstance(world.records[-1], Finished)
    assert len(exchange.endings) == (not left)
    assert len(set(re.findall(rb"try\d", exchange.body))) <= 1
    assert len(exchange.replays) == exchange.attempts - 1 <= replays
    assert finished.stalls == len(exchange.verdicts)
    assert world.policy.budget.left == budget
    if finished.outcome in ("ok", "rescued"):
        preamble, content, _ = parts_of(dialect, exchange.attempts)
        assert [piece for piece in exchange.pieces if piece in preamble + content] == preamble + content
    elif finished.outcome == "aborted" and not left:
        assert exchange.ending != "clean" or agent == GEMINI_CLI
