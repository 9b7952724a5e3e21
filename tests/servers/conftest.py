import pytest

from tests.servers.servers import LiteLlm, LlamaCpp, Ollama
from tests.support.netns import isolated


@pytest.fixture(scope="package")
def all_servers(tmp_path_factory):
    with isolated():
        kinds = {"llama.cpp": LlamaCpp, "ollama": Ollama, "litellm": LiteLlm}
        servers = {name: kind(tmp_path_factory.mktemp(name)) for name, kind in kinds.items()}
        try:
            yield servers
        finally:
            for server in servers.values():
                if server.process:
                    server.kill()


@pytest.fixture
def servers(all_servers):
    """Each server by name, running. Name it before any fixture that opens a socket or starts a process."""
    for server in all_servers.values():
        server.revive()
    return all_servers
