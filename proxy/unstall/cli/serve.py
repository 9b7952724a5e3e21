"""`unstall serve`"""

import typer

from unstall.cli.options import with_settings
from unstall.settings.model import Group, Settings


def register(app: typer.Typer) -> None:
    app.command()(serve)


@with_settings(*Group)
def serve(settings: Settings) -> None:
    """Run the proxy until SIGTERM or Ctrl-C."""
    import asyncio
    import os

    from unstall import app
    from unstall.report import log
    from unstall.runner.environment import inherited

    inherited.undo(os.environ)
    log.configure(settings.log_format, settings.log_file)
    asyncio.run(app.serve(settings))
