"""The `unstall` command: find the subcommand, and turn a user's mistake into one line."""

import io
import sys

from unstall.errors import SetupError

# Each module has `register(app)`.
COMMANDS = (
    "run",
    "serve",
    "demo",
    "env",
    "status",
    "flows",
    "kill",
    "history",
    "outbox",
    "doctor",
    "config",
    "mitmweb",
    "service",
)
USAGE_ERROR = 2


def main() -> None:
    # As on stderr, a character that the locale lacks is spelled out.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(_run(sys.argv[1:] or ["--help"]))
    except SetupError as problem:
        print(f"unstall: {problem}", file=sys.stderr)
        sys.exit(USAGE_ERROR)


def _run(arguments: list[str]) -> int | None:
    # A status bar runs this every second, and loading Typer would be a third of its time.
    if arguments == ["status", "--line"]:
        from unstall.cli import status_line
        from unstall.settings.load import load

        print(status_line.current(load()))
        return 0

    from unstall.cli import dispatch

    return dispatch.run(arguments, COMMANDS)
