"""Finding the user's own gateways."""

import json

import pytest

from tests.runner.running import launched
from unstall.agents import ollama

OPENCODE = """{
  // "baseURL": "https://commented.test"
  "$schema": "https://opencode.ai/config.json", /* a note, with a comma */
  "provider": {"mine": {"name": "a \\" // quote,]", "options": {"baseURL": "https://LLM.corp.test:8443/v1",},},},
  "mcp": {"tools": {"url": "https://mcp.test", "endpoint": "https://mcp.test"}},
}"""
CODEX = """
openai_base_url = "https://front.test/v1"
[model_providers.mine]
base_url = "https://llm.corp.test/v1"
[mcp_servers.tools]
base_url = "https://mcp.test"
"""


def opencode(url):
    return {"project/opencode.json": json.dumps({"provider": {"mine": {"options": {"baseURL": url}}}})}


@pytest.mark.parametrize(
    ("file", "env"),
    [
        ("home/.config/opencode/opencode.json", {}),
        ("xdg/opencode/opencode.jsonc", {"XDG_CONFIG_HOME": "TMP/xdg"}),
        ("project/opencode.jsonc", {}),
        ("project/deep/.opencode/opencode.json", {}),
        ("any.json", {"OPENCODE_CONFIG": "TMP/any.json"}),
        ("dir/opencode.json", {"OPENCODE_CONFIG_DIR": "TMP/dir"}),
        ("unrelated.json", {"OPENCODE_CONFIG_CONTENT": OPENCODE}),
    ],
)
def test_opencodes_gateways_are_guarded_and_nothing_else_in_its_config(plan, file, env):
    assert plan({file: OPENCODE}, env, guard_host=["mine.test"]).settings.guard_host == ("mine.test", "llm.corp.test")


@pytest.mark.parametrize(
    ("file", "env"), [("home/.codex/config.toml", {}), ("codex/config.toml", {"CODEX_HOME": "TMP/codex"})]
)
def test_codexs_gateways_are_guarded_and_nothing_else_in_its_config(plan, file, env):
    assert plan({file: CODEX}, env).settings.guard_host == ("front.test", "llm.corp.test")


@pytest.mark.parametrize("text", ["{", "[]", "[" * 100_000], ids=["cut", "a list", "deep"])
def test_a_broken_config_is_named_and_the_others_are_still_read(plan, caplog, text):
    assert plan({"project/opencode.json": text, "home/.codex/config.toml": CODEX}).settings.guard_host
    assert "opencode.json" in caplog.text


def test_a_config_can_take_its_url_from_a_variable(plan):
    assert plan(opencode("{env:LLM}/v1"), {"LLM": "https://llm.test"}).settings.guard_host == ("llm.test",)
    assert not plan(opencode("{env:LLM_BASE_URL}"), {"LLM_BASE_URL": "http://localhost:4000"}, ["opencode"]).notes


def test_a_loopback_url_in_a_config_is_overridden_unless_it_is_our_listener(plan, tmp_path):
    planned = plan(opencode("http://localhost:11434/v1"), {"OPENCODE_CONFIG_CONTENT": '{"model": "m",}'}, ["opencode"])
    inline = json.loads(launched(planned, tmp_path).environ["OPENCODE_CONFIG_CONTENT"])
    assert inline == {"model": "m", "provider": {"mine": {"options": {"baseURL": "http://127.0.0.1:7/v1"}}}}
    reverse = ["127.0.0.1:11435=http://localhost:11434"]
    assert not plan(opencode("http://127.0.0.1:11435/v1"), command=["opencode"], reverse=reverse).local_urls


def test_ollama_on_its_default_port_is_guarded_while_it_runs(plan, idle_socket):
    assert not plan().local_variables
    idle_socket.listen()
    assert set(plan().local_variables) == {"OLLAMA_HOST", "OLLAMA_API_BASE"}
    assert set(plan(env={"OLLAMA_HOST": "gpu.test"}).local_variables) == {"OLLAMA_API_BASE"}
    assert not plan(command=["ollama", "launch", "opencode"]).local_variables
    assert set(plan({"project/.env": "OLLAMA_API_BASE=http://gpu.test"}).local_variables) == {"OLLAMA_HOST"}


@pytest.mark.parametrize(
    ("name", "value", "origin", "rewritten"),
    [
        ("OPENAI_BASE_URL", "http://127.0.0.1:4000/v1", "http://127.0.0.1:4000", "http://127.0.0.1:7/v1"),
        ("X_API_BASE", "https://u:p@localhost/a/?b=c", "https://localhost:443", "http://u:p@127.0.0.1:7/a/?b=c"),
        ("X_BASE_URL", "http://[::1]:4000", "http://[::1]:4000", "http://127.0.0.1:7"),
        ("OLLAMA_HOST", "0.0.0.0", "http://127.0.0.1:PORT", "http://127.0.0.1:7"),
        ("OLLAMA_HOST", ":9000", "http://127.0.0.1:9000", "http://127.0.0.1:7"),
        ("OLLAMA_HOST", "localhost:9000/path", "http://localhost:9000", "http://127.0.0.1:7/path"),
    ],
)
def test_a_loopback_variable_is_pointed_at_a_listener_and_keeps_the_rest(
    plan, tmp_path, name, value, origin, rewritten
):
    planned = plan(env={name: value})
    assert [listener.url for listener in planned.settings.reverse] == [origin.replace("PORT", str(ollama.PORT))]
    assert launched(planned, tmp_path).environ[name] == rewritten


@pytest.mark.parametrize(
    "given",
    [
        {"env": {"A_BASE_URL": "https://llm.test", "B_BASE_URL": "/api", "OLLAMA_HOST": "[", "C": "http://localhost"}},
        {"env": {"OLLAMA_HOST": "127.0.0.1"}, "command": ["/usr/bin/ollama", "serve"]},
        {"env": {"A_BASE_URL": "http://localhost:9"}, "reverse": ["127.0.0.1:9=https://llm.test"]},
    ],
)
def test_other_variables_are_left_alone(plan, given):
    assert not plan(**given).local_variables


def test_only_a_flag_gives_a_run_a_fixed_port(plan):
    for_serve = {"unstall.toml": 'listen = "127.0.0.1:1"\nreverse = ["127.0.0.1:2=https://llm.test"]'}
    settings = plan(for_serve, {"UNSTALL_ADMIN": "127.0.0.1:3", "UNSTALL_TRANSPARENT": "127.0.0.1:4"}).settings
    assert (settings.listen.port, settings.admin.port, settings.reverse, settings.transparent) == (0, 0, (), None)
    settings = plan(for_serve, listen="127.0.0.1:5", admin="127.0.0.1:6").settings
    assert (settings.listen.port, settings.admin.port) == (5, 6)
