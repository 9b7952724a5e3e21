"""Run every check."""

from collections.abc import Mapping
from pathlib import Path

from unstall.admin import registry
from unstall.doctor import machine
from unstall.doctor.agents import check_agents
from unstall.doctor.finding import Finding
from unstall.doctor.variables import check_variables
from unstall.settings.model import Settings


def examine(settings: Settings, environ: Mapping[str, str], folder: Path) -> list[Finding]:
    """`folder` is where an agent would be started."""
    running = registry.running(settings.home)
    return [
        *machine.check_home(settings),
        *machine.check_ca(settings),
        *machine.check_roots(),
        *machine.check_database(settings),
        *machine.check_ports(settings, running),
        *machine.check_keepalive(settings),
        *check_variables(settings, environ, running),
        *check_agents(settings, environ, folder),
    ]
