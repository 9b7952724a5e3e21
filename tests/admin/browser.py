"""Headless Chromium."""

from contextlib import contextmanager

from tests.support import needs

# The page polls, and wakes its buttons, after a second. No test depends on that length.
HURRY = "{ const wait = setTimeout; setTimeout = (action, ms) => wait(action, ms === 1000 ? 300 : ms); }"


@contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    program = needs.program("chromium")
    expect.set_options(timeout=30_000)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=["--no-proxy-server"]) as browser,
    ):
        yield browser


@contextmanager
def watched_page(browser):
    """A script error or a breach of the content policy fails the test."""
    problems = []
    with browser.new_context() as context:
        context.on("weberror", lambda raised: problems.append(str(raised.error)))
        context.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        context.add_init_script(HURRY)
        yield context.new_page()
    assert problems == []
