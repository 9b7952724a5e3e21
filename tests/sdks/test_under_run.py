"""`unstall run` alone, with no other set-up, puts each HTTP stack behind the proxy at its provider's real host."""

import pytest

from tests.sdks import harness
from tests.support.proxy import UNSTALL, clean_environment
from tests.support.sampling import sampled


@pytest.mark.parametrize(
    "sdk",
    sampled(
        ["py-openai-chat", "py-anthropic", "py-google-genai", "py-boto3-converse", "js-openai-chat", "js-ai-anthropic"],
        "py-openai-chat",
        "js-ai-anthropic",
    ),
)
def test_an_unchanged_program_is_rescued(sdk, real_hosts, tmp_path):
    argv = [UNSTALL, "run", "--hold", "all", "--upstream-ca", real_hosts.ca_file, "--", *harness.command(sdk)]
    calls = harness.drive(argv, clean_environment(tmp_path), real_hosts, {"cut": (harness.first("cut"),)})
    assert calls["cut"].rescued, calls
