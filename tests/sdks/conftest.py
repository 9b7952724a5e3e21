import pytest

from tests.sdks import harness
from unstall.guard.policy.profiles import PROFILES


class Guarded:
    """A proxy in front of the fake, and SDK calls through it."""

    def __init__(self, provider, proxy, home):
        self.provider, self.proxy, self.home = provider, proxy, home

    def call(self, sdk, cases):
        trust = dict.fromkeys(("SSL_CERT_FILE", "AWS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"), self.proxy.ca_file)
        env = {"HOME": self.home, "HTTPS_PROXY": self.proxy.url, "NODE_USE_ENV_PROXY": 1, **trust}
        return harness.drive([*harness.command(sdk), self.provider.url], env, self.provider, cases)


@pytest.fixture
def guarded(provider, start_proxy, tmp_path):
    def start(*flags, head_wait=None):
        if head_wait is not None:
            tables = (f'[[client]]\nname = "{profile.name}"\nhead_wait = {head_wait}\n' for profile in PROFILES)
            (tmp_path / "clients.toml").write_text("".join(tables))
            flags += ("--config", str(tmp_path / "clients.toml"))
        return Guarded(provider, start_proxy(*flags), tmp_path)

    return start
