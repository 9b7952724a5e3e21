"""With default holding, an SDK's caller gets the whole answer or an exception, and never half an answer."""

import pytest

from tests.sdks.harness import DIALECTS, FIRST, STREAMING, failing, first, second
from tests.support.sampling import sampled

IDLE, PROGRESS = 1.0, 2.0
LIMITS = ("--idle-timeout", f"{IDLE}", "--progress-timeout", f"{PROGRESS}")
BREAKS = ("cut", "reset", "truncated")


@pytest.mark.parametrize("sdk", sampled(STREAMING, "py-openai-chat", "js-anthropic"))
def test_a_stall_before_content_is_replayed_and_one_after_it_raises(sdk, guarded):
    early = {
        f"{fault} at {point}": (first(fault, at=point),)
        for fault in ("silence", "heartbeats", *BREAKS)
        for point in ("request", "head", "preamble")
    }
    late = {
        f"{fault} at {point}{', half an event' * half}": (first(fault, at=point, half_event=half),)
        for fault in ("silence", "heartbeats", *BREAKS)
        for point in ("content", "answer")
        for half in ((False, True) if fault != "heartbeats" else (False,))
    }
    finished = {f"{fault} at the end": (first(fault, at="end"),) for fault in ("silence", "heartbeats", "cut", "reset")}
    if DIALECTS[sdk] == "gemini":
        # Its only terminator is the body's clean end, so a connection that breaks before that is a cut.
        late |= {name: finished.pop(name) for name in ("cut at the end", "reset at the end")}
    twice = {f"{fault} twice": (first(fault, at="preamble"),) * 2 for fault in ("no_head", "heartbeats", "truncated")}
    calls = guarded(*LIMITS).call(sdk, early | late | finished | twice)

    def raised(call):
        limit = {"silence": IDLE, "heartbeats": PROGRESS}.get(call.replies[0].fault, 0)
        return call.error and call.seconds >= limit and len(call.requests) == len(call.replies)

    assert failing({name: calls[name] for name in early}, lambda call: call.rescued) == {}
    assert failing({name: calls[name] for name in late | twice}, raised) == {}
    assert failing({name: calls[name] for name in finished}, lambda call: call.untouched) == {}
    assert failing({name: calls[name] for name in late}, lambda call: FIRST.text.startswith(call.text)) == {}


@pytest.mark.parametrize(
    "sdk", sampled(["py-openai-chat", "py-openai-responses", "py-anthropic", "py-google-genai"], "py-anthropic")
)
def test_a_stall_that_outlasts_the_held_head_is_still_replayed(sdk, guarded):
    stall = first("silence", at="preamble")
    cases = {"replayed": (stall,), "refused": (stall, second(error="rate_limit", message="slow down"))}
    calls = guarded(*LIMITS, head_wait=0.1).call(sdk, cases)
    assert calls["replayed"].rescued, calls
    # Had the first head not gone out by then, the caller would have been given the 429.
    assert "unstall: the provider failed (rate_limit)" in (calls["refused"].error or ""), calls
