"""A real `opencode serve`, whose agents are configured for model a. Only inside `tests.support.netns`."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass

import httpx

from tests.notify.rig import eventually
from tests.support import needs
from tests.support.recipes import Recipe

URL = "http://127.0.0.1:4096"
PASSWORD = "PLANTED"
RULE = "Answer in Latin."
SELECTION = {"agent": "plan", "model": {"providerID": "fake", "id": "b", "variant": "high"}}


@dataclass(frozen=True)
class OpencodeServer(Recipe):
    series: str
    provider_url: str

    def recipe(self, home, prompt):
        fake = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"apiKey": "dummy", "baseURL": f"{self.provider_url}/v1"},
            "models": {"a": {}, "b": {"variants": {"high": {"reasoningEffort": "high"}}}},
        }
        config = {"model": "fake/a", "agent": {name: {"model": "fake/a"} for name in ("build", "plan")}}
        path = home / "opencode.json"
        path.write_text(json.dumps(config | {"share": "disabled", "snapshot": False, "provider": {"fake": fake}}))
        env = dict.fromkeys(("OPENCODE_DISABLE_AUTOUPDATE", "OPENCODE_DISABLE_MODELS_FETCH"), 1)
        env |= dict.fromkeys(("OPENCODE_SERVER_PASSWORD", "OPENCODE_PASSWORD"), PASSWORD)
        program = needs.npm(f"opencode-{self.series}-linux-x64/bin/opencode")
        return [program, "serve", "--port", 4096], env | {"OPENCODE_CONFIG": path, "npm_config_offline": "true"}


class V1Conversation:
    """In a project that is not the server's working folder, and switched to model b."""

    def __init__(self, client, folder):
        self.client, self.project = client, {"directory": str(folder)}
        self.id = self.call("POST", "/session", json={"title": "t"})["id"]

    def call(self, method, path, **options):
        response = self.client.request(method, path, params=self.project, **options).raise_for_status()
        return response.content and response.json()

    def say(self, text):
        choice = {"agent": "plan", "model": {"providerID": "fake", "modelID": "b"}, "variant": "high"}
        choice |= {"system": RULE, "tools": {"webfetch": False}}
        self.call("POST", f"/session/{self.id}/prompt_async", json=choice | {"parts": [{"type": "text", "text": text}]})

    def stop(self):
        self.call("POST", f"/session/{self.id}/abort")

    def describe(self):
        return self.call("GET", f"/session/{self.id}")


class V2Conversation(V1Conversation):
    def __init__(self, client, folder):
        self.client, self.project = client, {}
        self.id = self.call("POST", "/api/session", json={"title": "t", "location": {"directory": str(folder)}})[
            "data"
        ]["id"]
        for name, value in SELECTION.items():
            self.call("POST", f"/api/session/{self.id}/{name}", json={name: value})

    def say(self, text):
        self.call("POST", f"/api/session/{self.id}/prompt", json={"text": text})

    def stop(self):
        self.call("POST", f"/api/session/{self.id}/interrupt")

    def describe(self):
        return self.call("GET", f"/api/session/{self.id}")["data"]


@contextmanager
def serving(series, provider_url, folder):
    """Yields a function that starts a conversation."""
    launch = OpencodeServer(series, provider_url).launch(folder)
    project = folder / "my projéct"
    project.mkdir()
    with (
        subprocess.Popen(
            launch.argv, env=launch.env, cwd=launch.cwd, stdin=subprocess.DEVNULL, process_group=0
        ) as server,
        httpx.Client(base_url=URL, auth=("opencode", PASSWORD), trust_env=False, timeout=90) as client,
    ):
        try:
            eventually(lambda: _answers(client))
            yield lambda: (V2Conversation if series == "2" else V1Conversation)(client, project)
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def _answers(client):
    try:
        return client.get("/api/session/active", timeout=2).is_success
    except httpx.TransportError:
        return False
