"""`unstall env`"""

import os
import sys

import typer

from unstall.cli.options import with_settings
from unstall.settings.model import Group, Settings


def register(app: typer.Typer) -> None:
    app.command()(env)


@with_settings("listen", "token", "guard_host", "upstream_proxy", "upstream_ca", Group.FILES)
def env(settings: Settings) -> None:
    """Print the exports that send a shell's programs through `serve`.

    In sh, bash or zsh: eval "$(unstall env)". In fish: unstall env | source.
    """
    from unstall.runner.environment.exports import exports

    sys.stdout.buffer.write(os.fsencode(exports(settings, os.environ)))
