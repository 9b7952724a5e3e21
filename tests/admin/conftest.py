import pytest

from tests.admin.browser import chromium, watched_page
from tests.admin.stage import staged


@pytest.fixture
def stage(tmp_path):
    with staged(tmp_path) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running in this thread, so no test of the same module can call `asyncio.run`."""
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    with watched_page(browser) as opened:
        yield opened
