"""`unstall doctor`"""

import typer


def register(app: typer.Typer) -> None:
    """Being written."""
