import re

from playwright.sync_api import expect

from tests.admin.stage import staged
from tests.report.making import finished, flow, request, whole
from unstall.records.lifecycle import Started, Step
from unstall.records.views import Deadline

MARKUP = "<img src=x onerror=\"document.title='owned'\">"


def test_it_follows_an_agent_live_and_counts_attention_in_the_title(stage, page):
    page.goto(f"http://{stage.address}/")
    expect(page.locator("#link")).to_contain_text("Live")
    stage.emit(Started(request=(made := request())))
    row = page.locator("#agents tr")
    expect(row).to_contain_text("working")
    expect(page.locator("#agents-empty")).to_be_hidden()

    timeline = (Step(1, "head"), Step(2, "content"), Step(302, "stall:idle"), Step(302, "end:aborted"))
    stage.emit(finished(made, "stall", timeline=timeline))
    expect(page).to_have_title("(1) unstall")
    expect(row.locator(".pill")).to_have_css("color", "rgb(196, 38, 46)")
    page.emulate_media(color_scheme="dark")
    expect(row.locator(".pill")).to_have_css("color", "rgb(255, 116, 121)")
    expect(page.locator("#stalls h3")).to_have_text("openai 1 stalled, 0 rescued")
    page.locator("#stalls summary").press("Enter")
    expect(page.get_by_text("302s stall:idle")).to_be_visible()

    stage.emit(*whole(model="metered"))
    expect(page).to_have_title("unstall")
    expect(row).to_contain_text("changed from big")
    expect(page.get_by_text("302s stall:idle")).to_be_visible()


def test_the_bar_runs_and_kill_works_by_keyboard_across_updates(stage, page):
    def waiting(left):
        return flow(id="f1", age_seconds=9, deadline=Deadline(kind="idle", limit_seconds=100, remaining_seconds=left))

    stage.live.open = [waiting(90)]
    page.goto(f"http://{stage.address}/")
    bar = page.get_by_role("progressbar")
    expect(bar).to_have_attribute("aria-valuenow", "10")
    page.keyboard.press("Tab")
    expect(page.get_by_label("Kill flow f1")).to_be_focused()
    stage.live.open = [flow(id="f2"), waiting(25)]
    expect(bar).to_have_attribute("aria-valuenow", "75")
    page.keyboard.press("Enter")
    expect(page.locator("#flows li")).to_have_count(1)
    assert stage.live.killed == ["f1"]


def test_markup_from_the_wire_stays_text_and_nothing_loads_from_elsewhere(stage, page):
    urls = []
    page.on("request", lambda sent: urls.append(sent.url))
    names = dict.fromkeys(("model", "agent", "session", "provider"), MARKUP)
    stage.emit(*whole("stall", parent=MARKUP, **names))
    stage.live.open = [flow(diagnosis=MARKUP, **names)]
    page.goto(f"http://{stage.address}/")
    for section in ("agents", "flows", "stalls"):
        expect(page.locator(f"#{section} [data-slot=model]")).to_have_text(MARKUP)
    assert (page.locator("main img").count(), page.title()) == (0, "(1) unstall")
    assert {re.match(r"http://([^/]+)", url)[1] for url in urls} == {str(stage.address)}


def test_it_says_when_it_has_lost_the_proxy_and_comes_back_by_itself(tmp_path, page):
    with staged(tmp_path) as stage:
        stage.live.open = [flow()]
        page.goto(f"http://{stage.address}/")
        expect(page.get_by_role("button")).to_be_enabled()
    expect(page.get_by_role("alert")).to_contain_text("Lost the proxy")
    expect(page).to_have_title("(offline) unstall")
    expect(page.get_by_role("button")).to_be_disabled()
    with staged(tmp_path, port=stage.address.port):
        expect(page).to_have_title("unstall")
        expect(page.get_by_role("alert")).to_be_empty()


def test_off_loopback_it_works_with_the_token_as_a_password(netns, tmp_path, page):
    with staged(tmp_path, "0.0.0.0", admin_token="sesame") as stage:
        stage.live.open = [flow()]
        page.goto(f"http://me:sesame@{stage.address}/")
        page.get_by_role("button").click()
        expect(page.get_by_role("status")).to_contain_text("treated as stalled")
