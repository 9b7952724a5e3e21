"""Drive a guard on a fake clock, and keep what its client and its provider would have seen."""

import json
from datetime import UTC, datetime

from unstall.dialects.classify import classify
from unstall.guard.actions import Abort, Connect, Disconnect, End, Note, Respond, Send, SendHead
from unstall.guard.attempt.body import Head
from unstall.guard.policy.plan import Incoming, Policy
from unstall.guard.stream import Guard
from unstall.records.lifecycle import Finished, Replayed, Stalled
from unstall.rehearsal.replies import Reply, ToolCall
from unstall.rehearsal.requests import sample

EPOCH = datetime(2026, 1, 1, tzinfo=UTC).timestamp()
STEP = 0.5
COMMENT = b": keep-alive\n\n"
OPENAI_SDK = "OpenAI/Python 3.76.1"
OPENCODE = "opencode/1.18.3 ai-sdk/provider-utils/4.0"
CLAUDE_CODE = "claude-cli/2.1.358 (external, sdk-cli)"
CODEX = "codex_exec/0.177.3"
GEMINI_CLI = "GeminiCLI/0.72.0/gemini-2.5-pro (linux; x64)"
TOOL = ToolCall("bash", {"command": "ls"})


def parts(dialect="chat", **reply):
    """A healthy stream as its preamble, its content and what finishes it."""
    answer = Reply(**reply)
    events = answer.events(dialect)
    first, last = answer.events_before("preamble", dialect), answer.events_before("answer", dialect)
    return events[:first], events[first:last], events[last:]


class World:
    """One proxy's policy and clock."""

    def __init__(self, **settings):
        self.now = 0.0
        self.records = []
        self.policy = Policy(emit=self.records.append, wall_clock=lambda: EPOCH + self.now, **settings)

    def request(
        self, dialect="chat", *, agent="curl/8", host="api.example.com", headers=None, path=None, body=None, **options
    ):
        call = sample(dialect, stream=options.pop("stream", True))
        headers = {"user-agent": agent} | (headers or {})
        body = body if isinstance(body, bytes) else json.dumps(call.json | (body or {})).encode()
        incoming = Incoming(host, 443, path or call.target, headers, body)
        call = classify(options.pop("method", "POST"), incoming.path, headers, body)
        plan = self.policy.plan(str(len(self.records)), incoming, call)
        return Exchange(self, options.pop("guard", Guard)(self.policy, plan, self.now), **options)


class Exchange:
    def __init__(self, world, guard, connects=True):
        self.world, self.guard, self._connects = world, guard, connects
        self.began = world.now
        self.attempts = self.disconnects = 0
        self.heads, self.pieces, self.notes, self.endings = [], [], [], []
        self.response = None
        self.do(guard.start(world.now))

    def do(self, actions):
        for action in actions:
            if not isinstance(action, Note | Disconnect):
                assert not self.endings, f"{action} after the end"
            match action:
                case Connect():
                    assert action.fresh == (self.guard.attempt.number > 1)
                    self.attempts += 1
                    if self._connects:
                        self.guard.connected(self.world.now)
                case Disconnect():
                    self.disconnects += 1
                case SendHead():
                    assert not self.heads
                    self.heads.append((self.world.now - self.began, action.decoded))
                case Send():
                    assert self.heads
                    self.pieces += action.pieces
                case Note():
                    self.notes.append(action.text)
                case Respond():
                    assert not self.heads
                    self.response = action
                    self.endings.append(action.status)
                case End() | Abort():
                    self.endings.append("clean" if isinstance(action, End) else "abort")
        return self

    def head(self, status=200, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return self.do(self.guard.head(self.world.now, Head(status, headers)))

    def send(self, *pieces):
        for piece in pieces:
            self.do(self.guard.data(self.world.now, piece))
        return self

    def end(self):
        return self.do(self.guard.end(self.world.now))

    def answer(self, dialect="chat", **reply):
        return self.head().send(*Reply(**reply).events(dialect)).end()

    def broke(self, kind):
        return self.do(self.guard.broke(self.world.now, kind, "a test"))

    def leave(self):
        return self.do(self.guard.client_left(self.world.now))

    def wait(self, seconds, heartbeat=None, every=15):
        for step in range(1, round(seconds / STEP) + 1):
            self.world.now += STEP
            if heartbeat and step * STEP % every == 0:
                self.send(heartbeat)
            self.do(self.guard.tick(self.world.now))
        return self

    def wait_for_verdict(self, **heartbeats):
        """The next verdict's kind, and the seconds until it."""
        before, began = len(self.verdicts), self.world.now
        while len(self.verdicts) == before:
            assert self.world.now - began < 20_000, "it hangs"
            self.wait(heartbeats.get("every", 15) if heartbeats else STEP, **heartbeats)
        return self.verdicts[before].kind, self.verdicts[before].at - EPOCH - began

    def _records(self, kind):
        return [r for r in self.world.records if isinstance(r, kind) and r.request is self.guard.plan.request]

    @property
    def verdicts(self):
        return self._records(Stalled)

    @property
    def replays(self):
        return [record.result for record in self._records(Replayed)]

    @property
    def finished(self):
        [record] = self._records(Finished)
        return record

    @property
    def body(self):
        return b"".join(self.pieces)

    @property
    def ending(self):
        return self.endings[0] if self.endings else None
