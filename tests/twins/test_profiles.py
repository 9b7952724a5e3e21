"""Clients are told apart by the headers that they really send."""

import pytest

from unstall.dialects.base import Filler
from unstall.guard.policy.profiles import SameRetry, profile_for


@pytest.mark.parametrize(
    ("headers", "name"),
    [
        ({"user-agent": "QwenCode/0.24.4 (linux; x64)"}, "qwen-code"),
        ({"user-agent": "OpenAI/JS 6.26.0", "x-openrouter-title": "pi"}, "pi"),
        ({"user-agent": "OpenAI/JS 6.26.0", "x-openrouter-title": "pixel"}, "openai-js"),
        ({"user-agent": "litellm/1.81.10", "x-title": "Aider"}, "aider"),
        ({"user-agent": "node", "x-goog-api-client": "genai-js/0.24.1"}, "google-generative-ai"),
        ({"user-agent": "model-builder/1.12.0 grpc-node/1.12.0"}, "google-generative-ai"),
        ({"user-agent": "google-genai-sdk/3.12.0 gl-python/3.13.0"}, "google-genai"),
        ({"user-agent": "ai-sdk-openai/4.0.133 ai-sdk-provider-utils/5.0.91 node.js/24"}, "ai-sdk"),
        ({"user-agent": "node"}, "node"),
        ({"user-agent": "AnthropicClientImpl/Java 2.57.0"}, "anthropic-java"),
    ],
)
def test_a_client_is_known_by_whichever_header_names_it(headers, name):
    assert profile_for(headers).name == name


@pytest.mark.parametrize("user_agent", ["AnthropicClientImpl/Java 2.57.0", "node", ""])
def test_no_gemini_or_bedrock_filler_goes_to_a_client_that_is_not_known_to_take_it(user_agent):
    risky = {Filler.BLANK_LINE, Filler.EMPTY_TEXT, Filler.UNKNOWN_FRAME, Filler.PING}
    assert not profile_for({"user-agent": user_agent}).harmless_fillers & risky


def test_only_the_first_series_of_opencode_retries_with_the_same_request():
    assert profile_for({"user-agent": "opencode/1.19.5 (linux; x64)"}).same_retry is SameRetry.ALWAYS
    assert profile_for({"user-agent": "opencode/latest/2.2.5/cli"}).same_retry is SameRetry.NEVER
