"""The wake-up's rules, against a stand-in for the v1 states that a real server cannot be steered into."""

import time

import pytest

from tests.notify.rig import answer, eventually, notifying, rows, settled
from unstall.dialects.base import Category

pytestmark = pytest.mark.usefixtures("quick_retries")

B = {"providerID": "p", "modelID": "b"}


class StandIn:
    def __init__(self):
        self.session = {"directory": "/my project", "agent": "plan", "model": {"id": "b", "providerID": "p"}}
        self.messages = [{"id": "msg_1", "role": "user", "time": {"created": 1}}]
        self.reply(error={"name": "APIError"})
        self.prompts, self.status, self.ignore = [], {}, 0

    def reply(self, **ending):
        prompt = [each for each in self.messages if each["role"] == "user"][-1]
        self.messages.append({"role": "assistant", "parentID": prompt["id"], "time": {"completed": 1}} | ending)

    def __call__(self, request):
        match request.path.split("/")[2:]:
            case ["status"]:
                return answer(200, self.status)
            case ["ses_1"]:
                return answer(200, self.session)
            case ["ses_1", "message"]:
                return answer(200, [{"info": each} for each in self.messages[-20:]])
            case ["ses_1", "message", id]:
                return answer(200, next({"info": each} for each in self.messages if each.get("id") == id))
            case ["ses_1", "prompt_async"]:
                self.prompts.append(request)
                if len(self.prompts) > self.ignore:
                    self.messages.append({"id": request.json["messageID"], "role": "user"})
                    self.reply(error={"name": "APIError"})
                return answer(204, content_length="0")
        return answer(404)


@pytest.fixture
def server(receiver):
    receiver.default = StandIn()
    return receiver.default


@pytest.fixture
def rig(home, receiver, server):
    with notifying(home, wake_opencode=receiver.url, notify_timeout=3) as running:
        yield running


def test_a_204_is_not_delivery_and_the_repeat_has_the_same_id(home, rig, server):
    server.ignore = 1
    rig.fail()
    (row,) = settled(home)
    assert row.state == "delivered"
    assert row.attempts > 1
    first, second = server.prompts
    assert first.body == second.body
    assert first.target.endswith("?directory=%2Fmy%20project")


def test_a_prompt_that_starts_no_turn_ends_undelivered(home, receiver, server):
    server.ignore = 99
    with notifying(home, wake_opencode=receiver.url, notify_timeout=4, notify_give_up=1) as rig:
        rig.fail()
        (row,) = settled(home)
    assert (row.state, row.reason) == ("undelivered", "the server took the prompt, but no turn began")


@pytest.mark.parametrize(("variant", "sent"), [("high", "high"), ("default", None)])
def test_an_older_server_gives_the_selection_in_its_last_prompt(home, rig, server, variant, sent):
    server.session = {}
    server.messages[0] |= {"agent": "plan", "model": B, "variant": variant, "tools": {"bash": False}}
    for _ in range(30):
        server.reply(finish="tool-calls")
    server.reply(error={"name": "APIError"})
    rig.fail()
    assert settled(home)[0].state == "delivered"
    body = server.prompts[0].json
    assert (body["model"], body["agent"], body.get("variant"), body["tools"]) == (B, "plan", sent, {"bash": False})


@pytest.mark.parametrize("missing", ["model", "agent"])
def test_nothing_is_sent_if_the_selection_is_unknown(home, rig, server, missing):
    del server.session[missing]
    rig.fail()
    (row,) = settled(home)
    assert (row.state, "model and agent" in row.reason, server.prompts) == ("undelivered", True, [])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda server: server.reply(finish="stop"), "moved on"),
        (lambda server: server.messages.append({"role": "user", "time": {"created": time.time() * 1100}}), "moved on"),
        (lambda server: server.reply(error={"name": "MessageAbortedError"}), "stopped"),
        (lambda server: server.session.update(revert={"messageID": "msg_1"}), "stopped"),
        (lambda server: server.session.update(time={"archived": 1}), "stopped"),
        (lambda server: server.session.update(parentID="ses_0"), "subagent"),
    ],
)
def test_a_conversation_that_is_not_waiting_is_left_alone(home, rig, server, change, reason):
    change(server)
    rig.fail()
    (row,) = settled(home)
    assert (row.state, reason in row.reason, server.prompts) == ("skipped", True, [])


def test_only_retryable_failures_of_opencodes_own_conversations_wake(home, rig):
    rig.fail(category=Category.AUTH)
    rig.fail("ses_2", parent="ses_1")
    rig.fail("other", agent="codex")
    assert rows(home) == []


def test_a_busy_conversation_is_woken_once_it_has_given_up(home, rig, server):
    server.status = {"ses_1": {"type": "retry"}}
    rig.fail()
    eventually(lambda: rows(home)[0].attempts > 1)
    assert not server.prompts
    server.status = {}
    assert settled(home)[0].state == "delivered"


def test_a_providers_pause_delays_only_that_conversation(home, rig):
    rig.fail("ses_2", retry_after=600)
    rig.fail()
    eventually(lambda: rows(home, "delivered"))
    assert rows(home, "pending")[0].next_try_at > time.time() + 500


@pytest.mark.parametrize(("steps", "woken"), [(0, 3), (1, 3), (5, 5)])
def test_three_in_a_row_holds_across_restarts_and_real_progress_ends_the_row(home, receiver, server, steps, woken):
    for _ in range(5):
        with notifying(home, wake_opencode=receiver.url) as rig:
            rig.fail()
            rig.finish()
        for _ in range(steps):
            server.reply(finish="tool-calls")
        server.reply(error={"name": "APIError"})
    assert len(server.prompts) == woken
    assert ["3 wake-ups in a row" in row.reason for row in rows(home, "undelivered")] == [True] * (5 - woken)


@pytest.mark.parametrize(("session", "reason"), [(None, "did not name"), ("..", "did not name"), ("ses_9", "not have")])
def test_a_conversation_that_cannot_be_found_is_undelivered(home, rig, session, reason):
    rig.fail(session)
    (row,) = settled(home)
    assert (row.state, reason in row.reason) == ("undelivered", True)


def test_another_program_on_that_port_is_named_as_such(home, rig, receiver):
    receiver.default = answer(200, b"<html>")
    rig.fail()
    assert "not that of an opencode" in settled(home)[0].reason
