"""Print a list as a table or as JSON, once or again each second.

Rich loads only when a table is drawn, so `--json` and `status --line` do not wait for it.
"""

import io
import json
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from unstall.errors import SetupError
from unstall.report.text import duration
from unstall.text import scrub

if TYPE_CHECKING:
    from rich.text import Text

Json = Annotated[bool, typer.Option("--json", help="Print a JSON list; with --watch, one a line.")]
Watch = Annotated[bool, typer.Option("--watch", help="Print again each second, until Ctrl-C.")]

type Note[T] = Callable[[T], str | list[str] | None]
"""The line or lines that go below a row."""

WATCH_SECONDS = 1.0
MAX_CELL_CHARS = 60
_UNLIMITED_WIDTH = 100_000
"""Scripts read a row as one line, and an id that was cut to fit could not be copied."""


@dataclass(frozen=True, slots=True)
class Column[T]:
    title: str
    value: Callable[[T], object]
    right: bool = False
    colour: Callable[[T], str | None] = lambda _: None
    """A style of Rich's."""
    optional: bool = False
    """Left out when no row has a value."""


def ago(at: float) -> str:
    return duration(time.time() - at)


def clock(at: float) -> str:
    return time.strftime("%m-%d %H:%M:%S", time.localtime(at))


def seconds(value: float | None) -> str | None:
    return None if value is None else duration(value)


def show[T](
    fetch: Callable[[], Sequence[T]],
    columns: Sequence[Column[T]],
    *,
    as_json: bool,
    watch: bool,
    empty: str | Callable[[], str] = "Nothing here.",
    note: Note[T] = lambda _: None,
    footer: Callable[[], str] = lambda: "",
) -> None:
    """Cells and notes are scrubbed."""
    if as_json:
        repeat(lambda: _print_json(fetch(), one_line=watch), watch=watch)
        return

    from rich.console import Console
    from rich.text import Text

    def when_empty() -> list[Text]:
        return [Text(empty() if callable(empty) else empty)]

    def frame() -> Text:
        rows = fetch()
        lines = _table(rows, columns, note) if rows else when_empty()
        if last := footer():
            lines += [Text(), Text(last, "dim")]
        return Text("\n").join(lines)

    if watch and sys.stdout.isatty():
        _watch_on_screen(frame)
    else:
        console = Console(soft_wrap=True)
        repeat(lambda: console.print(frame()), watch=watch)


def repeat(draw: Callable[[], None], *, watch: bool) -> None:
    """Draw once, or each second. A watch outlives the proxy's restart."""
    if not watch:
        draw()
        return
    while True:
        try:
            draw()
        except SetupError as problem:
            print(f"unstall: {problem}", file=sys.stderr)
        time.sleep(WATCH_SECONDS)


def _print_json(rows: Sequence[object], *, one_line: bool) -> None:
    import msgspec

    print(json.dumps(msgspec.to_builtins(rows), indent=None if one_line else 2), flush=True)


def _table[T](rows: Sequence[T], columns: Sequence[Column[T]], note: Note[T]) -> "list[Text]":
    """Rich has no cell that spans columns, so the notes go between the lines that it has laid out."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    columns = [each for each in columns if not each.optional or any(each.value(row) for row in rows)]
    table = Table(box=None, pad_edge=False, header_style="dim")
    for column in columns:
        table.add_column(column.title, justify="right" if column.right else "left", no_wrap=True)
    for row in rows:
        cells = [(_cell(each.value(row), whole=each is columns[-1]), each.colour(row)) for each in columns]
        table.add_row(*(Text(text, _style(colour)) for text, colour in cells))

    laid_out = Console(width=_UNLIMITED_WIDTH, height=1).render_lines(table, pad=False)
    lines = []
    for segments, below in zip(laid_out, [None, *map(note, rows)], strict=True):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        lines.append(line)
        notes = below if isinstance(below, list) else [below]
        lines += [Text(f"  {scrub(each)}", "dim") for each in notes if each]
    return lines


def _style(colour: str | None) -> str:
    """Plain red is hard to read on a dark terminal."""
    return "bold red" if colour == "red" else colour or ""


def _cell(value: object, *, whole: bool) -> str:
    if value is None or value == "":
        return "-"
    text = scrub(str(value))
    if whole or len(text) <= MAX_CELL_CHARS:
        return text
    return text[: MAX_CELL_CHARS - 3] + "..."


def _watch_on_screen(frame: "Callable[[], Text]") -> None:
    from rich.live import Live
    from rich.text import Text

    def draw() -> None:
        with redirect_stderr(io.StringIO()) as problems:
            try:
                content = frame()
            except SetupError as problem:
                content = Text(f"unstall: {problem}")
        lines = list(Text.assemble(problems.getvalue(), content).split(allow_blank=True))
        room = max(live.console.height, 2)
        if len(lines) > room:
            lines[room - 1 :] = [Text(f"and {len(lines) - room + 1} more lines")]
        live.update(Text("\n", no_wrap=True, overflow="ellipsis").join(lines), refresh=True)

    with Live(screen=True, auto_refresh=False) as live:
        repeat(draw, watch=True)
