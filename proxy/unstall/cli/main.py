"""The `unstall` command: find the subcommand, and turn a user's mistake into one line."""

import io
import sys
from importlib import import_module
from typing import Annotated

import typer

from unstall.errors import SetupError

# Each module has `register(app)`.
COMMANDS = ("run", "serve", "demo", "env", "status", "flows", "kill", "history", "outbox", "doctor", "config")
USAGE_ERROR = 2


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"unstall {version('unstall')}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Keep coding agents from hanging on stalled LLM streams."""


def main() -> None:
    # As on stderr, a character that the locale lacks is spelled out.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] or ["--help"]
    chosen = arguments[0] if arguments[0] in COMMANDS else None
    app = typer.Typer(
        # Rich's panels group a command's many flags. The list of commands needs none, and Rich would double its time.
        rich_markup_mode="rich" if chosen else None,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in [chosen] if chosen else COMMANDS:
        import_module(f"unstall.cli.{name}").register(app)
    try:
        sys.exit(app(arguments, prog_name="unstall", standalone_mode=False))
    except SetupError as error:
        problem = str(error)
    except typer.TyperException as error:
        problem = f"{error.format_message()} See --help."
    print(f"unstall: {problem}", file=sys.stderr)
    sys.exit(USAGE_ERROR)
