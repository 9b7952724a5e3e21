import pytest

from tests.admin.stage import staged
from tests.support import needs


@pytest.fixture
def stage(tmp_path):
    with staged(tmp_path) as running:
        yield running


@pytest.fixture
def page():
    """A page in headless Chromium. A script error or a breach of the content policy fails the test."""
    from playwright.sync_api import expect, sync_playwright

    chromium = needs.program("chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])
        opened = browser.new_page()
        problems = []
        opened.on("pageerror", lambda error: problems.append(str(error)))
        opened.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        yield opened
        browser.close()
    assert problems == []
