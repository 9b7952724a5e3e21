"""A hint names only causes that fit the command."""

import json

import pytest

from tests.report.making import request
from unstall.records.lifecycle import Started, Tunnelled
from unstall.report.store import Store
from unstall.runner.hints import bypass

CAUSES = ("Node before", "aiohttp", "Java", "--standalone", "unstall run -- opencode", "loopback", "beats ours")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("curl", ["loopback"]),
        ("node", ["Node before", "loopback"]),
        ("llm", ["aiohttp", "loopback"]),
        ("java", ["Java", "loopback"]),
        ("job.sh", ["--standalone", "unstall run -- opencode", "loopback"]),
        ("claude", []),
        ("codex", ["beats ours"]),
    ],
)
def test_the_causes_of_a_run_with_no_request(plan, tmp_path, command, expected):
    files = {"bin/llm": "#!/usr/bin/env python3\n", "bin/job.sh": "#!/bin/sh\n", "bin/opencode": ""}
    files["project/opencode.json"] = json.dumps({"provider": {"mine": {"api": "http://localhost:4000"}}})
    files["home/.codex/.env"] = "HTTPS_PROXY=http://proxy.corp.test:3128"
    planned = plan(files, {"PATH": "TMP/bin"}, [command])
    for program in (tmp_path / "bin").iterdir():
        program.chmod(0o755)
    said = "\n".join(bypass(Store().totals, planned, tmp_path))
    assert said.startswith("no provider request passed through")
    assert [cause for cause in CAUSES if cause in said] == expected


@pytest.mark.parametrize(
    ("call", "tunnelled", "bypassed"),
    [
        ({"model": "embedder"}, True, False),
        ({}, False, False),
        ({}, True, True),
        ({"host": "llm.corp.test"}, False, False),
        ({"host": "127.0.0.1"}, False, False),
        ({"host": "mirror.test"}, False, True),
    ],
)
def test_which_calls_that_generate_nothing_show_that_the_provider_was_reached(
    plan, tmp_path, call, tunnelled, bypassed
):
    store = Store()
    store.on_record(Started(request=request(**{"generates": False, "model": None} | call)))
    if tunnelled:
        store.on_record(Tunnelled(host="elsewhere.test", port=443))
    planned = plan(env={"A_BASE_URL": "http://127.0.0.1:4000"}, guard_host=["*.corp.test"])
    assert bool(bypass(store.totals, planned, tmp_path)) is bypassed
