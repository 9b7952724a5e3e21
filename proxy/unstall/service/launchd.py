"""A launchd agent. See launchd.plist(5) and launchctl(1)."""

import os
import plistlib
import re
import time
from pathlib import Path

from unstall.errors import SetupError
from unstall.service.manager import MARK, RESTART_SECONDS, Manager, Service, ServiceState, ask

LABEL = "local.unstall"
_UNLOAD_SECONDS = 120
# launchd has nothing like systemd's EnvironmentFile.
_WITH_VARIABLES = 'set -a; if [ -r "$0" ]; then . "$0"; fi; exec "$@"'
_OPEN_FILES = 10240
"""An agent starts with a limit of 256."""


class Launchd(Manager):
    def __init__(self) -> None:
        self._domain = f"gui/{os.getuid()}"
        self._target = f"{self._domain}/{LABEL}"
        self._log = Path.home() / "Library/Logs/unstall.log"
        self.file = Path.home() / f"Library/LaunchAgents/{LABEL}.plist"
        self.log_hint = str(self._log)
        self.reload_hint = f"launchctl kill HUP {self._target}"

    def render(self, service: Service) -> bytes:
        return plistlib.dumps(
            {
                "Comment": MARK,
                "Label": LABEL,
                "ProgramArguments": ["/bin/sh", "-c", _WITH_VARIABLES, str(service.variables_file), *service.command],
                "EnvironmentVariables": {"PATH": service.search_path},
                "RunAtLoad": True,
                "KeepAlive": {"SuccessfulExit": False},
                "ThrottleInterval": RESTART_SECONDS,
                "ExitTimeOut": service.stop_seconds,
                # Otherwise launchd throttles its CPU and its I/O.
                "ProcessType": "Interactive",
                "SoftResourceLimits": {"NumberOfFiles": _OPEN_FILES},
                "StandardErrorPath": str(self._log),
            }
        )

    def check(self) -> None:
        ask("launchctl", "print", self._domain)

    def start(self) -> None:
        self._unload()
        self._log.parent.mkdir(parents=True, exist_ok=True)
        ask("launchctl", "enable", self._target)
        ask("launchctl", "bootstrap", self._domain, str(self.file))

    def remove(self) -> None:
        self._unload()
        self.file.unlink()

    def state(self) -> ServiceState:
        shown = self._shown()
        if shown is None:
            return ServiceState("not loaded", gave_up=True)
        pid = re.search(r"^\s*pid = (\d+)$", shown, re.MULTILINE)
        return ServiceState("running", int(pid[1])) if pid else ServiceState("not running")

    def _shown(self) -> str | None:
        done = ask("launchctl", "print", self._target, must_succeed=False)
        return None if done.returncode else done.stdout

    def _unload(self) -> None:
        """`bootout` can return while the proxy still drains, and `bootstrap` fails until it has gone."""
        said = ask("launchctl", "bootout", self._target, must_succeed=False).stderr
        deadline = time.monotonic() + _UNLOAD_SECONDS
        while self._shown() is not None:
            if time.monotonic() > deadline:
                raise SetupError(f"launchd has not stopped {LABEL}: {' '.join(said.split())}")
            time.sleep(0.2)
