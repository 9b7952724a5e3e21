"""`unstall service install|status|uninstall`"""

import os

import typer

from unstall.cli.options import with_settings
from unstall.settings.model import Settings


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Keep the proxy running under systemd or launchd.")
    for command in (install, status, uninstall):
        group.command()(command)
    app.add_typer(group, name="service")


@with_settings("home")
def install(settings: Settings) -> None:
    """Start it now and at each login. Its settings come from the config file."""
    from unstall.runner.environment import inherited
    from unstall.service import steps

    inherited.undo(os.environ)
    raise typer.Exit(steps.install(steps.this_systems_manager(), settings, os.environ))


@with_settings("home")
def status(settings: Settings) -> None:
    """Say whether it is running and listening. Exits 1 if not."""
    from unstall.service import steps

    raise typer.Exit(steps.status(steps.this_systems_manager(), settings))


@with_settings("home")
def uninstall(settings: Settings) -> None:
    """Stop and remove it. The CA and the history stay."""
    from unstall.service import steps

    raise typer.Exit(steps.uninstall(steps.this_systems_manager(), settings))
