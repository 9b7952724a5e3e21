"""`--notify-command`: run a program with the event on its stdin."""

import asyncio
import os
import shlex
import shutil
import signal
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from unstall import no_proxy
from unstall.errors import SetupError
from unstall.notify.events import Notification
from unstall.notify.targets.base import NotifyTarget, Unavailable, target_name
from unstall.settings.model import SPECS, Settings, variable_name

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")
_SHELL_WORDS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"}


def build(settings: Settings, environ: Mapping[str, str]) -> list[NotifyTarget]:
    return [Command(settings.notify_command, settings, environ)] if settings.notify_command else []


class Command(NotifyTarget):
    def __init__(self, line: str, settings: Settings, environ: Mapping[str, str]) -> None:
        program, *arguments = _words(line)
        if not (found := shutil.which(os.path.expanduser(program), path=environ.get("PATH", os.defpath))):
            raise SetupError(f"--notify-command: cannot run {program!r}; give an executable file, or one on PATH")
        self._argv = [os.path.abspath(found), *arguments]
        self._environ = _environment(environ, settings.upstream_proxy)
        self.name = target_name("command", os.path.basename(program), shlex.join(self._argv))

    async def send(self, event: Notification) -> None:
        try:
            # Its output could hold a secret or spoil an agent's screen, and its own session spares it Ctrl-C.
            process = await asyncio.create_subprocess_exec(
                *self._argv,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.DEVNULL,
                stderr=asyncio.subprocess.DEVNULL,
                env=self._environ,
                start_new_session=True,
            )
        except OSError as error:
            raise Unavailable(f"the command did not start: {error.strerror}") from None
        try:
            await process.communicate(msgspec.json.encode(event) + b"\n")
        except asyncio.CancelledError:
            # macOS says "not permitted" for a group whose members have all ended.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
            raise
        if code := process.returncode:
            raise Unavailable(f"the command exited with {code}" if code > 0 else f"the command died of signal {-code}")


def _words(line: str) -> list[str]:
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise SetupError(f"--notify-command: {str(error).lower()}; quote it as you would in a shell") from None
    if not words or "\0" in line:
        raise SetupError("--notify-command: give a program and its arguments")
    if operator := next((word for word in words if word in _SHELL_WORDS and f" {word} " in f"{line} "), None):
        raise SetupError(f"--notify-command runs with no shell, so {operator} would not work; use sh -c '...'")
    return words


def _environment(environ: Mapping[str, str], upstream_proxy: str | None) -> dict[str, str]:
    """Any proxy variable could name an unstall, so only `--upstream-proxy` is passed on. Our secrets are not."""
    secrets = {variable_name(name) for name, spec in SPECS.items() if spec.secret}
    found = {
        name: value for name, value in environ.items() if name.lower() not in _PROXY_VARIABLES and name not in secrets
    }
    if upstream_proxy:
        theirs = [each.text for each in no_proxy.exemptions(found)]
        exempt = ",".join([*theirs, "localhost", "127.0.0.1", "::1"])
        for name, value in (("http_proxy", upstream_proxy), ("https_proxy", upstream_proxy), ("no_proxy", exempt)):
            found[name] = found[name.upper()] = value
    return found
