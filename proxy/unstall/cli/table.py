"""Print a list as a table or as JSON, once or again each second."""

import io
import json
import os
import shutil
import sys
import time
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from typing import Annotated

import typer

from unstall.errors import SetupError
from unstall.report.text import duration, escape

Json = Annotated[bool, typer.Option("--json", help="Print a JSON list; with --watch, one a line.")]
Watch = Annotated[bool, typer.Option("--watch", help="Print again each second, until Ctrl-C.")]

WATCH_SECONDS = 1.0
MAX_CELL = 60
_COLOURS = {"red": "1;31", "green": "32", "yellow": "33", "dim": "2", "bold": "1"}
_ENTER_SCREEN, _LEAVE_SCREEN = "\x1b[?1049h\x1b[?7l", "\x1b[?7h\x1b[?1049l"


@dataclass(frozen=True, slots=True)
class Column[T]:
    title: str
    value: Callable[[T], object]
    right: bool = False
    colour: Callable[[T], str | None] = lambda _: None
    optional: bool = False
    """Left out when no row has a value."""


def ago(at: float) -> str:
    return duration(time.time() - at)


def clock(at: float) -> str:
    return time.strftime("%m-%d %H:%M:%S", time.localtime(at))


def seconds(value: float | None) -> str | None:
    return None if value is None else duration(value)


def paint(text: str, colour: str | None) -> str:
    if colour and sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m"
    return text


def render[T](rows: Sequence[T], columns: Sequence[Column[T]], note: Callable[[T], str | None] = lambda _: None) -> str:
    """Each cell is escaped. A row's note goes on a line below it."""
    columns = [each for each in columns if not each.optional or any(each.value(row) for row in rows)]
    last = columns[-1]
    cells = [[(_cell(each.value(row), whole=each is last), each.colour(row)) for each in columns] for row in rows]
    grid: list[list[tuple[str, str | None]]] = [[(each.title, "dim") for each in columns], *cells]
    widths = [max(_width(line[index][0]) for line in grid) for index in range(len(columns))]
    lines = []
    for line, below in zip(grid, [None, *map(note, rows)], strict=True):
        parts = []
        for (text, colour), column, width in zip(line, columns, widths, strict=True):
            padding = " " * (width - _width(text))
            parts.append(padding + paint(text, colour) if column.right else paint(text, colour) + padding)
        lines.append("  ".join(parts).rstrip())
        if below:
            lines.append(paint(f"  {escape(below)}", "dim"))
    return "\n".join(lines)


def show[T](
    fetch: Callable[[], Sequence[T]],
    columns: Sequence[Column[T]],
    *,
    as_json: bool,
    watch: bool,
    empty: str | Callable[[], str] = "Nothing here.",
    note: Callable[[T], str | None] = lambda _: None,
    footer: Callable[[], str] = lambda: "",
) -> None:
    def frame() -> str:
        rows = fetch()
        if as_json:
            import msgspec

            return json.dumps(msgspec.to_builtins(rows), indent=None if watch else 2)
        text = render(rows, columns, note) if rows else empty if isinstance(empty, str) else empty()
        return f"{text}\n\n{paint(last, 'dim')}" if (last := footer()) else text

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if not watch:
        print(frame(), flush=True)
    elif sys.stdout.isatty() and not as_json:
        _watch_on_screen(frame)
    else:
        while True:
            if text := _surviving(frame):
                print(text, flush=True)
            time.sleep(WATCH_SECONDS)


def _watch_on_screen(frame: Callable[[], str]) -> None:
    print(_ENTER_SCREEN, end="")
    try:
        while True:
            with redirect_stderr(io.StringIO()) as problems:
                text = _surviving(frame)
            lines = (problems.getvalue() + text).splitlines()
            room = max(shutil.get_terminal_size().lines - 1, 2)
            if len(lines) > room:
                lines[room - 1 :] = [f"and {len(lines) - room + 1} more lines"]
            print("\x1b[H" + "".join(f"\x1b[2K{line}\n" for line in lines) + "\x1b[J", end="", flush=True)
            time.sleep(WATCH_SECONDS)
    finally:
        print(_LEAVE_SCREEN, end="", flush=True)


def _surviving(frame: Callable[[], str]) -> str:
    """A watch outlives the proxy's restart."""
    try:
        return frame()
    except SetupError as problem:
        print(f"unstall: {problem}", file=sys.stderr)
        return ""


def _cell(value: object, *, whole: bool) -> str:
    text = "-" if value is None or value == "" else escape(str(value))
    return text if whole or len(text) <= MAX_CELL else text[: MAX_CELL - 3] + "..."


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text if not unicodedata.combining(char))
