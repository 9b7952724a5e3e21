"""Use unstall as a script would, and list all that it could rely on: flags, JSON fields, metrics and variables.

`python -m tests.compat.probe` does so with the released commit, and writes what it finds into released/.
"""

import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.proxy import UNSTALL, Proxy, clean_environment, wait_until
from unstall.rehearsal.provider import Provider
from unstall.rehearsal.replies import Reply
from unstall.rehearsal.requests import sample

COMMIT = "3a14e04311aa2e4b6587686fc7adc59155ba572c"
ROOT = Path(__file__).parents[2]
RELEASED = Path(__file__).with_name("released")
LIST_FLAGS = """
import importlib, typer
from unstall.cli.main import COMMANDS
app = typer.Typer()
for name in COMMANDS:
    importlib.import_module(f"unstall.cli.{name}").register(app)
def walk(path, command):
    for parameter in command.params:
        for flag in (*parameter.opts, *parameter.secondary_opts):
            if flag.startswith("-") and path:
                print("flag", *path, flag)
    for name, inner in getattr(command, "commands", {}).items():
        walk((*path, name), inner)
walk((), typer.main.get_command(app))
"""
ROUTES = ("/api/status", "/api/flows", "/api/history", "/api/history?summary=true", "/api/outbox")
_TOOL = {"name": "read", "input_schema": {"type": "object"}}
_JSON_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", list: "list", dict: "object"}


def check_out(folder):
    """The variables that make `unstall` the released one. None if this copy has no such commit."""
    if not shutil.which("git"):
        return None
    archive = subprocess.run(["git", "archive", COMMIT, "proxy", "addons"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        return None
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": str(folder / "proxy")}


def unstall(folder, *words, env=None, check=True):
    options = {"env": clean_environment(folder) | (env or {}), "cwd": folder, "timeout": 120}
    done = subprocess.run([UNSTALL, *words], capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, done.stderr
    return done.stdout


def ask(client, provider, model="big"):
    request = sample("anthropic", model=model)
    headers = {"user-agent": "claude-cli/2.0.0", "x-claude-code-session-id": "one"}
    with suppress(httpx.TransportError):
        return client.post(provider.url + request.target, json=request.json | {"tools": [_TOOL]}, headers=headers)


def fields(path, value):
    """Each field, and its type where it is not null."""
    yield path
    if value is not None:
        yield f"{path}: {_JSON_TYPES[type(value)]}"
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from fields(f"{path}.{name}", inner)
    if isinstance(value, list):
        for inner in value:
            yield from fields(f"{path}[]", inner)


def series(text):
    """The labels that name a host or a hash are given without their values."""
    for family in text_string_to_metric_families(text):
        for each in family.samples:
            labels = [
                name if name in ("provider", "target") else f"{name}={value}" for name, value in each.labels.items()
            ]
            yield f"metric {family.type} {each.name} {' '.join(sorted(labels))}"


def surface(folder, env=None):
    """It leaves a used home in `folder`."""
    environ = clean_environment(folder) | (env or {})
    flags = subprocess.run([sys.executable, "-c", LIST_FLAGS], env=environ, capture_output=True, text=True, check=True)
    found = set(flags.stdout.splitlines())
    # It keeps each event, and then fails, so that the outbox has something to show.
    notify = ["--notify-command", "sh -c 'cat >> \"$HOME/events\"; false'", "--notify-give-up", "0.1"]
    notify += ["--notify-on", "stall", "--notify-on", "model_changed", "--failed-after", "0"]
    with Provider() as provider:
        proxy = Proxy(folder, "--guard-host", "127.0.0.1", "--upstream-ca", provider.ca_file, *notify, env=env)
        try:
            found.update(_while_serving(proxy.wait_until_listening(), provider, folder, env))
        finally:
            proxy.stop()
    for line in proxy.log.splitlines():
        event = json.loads(line)
        if event["event"] in ("listening", "stall", "rescued", "provider_error", "model_changed"):
            found.update(fields(f"log {event['event']}", event))
    found.update(fields("notification", json.loads((folder / "events").read_text().splitlines()[0])))
    for words in (["history"], ["history", "--summary"], ["outbox"], ["config"]):
        listed = json.loads(unstall(folder, *words, "--home", proxy.home, "--json", env=env))
        found.update(fields(" ".join(["json", *words]), listed))
    result = unstall(folder, "run", "--home", proxy.home, "--emit-result", "--", "true", env=env)
    found.update(fields("json result", json.loads(result)))
    return found


def _while_serving(proxy, provider, folder, env):
    provider.queue(Reply(), Reply("cut", at="preamble"), Reply(), Reply(error="rate_limit"))
    provider.queue(Reply("silence", at="content"))
    with (
        ThreadPoolExecutor(1) as pool,
        proxy.client() as client,
        httpx.Client(base_url=proxy.admin_url, trust_env=False, timeout=60) as admin,
    ):
        for model in ("big", "big", "small"):
            ask(client, provider, model)
        pool.submit(ask, client, provider, "small")
        [flow] = wait_until(lambda: [each for each in proxy.api("/api/flows") if each["phase"] == "streaming"])
        wait_until(lambda: any(each["state"] == "undelivered" for each in proxy.api("/api/outbox")))
        for route in ROUTES:
            yield from fields(f"GET {route}", proxy.api(route))
        for route in ("/", "/healthz", "/ca.pem", "/metrics"):
            response = admin.get(route)
            yield f"GET {route} {response.status_code} {response.headers['content-type']}"
        yield from series(admin.get("/metrics").text)
        with admin.stream("GET", "/api/events") as events:
            data = next(line for line in events.iter_lines() if line.startswith("data:"))
        yield from fields("GET /api/events", json.loads(data.removeprefix("data:")))
        for command in ("status", "flows"):
            listed = json.loads(unstall(folder, command, "--home", proxy.home, "--json", env=env))
            yield from fields(f"json {command}", listed)
        yield from fields("POST /api/flows/ID/kill", admin.post(f"/api/flows/{flow['id']}/kill").json())
    wait_until(lambda: all(each["state"] == "undelivered" for each in proxy.api("/api/outbox")))


def _steady(facts):
    """Whether an event is still pending, and so has a next try, depends on the moment."""
    return (fact for fact in facts if "next_try_at:" not in fact)


def record_release(folder):
    env = check_out(folder / "source")
    assert env, f"this clone lacks the commit {COMMIT}"
    facts = _steady(surface(folder, env))
    (RELEASED / "surface.txt").write_text("".join(f"{fact}\n" for fact in sorted(facts)))
    for name, words in (("history", ["history"]), ("summary", ["history", "--summary"]), ("outbox", ["outbox"])):
        (RELEASED / f"{name}.json").write_text(unstall(folder, *words, "--home", folder / "home", "--json", env=env))
    with closing(sqlite3.connect(folder / "home/private/unstall.db")) as database:
        (RELEASED / "database.sql").write_text("\n".join(database.iterdump()) + "\n")
    rows = json.loads(unstall(folder, "config", "--config", RELEASED / "config.toml", "--json", env=env))
    given = [f"{row['name']} {row['value']}\n" for row in rows if row["source"] != "default"]
    (RELEASED / "config.txt").write_text("".join(given))
    for script in ("stall_guard.py", "drill.py"):
        shutil.copy(folder / "source/addons" / script, RELEASED)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record_release(Path(scratch))
