"""How to run each real agent, headless, against the fake. Only inside `tests.support.netns`."""

import json
import os
import signal
import socket
import subprocess
import sys
from base64 import urlsafe_b64encode
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from websockets.sync.client import connect

from tests.support import needs
from unstall.rehearsal.replies import Reply, ToolCall
from unstall.rehearsal.requests import Dialect
from unstall.rehearsal.script import Head, Script

PROMPT = "Say the sentence."


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    env: dict[str, str]
    """The whole environment: a fresh HOME, dummy keys, and nothing of the caller's."""
    cwd: Path


class Agent:
    """`recipe` gives the command and its variables, `shell` a call of its shell tool, `answer` what it printed."""

    websocket = False

    def transcript(self, stdout):
        """The model's text of every turn."""
        return self.answer(stdout)

    def launch(self, folder, prompt=PROMPT):
        if [name for _, name in socket.if_nameindex() if name != "lo" and _is_up(name)]:
            raise RuntimeError("agents run only in a loopback-only namespace: use the `netns` fixture")
        home, work = folder / "home", folder / "work"
        home.mkdir(parents=True, exist_ok=True)
        work.mkdir(exist_ok=True)
        argv, env = self.recipe(home, prompt)
        base = {"HOME": home, "TMPDIR": home, "PATH": f"{needs.node().parent}:/usr/bin:/bin", "DO_NOT_TRACK": 1}
        return Launch([str(word) for word in argv], {name: str(value) for name, value in (base | env).items()}, work)


def _is_up(interface):
    shown = subprocess.run([needs.program("ip"), "link", "show", "up", "dev", interface], capture_output=True)
    return bool(shown.stdout)


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def json_lines(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


class ClaudeCode(Agent):
    def recipe(self, home, prompt):
        program = needs.npm("@anthropic-ai/claude-code-linux-x64/claude")
        options = ["--model", "claude-sonnet-4-5", "--output-format", "stream-json", "--verbose"]
        switches = ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER", "DISABLE_TELEMETRY")
        env = {"ANTHROPIC_API_KEY": "dummy", **dict.fromkeys(switches, 1)}
        return [program, "-p", prompt, *options, "--allowedTools", "Bash"], env

    def shell(self, command):
        return ToolCall("Bash", {"command": command})

    def answer(self, stdout):
        return "".join(event.get("result", "") for event in json_lines(stdout) if event["type"] == "result")

    def transcript(self, stdout):
        messages = [event["message"] for event in json_lines(stdout) if event["type"] == "assistant"]
        return "".join(block.get("text", "") for message in messages for block in message["content"])


def _chatgpt_login():
    account = {"chatgpt_account_id": "dummy", "chatgpt_user_id": "dummy", "chatgpt_plan_type": "plus"}
    claims = json.dumps({"exp": 4_000_000_000, "email": "dummy@example.com", "https://api.openai.com/auth": account})
    token = f"e30.{urlsafe_b64encode(claims.encode()).decode().rstrip('=')}.dummy"
    tokens = {"id_token": token, "access_token": token, "refresh_token": "dummy", "account_id": "dummy"}
    return {"auth_mode": "chatgpt", "tokens": tokens, "last_refresh": datetime.now(UTC).isoformat()}


@dataclass(frozen=True)
class Codex(Agent):
    websocket: bool = False
    chatgpt: bool = False
    """Logged in to ChatGPT, with made-up tokens, rather than holding an API key. It tries WebSocket first."""

    def recipe(self, home, prompt):
        program = needs.npm("@openai/codex-linux-x64/vendor/x86_64-unknown-linux-musl/bin/codex")
        lines = ['model="gpt-5"', "check_for_update_on_startup=false", "analytics.enabled=false"]
        lines.append("features.plugins=false")
        if self.chatgpt:
            _write(home / ".codex/auth.json", json.dumps(_chatgpt_login()))
        elif not self.websocket:
            table = 'name="sse", base_url="https://api.openai.com/v1", env_key="CODEX_API_KEY", wire_api="responses"'
            lines += ['model_provider="sse"', f"model_providers.sse={{{table}}}"]
        _write(home / ".codex/config.toml", "\n".join(lines))
        options = ["--skip-git-repo-check", "--json", "--sandbox", "workspace-write"]
        return [program, "exec", *options, prompt], {} if self.chatgpt else {"CODEX_API_KEY": "dummy"}

    def shell(self, command):
        return ToolCall("exec_command", {"cmd": command})

    def answer(self, stdout):
        items = [event["item"] for event in json_lines(stdout) if event["type"] == "item.completed"]
        return "".join(item["text"] for item in items if item["type"] == "agent_message")


class GeminiCli(Agent):
    def recipe(self, home, prompt):
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "tools": {"allowed": ["run_shell_command"]},
        }
        _write(home / ".gemini/settings.json", json.dumps(settings))
        env = {"GEMINI_API_KEY": "dummy", "GEMINI_CLI_NO_RELAUNCH": "true", "GEMINI_CLI_TRUST_WORKSPACE": "true"}
        program = needs.npm("@google/gemini-cli/bundle/gemini.js")
        return [needs.node(), program, "-m", "gemini-2.5-pro", "-p", prompt], env

    def shell(self, command):
        return ToolCall("run_shell_command", {"command": command})

    def answer(self, stdout):
        return stdout.strip()


_OPENCODE_PROVIDERS = {
    "anthropic": ("claude-sonnet-4-5", {"options": {"apiKey": "dummy"}}),
    "openai": ("gpt-5", {"options": {"apiKey": "dummy"}}),
    "compatible": (
        "deepseek-chat",
        {"npm": "@ai-sdk/openai-compatible", "options": {"apiKey": "dummy", "baseURL": "https://api.deepseek.com/v1"}},
    ),
}


@dataclass(frozen=True)
class Opencode(Agent):
    series: str
    provider: str

    @property
    def websocket(self):
        return (self.series, self.provider) == ("2", "openai")

    def recipe(self, home, prompt):
        model, entry = _OPENCODE_PROVIDERS[self.provider]
        providers = {self.provider: entry | {"models": {model: {}}}}
        config = {"autoupdate": False, "share": "disabled", "snapshot": False, "provider": providers}
        env = {f"OPENCODE_DISABLE_{what}": 1 for what in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD")}
        env |= {"OPENCODE_CONFIG": _write(home / "opencode.json", json.dumps(config)), "npm_config_offline": "true"}
        program = needs.npm(f"opencode-{self.series}-linux-x64/bin/opencode")
        # A title of our own spares the request that would make one.
        options = ["--format", "json", "--title", "t", "-m", f"{self.provider}/{model}"]
        # Version 2 would leave its requests to a shared background service.
        return [program, "run", *options, *(["--standalone"] if self.series == "2" else []), prompt], env

    def shell(self, command):
        return ToolCall("shell" if self.series == "2" else "bash", {"command": command, "description": "Run it"})

    def answer(self, stdout):
        return "".join(event["part"]["text"] for event in json_lines(stdout) if event["type"] == "text")


AGENTS = {
    "claude-code": ClaudeCode(),
    "codex-ws": Codex(websocket=True),
    "codex-sse": Codex(),
    "codex-chatgpt": Codex(chatgpt=True),
    "gemini-cli": GeminiCli(),
    **{f"opencode-{s}-{p}": Opencode(s, p) for s in ("1.18", "1.19") for p in _OPENCODE_PROVIDERS},
    **{f"opencode-2-{p}": Opencode("2", p) for p in ("anthropic", "openai")},
}


def is_turn(request):
    return request.dialect not in (Dialect.GENERIC, Dialect.TOKEN_COUNT)


def turns(provider):
    return [request for request in provider.requests if is_turn(request)]


def conversation(*replies):
    """For `provider.default`: these replies to the agent's turns, the last for ever, and 404 to its other calls."""
    left = list(replies or [Reply()])

    def pick(request):
        if request.path == "/backend-api/wham/accounts/check":
            routing = {"workspace_backend_origin": "https://chatgpt.com", "account_routing_override": "NO_CONSTRAINT"}
            return Script([Head(200, {}), json.dumps({"accounts": [{"id": "dummy", **routing}]}).encode()])
        if not is_turn(request):
            return Script([Head(404, {"content-length": "0"})])
        reply = left.pop(0) if len(left) > 1 else left[0]
        return reply(request) if callable(reply) else reply

    return pick


def repeat(request, proxy):
    """Send a real client's request again through this proxy, and return the bytes that the client would have read."""
    url = f"https://{request.headers['host']}{request.target}"
    headers = {name: value for name, value in request.headers.items() if name in ("user-agent", "content-encoding")}
    if not request.websocket:
        with proxy.client() as client:
            return client.post(url, headers=headers, content=request.body).content
    options = {"proxy": proxy.url, "ssl": proxy.context(), "user_agent_header": headers["user-agent"]}
    with connect(url.replace("https", "wss", 1), **options) as sock:
        sock.send(request.body.decode())
        received = ""
        while "response.completed" not in received:
            received += sock.recv(30)
        return received.encode()


@dataclass
class Running:
    agent: Agent
    process: subprocess.Popen
    folder: Path

    def wait(self, timeout=120):
        """The exit code."""
        try:
            return self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout} s\n{self}") from None

    def read(self, name):
        """`stdout`, `stderr`, or unstall's `log` or `result.json`."""
        path = self.folder / name
        return path.read_text(errors="replace") if path.exists() else ""

    @property
    def answer(self):
        return self.agent.answer(self.read("stdout"))

    @property
    def result(self):
        return json.loads(self.read("result.json"))

    def __str__(self):
        return "\n".join(f"--- {name}\n{self.read(name)[-3000:]}" for name in ("stdout", "stderr", "log"))


@contextmanager
def start(agent, provider, folder, *flags, guarded=True, prompt=PROMPT, env=None):
    """Run an agent under `unstall run FLAGS`, or by itself. On leaving, end whatever is left of it."""
    launch = agent.launch(folder, prompt)
    if guarded:
        files = ["--home", folder / "unstall", "--log-file", folder / "log", "--result", folder / "result.json"]
        options = [*files, "--log-format", "json", "--upstream-ca", provider.ca_file, *flags]
        argv, trust = [sys.executable, "-m", "unstall", "run", *options, "--", *launch.argv], {}
    else:
        argv, trust = launch.argv, dict.fromkeys(("NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE"), str(provider.ca_file))
    with (folder / "stdout").open("wb") as stdout, (folder / "stderr").open("wb") as stderr:
        process = subprocess.Popen(
            [str(word) for word in argv],
            env=launch.env | trust | (env or {}),
            cwd=launch.cwd,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    try:
        yield Running(agent, process, folder)
    finally:
        # SIGTERM first, which unstall passes on to a child in a group of its own.
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(15)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
