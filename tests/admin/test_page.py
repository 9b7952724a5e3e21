"""The page in Chromium, on a real admin server."""

import re
import socket
import time

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from tests.admin.browser import flow_ids, row_of, visit
from tests.admin.stage import staged, unstall
from tests.report.making import finished, flow, hedged, quiet_flow, request, shut_down, two_attempts, whole
from unstall.records.lifecycle import AttemptEnded, Started, Step
from unstall.records.views import NextTry, Tcp

MARKUP = "<img src=x onerror=\"document.title='owned'\">"
GREEN, AMBER, RED = "rgb(11, 122, 92)", "rgb(154, 91, 0)", "rgb(196, 38, 46)"
DEAD = Tcp(last_send_seconds=9, last_receive_seconds=9, last_ack_seconds=9, unacked=0, probes=3)


# The stuck one


def test_the_stuck_ones_stand_out_among_hundreds(stage, page):
    silent, healthy = request(session="ses_7"), request(session="ses_7")
    stage.emit(Started(request=silent), Started(request=healthy))
    stage.live.open = [
        *(flow(id=f"h{number}", age_seconds=900, model="big", since_progress_seconds=0) for number in range(250)),
        flow(id=healthy.id, agent="opencode", session="ses_7"),
        quiet_flow(67, id=silent.id, agent="opencode", session="ses_7"),
        quiet_flow(9, id="dead", tcp=DEAD),
    ]
    visit(page, stage)
    first_three = zip(("dead", silent.id, "h0"), (RED, AMBER, GREEN), strict=True)
    for position, (flow_id, colour) in enumerate(first_three):
        expect(flow_ids(page).nth(position)).to_have_text(flow_id)
        expect(row_of(page, flow_id).locator("[data-slot=headline]")).to_have_css("color", colour)
    expect(row_of(page, silent.id)).to_contain_text("ses_7")
    expect(page.locator("#agents [data-slot=state]")).to_have_text("quiet")
    expect(page.locator("#agents [data-slot=for]")).to_have_text("67s")
    expect(page).to_have_title("(2) unstall")

    page.get_by_role("link", name=silent.id).click()
    expect(row_of(page, silent.id)).to_be_focused()
    page.get_by_role("button", name="Show more").click()
    expect(page.locator("#flows-more")).to_contain_text("And 53 more")
    page.get_by_role("searchbox").fill("SES_7 opencode")
    expect(flow_ids(page)).to_have_text([silent.id, healthy.id])
    page.get_by_role("searchbox").fill("nobody")
    expect(page.get_by_text("matches the filter")).to_have_count(2)


def test_it_shows_both_attempts_the_time_to_a_hedge_and_the_next_try(stage, page):
    stage.emit(Started(request=(made := request())))
    stage.live.open = [
        flow(id="soon", hedge_in_seconds=8),
        flow(id="racing", attempts=two_attempts()),
        flow(id=made.id, phase="retrying", next_try=NextTry(cause="overloaded", in_seconds=20), fallback="spare"),
    ]
    visit(page, stage)
    expect(row_of(page, "soon")).to_contain_text("hedge in 8.0s")
    expect(row_of(page, "racing").locator(".attempts b")).to_have_text(["Attempt 1, first", "Attempt 2, hedge"])
    expect(row_of(page, made.id)).to_contain_text("on the fallback spare")
    expect(page.locator("#agents")).to_contain_text("overloaded · next try in 20s")


def test_it_follows_an_agent_live_and_counts_attention_in_the_title(stage, page):
    visit(page, stage)
    stage.emit(Started(request=(made := request())))
    row = page.locator("#agents tr")
    expect(row).to_contain_text("working")
    expect(page.locator("#agents-empty")).to_be_hidden()

    timeline = (Step(1, "head"), Step(2, "content"), Step(302, "stall:idle"), Step(302, "end:aborted"))
    stage.emit(finished(made, "stall", timeline=timeline))
    expect(page).to_have_title("(1) unstall")
    expect(row.locator(".pill")).to_have_css("color", RED)
    page.emulate_media(color_scheme="dark")
    expect(row.locator(".pill")).to_have_css("color", "rgb(255, 116, 121)")
    page.locator("#stalls summary").press("Enter")
    expect(page.get_by_text("302.000 s  stall:idle")).to_be_visible()

    stage.emit(*whole(model="metered"))
    expect(page).to_have_title("unstall")
    expect(row).to_contain_text("changed from big")
    expect(page.get_by_text("302.000 s  stall:idle")).to_be_visible()


def test_it_shows_and_kills_the_flows_of_every_proxy_of_its_home(stage, tmp_path, page):
    visit(page, stage)
    with staged(tmp_path) as other:
        other.emit(Started(request=(made := request(agent="codex"))))
        other.live.open = [quiet_flow(67, id=made.id)]
        expect(page.locator("#agents")).to_contain_text("codex")
        expect(page.locator("#link")).to_contain_text("2 proxies")
        page.get_by_label("Kill flow").click()
        expect(page.get_by_role("status")).to_contain_text("Killed attempt 1.")
        assert other.live.killed == [made.id]
    expect(page.locator("#agents tr")).to_have_count(0)


# The history


def figures(page, provider):
    row = page.locator("#models tr", has_text=provider)
    return row.locator("[data-slot=requests], [data-slot=stalled], [data-slot=rescued]")


def test_the_counts_are_the_summarys_for_the_chosen_period(stage, page):
    two_hours_ago = time.time() - 7200
    stage.emit(*(finished(request(provider="first"), "stall", at=two_hours_ago) for _ in range(60)))
    stage.emit(*(record for _ in range(30) for record in hedged(request(provider="second", model="other"))))
    stage.emit(*shut_down(request(provider="healthy")))
    visit(page, stage)
    expect(figures(page, "first")).to_have_text(["60", "60", "0"])
    expect(figures(page, "second")).to_have_text(["30", "30", "30"])
    expect(figures(page, "healthy")).to_have_text(["1", "0", "0"])
    expect(page.locator("#tile-stalls dd")).to_have_text(["90", "30 rescued · 91 requests"])
    expect(page.get_by_role("img", name="60 stalled, 0 rescued")).to_be_visible()
    expect(page.locator("#hedge-totals")).to_have_text(
        "Hedges saved at most 2h 24m, and cost 30 extra requests with 3,000 input and 90 output tokens."
    )

    page.get_by_role("button", name="other").click()
    expect(page.locator("#stalls summary")).to_have_count(30)
    page.get_by_label("1 hour").check()
    expect(page.locator("#tile-stalls dd")).to_have_text(["30", "30 rescued · 31 requests"])


@pytest.mark.parametrize(("history", "said"), [("on", "No stall"), ("off", "is off"), ("damaged", "is out of order")])
def test_it_says_no_stall_only_if_it_knows(tmp_path, page, history, said):
    if history == "damaged":
        (tmp_path / "private").mkdir()
        (tmp_path / "private/unstall.db").write_bytes(b"damage" * 1000)
    with staged(tmp_path, history_rows=0 if history == "off" else 10) as stage:
        stage.emit(*whole())
        visit(page, stage)
        expect(page.locator(".empty:visible", has_text=said)).to_be_visible()
        assert ("No stall" in page.locator("body").inner_text()) == (history == "on")
        expect(page.locator("#tile-stalls dd").first).to_have_text("0" if history == "on" else "–")  # noqa: RUF001


def test_a_stall_opens_to_who_won_and_to_what_the_command_prints(stage, tmp_path, page):
    made = request(session="ses_7", path="/v1/chat/completions")
    evidence = {"provider_request_id": "req_9", "peer": "192.0.2.1:443", "tcp": DEAD}
    stage.emit(*(replace(each, **evidence) if isinstance(each, AttemptEnded) else each for each in hedged(made)))
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    visit(page, stage)
    page.locator("#stalls summary", has_text="hedge won").click()
    expect(page.locator(".lanes li")).to_have_text(["Attempt 1, firstovertaken", "Attempt 2, hedgewon"])
    printed = unstall(tmp_path, "history", made.id).stdout
    assert all(fact in printed for fact in ("ses_7", "req_9", "192.0.2.1:443", "3 unanswered probes"))
    assert "\n\n".join(page.locator(".evidence pre").all_text_contents()) == printed
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == printed


# The rest


@pytest.mark.parametrize(("give_up", "state"), [(3600, "pending"), (0.5, "undelivered")])
def test_a_failing_webhook_shows_with_its_target_and_cause(tmp_path, page, give_up, state):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{refusing.getsockname()[1]}/PLANTED"
        with staged(tmp_path, notify_url=(url,), failed_after=0, notify_give_up=give_up) as stage:
            visit(page, stage)
            expect(page.locator("#outbox-section")).to_be_hidden()
            stage.emit(*whole("billing"))
            expect(page.locator("#outbox tr")).to_contain_text(
                re.compile(f"{state}.*webhook:127.0.0.1.*refused", re.DOTALL)
            )
            assert "PLANTED" not in page.content()


def test_markup_from_the_wire_stays_text_and_nothing_loads_from_elsewhere(stage, page):
    urls = []
    page.on("request", lambda sent: urls.append(sent.url))
    names = dict.fromkeys(("model", "agent", "session", "provider"), MARKUP)
    stage.emit(*whole("stall", parent=MARKUP, **names))
    stage.live.open = [flow(diagnosis=MARKUP, **names)]
    visit(page, stage)
    for section in ("agents", "flows", "models", "stalls"):
        expect(page.locator(f"#{section} [data-slot=model]")).to_have_text(MARKUP)
    page.locator("#stalls summary").click()
    expect(page.locator(".evidence")).to_contain_text(MARKUP)
    assert (page.locator("main img").count(), page.title()) == (0, "(1) unstall")
    assert {re.match(r"http://([^/]+)", url)[1] for url in urls} == {str(stage.address)}


def test_it_says_when_it_has_lost_the_proxy_and_comes_back_by_itself(tmp_path, page):
    with staged(tmp_path) as stage:
        stage.live.open = [flow()]
        visit(page, stage)
        expect(page.get_by_label("Kill flow")).to_be_enabled()
    expect(page.get_by_role("alert")).to_contain_text("Lost the proxy")
    expect(page).to_have_title("(offline) unstall")
    expect(page.get_by_label("Kill flow")).to_be_disabled()
    with staged(tmp_path, port=stage.address.port):
        expect(page).to_have_title("unstall")
        expect(page.get_by_role("alert")).to_be_empty()
