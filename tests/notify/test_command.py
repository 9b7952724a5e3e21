"""`unstall outbox`, with and without a running proxy."""

import json

import pytest

from tests.notify.rig import answer, damage_database, notifying, outbox_command, rows, settled


@pytest.fixture
def two_undelivered(home, receiver):
    receiver.queue(answer(404), answer(404))
    with notifying(home, notify_url=receiver.url) as rig:
        rig.fail("a\x1b[2J")
        rig.fail("b")
        return [row.id for row in settled(home, 2)]


def test_an_empty_home_lists_nothing_and_stays_empty(home):
    assert json.loads(outbox_command(home, "--json").stdout) == []
    assert outbox_command(home, "retry").returncode == 0
    assert not home.exists()


def test_the_list_gives_the_cause_with_no_proxy_running(home, two_undelivered):
    table = outbox_command(home).stdout
    assert table.count("undelivered") == table.count("HTTP 404 Not Found") == 2
    assert "\x1b" not in table
    assert [entry["id"] for entry in json.loads(outbox_command(home, "--json").stdout)] == two_undelivered


def test_retry_sends_by_itself_when_it_is_given_the_target(home, receiver, two_undelivered):
    done = outbox_command(home, "retry", two_undelivered[1], "--notify-url", receiver.url)
    assert done.returncode == 0, done
    assert [row.state for row in rows(home)] == ["undelivered", "delivered"]
    assert receiver.requests[-1].body == receiver.requests[1].body
    assert len(json.loads(outbox_command(home, "--all", "--json").stdout)) == 2


def test_retry_goes_through_a_running_proxy(home, receiver, two_undelivered):
    with notifying(home, notify_url=receiver.url):
        done = outbox_command(home, "retry", "--json")
    assert (done.returncode, [entry["state"] for entry in json.loads(done.stdout)]) == (0, ["delivered"] * 2)
    assert len(receiver.requests) == 4


def test_retry_fails_and_says_why_if_the_target_still_does(home, receiver, two_undelivered):
    receiver.default = answer(500)
    done = outbox_command(home, "retry", "--notify-url", receiver.url)
    assert (done.returncode, "HTTP 500" in done.stdout) == (1, True)
    assert len(rows(home, "undelivered")) == 2


def test_a_new_url_gets_old_events_only_with_redirect(home, receiver, two_undelivered):
    retry = ("retry", "--notify-url", receiver.url + "/new")
    done = outbox_command(home, *retry)
    assert (done.returncode, "--redirect" in done.stdout, len(receiver.requests)) == (1, True, 2)
    assert outbox_command(home, *retry, "--redirect").returncode == 0
    assert [(each.path, each.json["id"]) for each in receiver.requests[2:]] == [("/new", id) for id in two_undelivered]


def test_clear_forgets_what_is_undelivered(home, two_undelivered):
    assert outbox_command(home, "clear").stdout == "Cleared 2 undelivered.\n"
    assert json.loads(outbox_command(home, "--json").stdout) == []


@pytest.mark.parametrize("arguments", [("retry", "evt_0"), ("resend",), ("--redirect",), ("clear", "--watch")])
def test_a_mistake_gets_one_line(home, arguments):
    done = outbox_command(home, *arguments)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)


def test_a_damaged_database_does_not_pass_for_an_empty_outbox(home):
    damage_database(home)
    done = outbox_command(home)
    assert (done.returncode, "damaged" in done.stderr) == (2, True)
