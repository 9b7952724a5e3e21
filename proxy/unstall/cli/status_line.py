"""`unstall status --line`"""

import dataclasses
import time

from unstall.admin import client
from unstall.errors import SetupError
from unstall.report.status import AgentRow
from unstall.report.status_line import line
from unstall.settings.model import Settings

TIMEOUT_SECONDS = 2.0


def current(settings: Settings) -> str:
    """A status bar hides stderr and exit codes, so every state is in the line."""
    proxies = client.targets(settings)
    if not proxies:
        return "unstall: off"
    rows = []
    silent_proxies = 0
    for proxy in proxies:
        try:
            rows += dataclasses.replace(proxy, timeout_seconds=TIMEOUT_SECONDS).get_list("/api/status", AgentRow)
        except SetupError:
            silent_proxies += 1
    return line(rows, silent_proxies, time.time())
