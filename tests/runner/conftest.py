import pytest

from tests.runner.running import Workplace
from unstall.rehearsal.provider import Provider


@pytest.fixture
def place(tmp_path):
    workplace = Workplace(tmp_path)
    yield workplace
    workplace.close()


@pytest.fixture
def fake(place):
    """The provider that the command's OPENAI_BASE_URL names."""
    with Provider() as provider:
        place.use(provider)
        yield provider
