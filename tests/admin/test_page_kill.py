"""The page's Kill button hits the attempt that the user saw, once."""

from playwright.sync_api import expect

from tests.admin.browser import flow_ids, row_of, visit
from tests.report.making import flow, quiet_flow
from unstall.records.views import Deadline


def point_at(page, button):
    expect(button).to_be_enabled()
    button.hover()
    return button.bounding_box()


def click_there(page):
    page.mouse.down()
    page.mouse.up()


def replay_on_kill(stage):
    """As a proxy that is slow to check would: any kill ends the attempt that runs, and starts the next."""

    def kill(flow_id, attempt=None):
        [running] = stage.live.open
        stage.live.killed.append((flow_id, attempt))
        stage.live.open = [flow(id=flow_id, attempt=running.attempt + 1)]
        return True

    stage.live.kill = kill


def test_no_button_slides_under_the_pointer_when_a_row_above_ends(stage, page):
    above, stuck, healthy = quiet_flow(90, id="above"), quiet_flow(67, id="stuck"), flow(id="healthy")
    stage.live.open = [above, stuck, healthy]
    visit(page, stage)
    place = point_at(page, page.get_by_label("Kill flow stuck"))
    stage.live.open = [stuck, healthy, quiet_flow(500, id="worse")]
    expect(flow_ids(page)).to_have_text(["above", "stuck", "worse", "healthy"])
    assert page.get_by_label("Kill flow stuck").bounding_box() == place
    click_there(page)
    expect(row_of(page, "stuck").get_by_role("status")).to_have_text("Killed attempt 1. The request has ended.")
    click_there(page)
    page.mouse.move(0, 0)
    expect(row_of(page, "above")).to_have_count(0)
    assert stage.live.killed == ["stuck"]


def test_a_button_that_has_just_moved_kills_nothing(stage, page):
    """The pointer is still on its way to the list, so no row is held."""
    page.clock.install(time=0)
    page.clock.pause_at(3600)
    stage.live.open = [quiet_flow(67, id="stuck"), flow(id="healthy", bytes=1)]
    visit(page, stage)
    stage.live.open[1] = flow(id="healthy", bytes=2)
    page.clock.run_for(1000)
    expect(row_of(page, "healthy")).to_contain_text("2 B")
    expect(page.get_by_label("Kill flow healthy")).to_be_enabled()
    aim = page.get_by_label("Kill flow stuck").bounding_box()

    del stage.live.open[0]
    page.clock.run_for(1000)
    expect(flow_ids(page)).to_have_text(["healthy"])
    page.mouse.click(aim["x"] + 9, aim["y"] + 9)
    expect(page.get_by_role("status")).to_have_text("Nothing was killed: this row had just changed.")
    assert stage.live.killed == []


def test_a_double_click_spares_the_replay(stage, page):
    stage.live.open = [quiet_flow(67)]
    replay_on_kill(stage)
    visit(page, stage)
    button = page.get_by_label("Kill flow f1")
    button.dblclick()
    expect(page.get_by_role("status")).to_have_text("Killed attempt 1. Attempt 2 has taken its place.")
    assert stage.live.killed == [("f1", 1)]
    button.click()
    expect(page.get_by_role("status")).to_contain_text("Killed attempt 2.")
    assert stage.live.killed == [("f1", 1), ("f1", 2)]


def test_a_kill_of_an_attempt_that_has_ended_says_so_in_its_row(stage, page):
    stage.live.flows = lambda: [quiet_flow(67)]
    stage.live.open = [flow(attempt=2)]
    visit(page, stage)
    page.get_by_label("Kill flow f1").click()
    expect(row_of(page, "f1")).to_contain_text("Nothing was killed: that attempt has already ended.")
    assert stage.live.killed == []


def test_kill_works_with_seven_tabs_open(stage, page):
    stage.live.open = [quiet_flow(67)]
    for tab in [*(page.context.new_page() for _ in range(6)), page]:
        visit(tab, stage)
    page.get_by_label("Kill flow f1").click()
    expect(page.get_by_role("status")).to_contain_text("Killed attempt 1.")


def test_the_bar_runs_and_kill_works_by_keyboard_across_updates(stage, page):
    def waiting(left):
        return flow(id="f1", age_seconds=9, deadline=Deadline(kind="idle", limit_seconds=100, remaining_seconds=left))

    stage.live.open = [waiting(90)]
    visit(page, stage)
    bar = page.get_by_role("progressbar")
    expect(bar).to_have_attribute("aria-valuenow", "10")
    page.get_by_role("searchbox").press("Tab")
    expect(page.get_by_label("Kill flow f1")).to_be_focused()
    stage.live.open = [quiet_flow(67, id="f2"), waiting(25)]
    expect(bar).to_have_attribute("aria-valuenow", "75")
    expect(page.get_by_label("Kill flow f1")).to_be_enabled()
    page.keyboard.press("Enter")
    expect(row_of(page, "f1")).to_contain_text("Killed attempt 1.")
    assert stage.live.killed == ["f1"]
