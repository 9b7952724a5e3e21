"""The known pitfalls of the installed agents. The only thing ever run is a program's `--version`."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from unstall.agents.config_files import configured_urls
from unstall.ca.variables import CA_VARIABLES
from unstall.doctor.finding import Finding, Level
from unstall.guard.policy.providers import KNOWN_HOSTS
from unstall.records.vocabulary import Hold
from unstall.runner.environment.local_servers import Server
from unstall.runner.environment.variables import NO_PROXY_VARIABLES, PROXY_VARIABLES
from unstall.settings.gateways import base_urls
from unstall.settings.model import Settings

VERSION_SECONDS = 15.0

type Version = tuple[int, ...]


def check_agents(settings: Settings, environ: Mapping[str, str], folder: Path) -> Iterator[Finding]:
    checks = {"node": _node, "opencode": _opencode}
    for name, check in checks.items():
        if not (program := _find(name, environ)):
            continue
        if version := _version(program, environ):
            yield check(version, ".".join(map(str, version)))
        else:
            yield Finding(name, Level.WARN, f"`{program} --version` gave no version", "reinstall it")
    if _find("claude", environ):
        yield from _claude(settings, environ, folder)
    if _find("codex", environ):
        yield Finding("codex", Level.OK, "installed; its WebSocket and SSE turns are both guarded")
    if _find("gemini", environ):
        yield _gemini(settings)
    for configured in configured_urls(environ, folder):
        yield from _gateway(settings, configured.source, configured.expanded(environ), found_by_run=True)


def _find(name: str, environ: Mapping[str, str]) -> str | None:
    return shutil.which(name, path=environ.get("PATH", ""))


def _version(program: str, environ: Mapping[str, str]) -> Version | None:
    try:
        done = subprocess.run(
            [program, "--version"], env=environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=VERSION_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(rb"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", done.stdout)
    return tuple(map(int, found.groups())) if found else None


def _node(version: Version, shown: str) -> Finding:
    if version >= (24,) or (22, 21) <= version < (23,):
        return Finding("node", Level.OK, f"{shown} honours the proxy variables")
    message = f"{shown} ignores the proxy variables, so your own Node programs go unguarded (the agents do not)"
    return Finding("node", Level.WARN, message, "use Node 22.21 or 24 and up, or point their base URL at --reverse")


def _opencode(version: Version, shown: str) -> Finding:
    if version >= (2,):
        message = f"{shown} calls providers from a shared background service, which a proxy does not reach"
        fix = "`unstall run -- opencode` adds --standalone; add it yourself in a script or with `unstall env`"
        return Finding("opencode", Level.NOTE, message, fix)
    if version < (1, 18, 27):
        message = f"{shown} has no timer of its own, and hangs for ever on a silent stream"
        return Finding("opencode", Level.NOTE, message, "always start it with `unstall run -- opencode`")
    return Finding("opencode", Level.OK, shown)


def _gemini(settings: Settings) -> Finding:
    if settings.hold is Hold.ALL:
        return Finding("gemini-cli", Level.OK, "installed")
    message = "after a retry, it prints the part of the answer that it already had again"
    return Finding("gemini-cli", Level.NOTE, message, "use --hold all where a script reads its output")


def _claude(settings: Settings, environ: Mapping[str, str], folder: Path) -> Iterator[Finding]:
    """Variables in Claude Code's settings files win over those that it is started with."""
    user = Path(environ.get("CLAUDE_CONFIG_DIR") or Path(environ.get("HOME") or Path.home()) / ".claude")
    files = [user / "settings.json", folder / ".claude/settings.json", folder / ".claude/settings.local.json"]
    findings = []
    for file in dict.fromkeys(filter(os.path.isfile, files)):
        try:
            theirs = {str(name): str(value) for name, value in json.loads(file.read_bytes()).get("env", {}).items()}
        except (OSError, ValueError, AttributeError, RecursionError):
            findings.append(Finding("claude-code", Level.WARN, f"{file} cannot be read", "check it, and try again"))
            continue
        if names := [name for name in (*PROXY_VARIABLES, *NO_PROXY_VARIABLES, *CA_VARIABLES) if name in theirs]:
            message = f"{file} sets {', '.join(names)}, which can undo what `unstall run` sets"
            findings.append(Finding("claude-code", Level.WARN, message, "export them in your shell instead"))
        for url in dict(base_urls(theirs)).values():
            findings += _gateway(settings, str(file), url, found_by_run=False)
    yield from findings or [Finding("claude-code", Level.OK, "installed; its settings leave the proxy alone")]


def _gateway(settings: Settings, source: str, url: str, *, found_by_run: bool) -> Iterator[Finding]:
    if not (server := Server.parse(url)) or server.is_among(settings.reverse):
        return
    host = server.address.host
    guarded = [*(glob for globs in KNOWN_HOSTS.values() for glob in globs), *settings.guard_host]
    if server.local:
        fix = f"add --reverse 127.0.0.1:PORT={server.origin} and put that port in the file"
        yield Finding("gateways", Level.WARN, f"{source} names {server.address}, and loopback bypasses a proxy", fix)
    elif not any(fnmatchcase(host, glob) for glob in guarded):
        level, who = (Level.NOTE, "`unstall serve`") if found_by_run else (Level.WARN, "unstall")
        yield Finding("gateways", level, f"{source} names {host}, which {who} only tunnels", f"add --guard-host {host}")
