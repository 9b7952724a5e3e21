"""An agent with a timer of its own waits no longer through unstall, unless the wire shows work."""

from dataclasses import replace

import pytest

from tests.support.agents import AGENTS
from tests.twins.harness import Case, failing, play, rescued, untouched, worse
from unstall.rehearsal.outages import Outage
from unstall.rehearsal.replies import Reply

pytestmark = pytest.mark.slow

STALLS = {"no head": Reply("no_head"), "before content": Reply("silence", at="preamble"), "mid-text": Reply("silence")}
SHORT_TIMERS = {
    "claude-code": {"CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS": "15000"},
    "qwen-code": {"QWEN_STREAM_IDLE_TIMEOUT_MS": "15000"},
}


@pytest.mark.timeout(900)
def test_with_default_timers_it_is_going_again_no_later(tmp_path):
    """The provider stalls every attempt for 100 s, so no hedge can help, and only a timer ends the wait."""

    def stalled(client, stall, **more):
        return Case(client, [Outage(STALLS[stall], 100)], patience=420, **more)

    cases = {
        f"{stall}: {client}": stalled(client, stall)
        for client in ("claude-code", "codex-sse", "gemini-cli")
        for stall in STALLS
    }
    for client in ("codex-ws", "opencode-1.19-anthropic", "qwen-code"):
        cases[f"mid-text: {client}"] = stalled(client, "mid-text")
    gateway = {"ANTHROPIC_BASE_URL": "https://localhost"}
    cases["a gateway on loopback"] = stalled("claude-code", "mid-text", env=gateway)
    # Alone, Codex waits for a head for ever.
    cases["no head: codex-sse"] = replace(cases["no head: codex-sse"], patience=330)
    never = {"never a head": Case("js-openai-chat", [Reply("no_head")], patience=420)}

    twins = play(tmp_path, cases | never, at_once=32)
    assert worse(twins) == {}
    assert failing({name: twins[name] for name in cases}, lambda twin: twin.answered(twin.through)) == {}
    assert "504" in twins["never a head"].through.error


def test_its_own_timer_still_fires_unless_a_tool_call_is_open(tmp_path):
    flags = ["--filler-interval", "1"]
    silent, working = {}, {}
    for client, env in SHORT_TIMERS.items():
        silent[client] = Case(client, [Reply("silence"), Reply(id="2")], env=env, flags=flags, period=15)
        slow_call = Reply(text="", tool=AGENTS[client].shell("true"), pause=30)
        working[f"{client} at work"] = Case(client, [slow_call, Reply(id="2")], env=env, flags=flags)
    working["pi, which has no timer"] = Case("pi-chat", [Reply(pause=30)], flags=flags)

    twins = play(tmp_path, silent | working)
    assert worse({name: twins[name] for name in silent}) == {}
    assert failing({name: twins[name] for name in silent}, rescued) == {}
    for client in SHORT_TIMERS:
        twin = twins[f"{client} at work"]
        assert (twin.alone.requests[0].hung_up, twin.through.requests[0].hung_up) == (True, False), twin
    assert untouched(twins["pi, which has no timer"])
