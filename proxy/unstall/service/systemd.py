"""A systemd user unit. See systemd.service(5), and systemd.syntax(7) for the quoting."""

import glob
import os
import re

import platformdirs

from unstall.service.manager import MARK, RESTART_SECONDS, Manager, Service, ServiceState, ask

UNIT = "unstall.service"
_SYSTEMCTL = ("systemctl", "--user")
_TEMPLATE = """\
# {mark}
[Unit]
Description=unstall, a proxy that rescues stalled LLM streams
# Agents depend on it, so systemd must never give up restarting it.
StartLimitIntervalSec=0

[Service]
Type=exec
ExecStart={command}
ExecReload=/bin/sh -c 'kill -HUP $MAINPID'
Environment={search_path}
EnvironmentFile=-{variables_file}
Restart=on-failure
RestartSec={restart_seconds}
# A wrong setting, which no restart mends.
RestartPreventExitStatus=2
# Only the proxy gets SIGTERM, so a notification's command can finish.
KillMode=mixed
TimeoutStopSec={stop_seconds}

[Install]
WantedBy=default.target
"""


class Systemd(Manager):
    log_hint = "journalctl --user -u unstall"
    reload_hint = "systemctl --user reload unstall"

    def __init__(self) -> None:
        self.file = platformdirs.user_config_path("systemd") / "user" / UNIT

    def render(self, service: Service) -> bytes:
        program, *arguments = service.command
        # Variables are expanded in the arguments, but not in the program's path.
        words = [program, *(argument.replace("$", "$$") for argument in arguments)]
        text = _TEMPLATE.format(
            mark=MARK,
            command=" ".join(map(_quoted, words)),
            search_path=_quoted(f"PATH={service.search_path}"),
            variables_file=glob.escape(str(service.variables_file)).replace("%", "%%"),
            restart_seconds=RESTART_SECONDS,
            stop_seconds=service.stop_seconds,
        )
        return os.fsencode(text)

    def check(self) -> None:
        self.state()

    def start(self) -> None:
        ask(*_SYSTEMCTL, "daemon-reload")
        ask(*_SYSTEMCTL, "enable", UNIT)
        ask(*_SYSTEMCTL, "restart", UNIT)

    def remove(self) -> None:
        ask(*_SYSTEMCTL, "disable", "--now", UNIT)
        self.file.unlink()
        ask(*_SYSTEMCTL, "daemon-reload")

    def state(self) -> ServiceState:
        shown = ask(*_SYSTEMCTL, "show", UNIT, "--property=ActiveState,SubState,MainPID").stdout
        found = dict(re.findall(r"^(\w+)=(.*)$", shown, re.MULTILINE))
        active = found.get("ActiveState", "unknown")
        pid = int(found.get("MainPID") or 0)
        return ServiceState(f"{active} ({found.get('SubState')})", pid or None, gave_up=active == "failed")


def _quoted(word: str) -> str:
    escaped = re.sub(r"""[\\"'\x00-\x1f]""", lambda found: f"\\x{ord(found[0]):02x}", word)
    return '"' + escaped.replace("%", "%%") + '"'
