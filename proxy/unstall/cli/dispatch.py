"""Hand the arguments to Typer, with only the command that they name loaded."""

from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from unstall.errors import SetupError


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"unstall {version('unstall')}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Keep coding agents from hanging on stalled LLM streams."""


def run(arguments: Sequence[str], commands: Sequence[str]) -> int | None:
    """Return the exit code. Raise SetupError for a user's mistake."""
    names_a_command = arguments[0] in commands
    app = typer.Typer(
        # Rich's panels group a command's many flags. The list of commands needs none, and Rich would double its time.
        rich_markup_mode="rich" if names_a_command else None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in arguments[:1] if names_a_command else commands:
        import_module(f"unstall.cli.{name}").register(app)
    try:
        exit_code: int | None = app(arguments, prog_name="unstall", standalone_mode=False)
    except typer.TyperException as error:
        raise SetupError(f"{error.format_message()} See --help.") from None
    return exit_code
