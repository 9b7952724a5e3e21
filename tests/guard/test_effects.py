"""A request that may have effects is sent once."""

import pytest

from tests.guard.stage import OPENAI_SDK, OPENCODE, World
from unstall.guard.policy.limits import Override, Timeouts
from unstall.records.vocabulary import Kind

UNKNOWN = {"book_a_flight": True}
EFFECTS = {"dialect": "responses", "body": {"conversation": "conv_1"}}


def attempts_after_a_cut(world, **request):
    return world.request(**request).broke(Kind.CUT).attempts


@pytest.mark.parametrize("status", [201, 202, 204, 302])
def test_only_a_200_is_an_answer_and_any_other_success_passes_as_it_is(status):
    exchange = World().request().head(status).end()
    assert (exchange.attempts, exchange.ending, exchange.finished.outcome) == (1, "clean", "ok")


def test_an_unknown_key_makes_a_request_unsafe_and_the_log_names_it():
    exchange = World().request(body=UNKNOWN).broke(Kind.CUT)
    assert exchange.attempts == 1
    assert ["book_a_flight" in note for note in exchange.notes] == [True]


def test_an_unknown_key_from_an_agent_that_would_resend_it_does_not():
    exchange = World().request(agent=OPENCODE, body=UNKNOWN).broke(Kind.CUT)
    assert (exchange.attempts, exchange.notes) == (2, [])


@pytest.mark.parametrize(
    ("replay", "request_", "attempts"),
    [
        (True, {"body": UNKNOWN}, 2),
        (True, EFFECTS, 2),
        (True, {"named": False}, 2),
        (True, {"path": "/oauth/token", "body": b"{}"}, 1),
        (False, {}, 1),
        (False, {"host": "other.test"}, 2),
    ],
)
def test_an_override_decides_for_a_hosts_model_calls(replay, request_, attempts):
    world = World(overrides=(Override(Timeouts(), host="api.example.com", replay=replay),))
    assert attempts_after_a_cut(world, **request_) == attempts


def test_a_host_that_nobody_named_is_replayed_only_once_it_has_given_a_whole_answer_in_that_dialect():
    world = World()
    world.request(named=False).head().send(b"a web app's own text").end()
    assert attempts_after_a_cut(world, named=False) == 1
    world.request(named=False).answer()
    assert attempts_after_a_cut(world, named=False) == 2
    assert attempts_after_a_cut(world, named=False, dialect="anthropic") == 1
    assert attempts_after_a_cut(world, named=False, port=8443) == 1


def test_a_web_apps_own_page_passes():
    exchange = World().request("ollama", named=False).head().send(b"<html>sent</html>").end()
    assert (exchange.body, exchange.ending) == (b"<html>sent</html>", "clean")


def test_a_cut_in_an_unsafe_request_does_not_become_a_status_that_its_sdk_would_retry():
    exchange = World().request(agent=OPENAI_SDK, **EFFECTS).head().broke(Kind.CUT)
    assert (exchange.ending, exchange.response) == ("abort", None)


def test_an_unsafe_request_that_was_never_sent_is_waited_for_but_not_once_it_was():
    exchange = World(wait_for_provider=600).request(connects=False, **EFFECTS).refuse()
    assert exchange.wait_for_attempt()
    assert (exchange.connect().error(503).ending, exchange.sent) == ("clean", [2])
