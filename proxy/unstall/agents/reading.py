"""Read the agents' config files. One that is missing counts as empty; one that is broken is named, never quoted."""

import io
import json
import os
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from unstall.agents.base import Configured, KeyPath

MAX_FILE_BYTES = 16 << 20

type Table = dict[str, Any]
type Parser = Callable[[str], object]


def text_of(file: Path, problems: list[str]) -> str:
    # Not a pipe either, such as a shell's <(...): reading it would leave the agent nothing.
    if not os.path.isfile(file):
        return ""
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            problems.append(f"{file} is over {MAX_FILE_BYTES >> 20} MiB")
            return ""
        text = file.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        problems.append(f"{file} cannot be read ({error.strerror})")
        return ""
    if "\0" in text:
        problems.append(f"{file} is not UTF-8 text")
        return ""
    return text


def table_of(file: Path, parse: Parser, problems: list[str]) -> Table:
    return parsed(text_of(file, problems), str(file), parse, problems)


def parsed(text: str, source: str, parse: Parser, problems: list[str]) -> Table:
    if not text.strip():
        return {}
    try:
        table = parse(text)
    except (ValueError, RecursionError) as error:
        problems.append(f"{source} cannot be parsed ({error})")
        return {}
    if not isinstance(table, dict):
        problems.append(f"{source} does not hold a table of settings")
        return {}
    return table


def jsonc(text: str) -> object:
    """JSON with comments and trailing commas."""
    try:
        # json5 is hundreds of times slower, and every start of an agent waits for this.
        return json.loads(text)
    except ValueError:
        import json5

        return json5.loads(text)


def toml(text: str) -> object:
    return tomllib.loads(text)


def dotenv(file: Path, problems: list[str]) -> dict[str, str]:
    """With no `${NAME}` expanded."""
    text = text_of(file, problems)
    if not text:
        return {}
    from dotenv.parser import parse_stream

    found = {}
    for line in parse_stream(io.StringIO(text)):
        if line.key and line.value is not None:
            found[line.key] = line.value
        elif line.error and any(word in line.original.string.upper() for word in ("_BASE", "_PROXY")):
            problems.append(f"{file} cannot be parsed at line {line.original.line}")
    return found


def at(table: object, *path: str) -> Any:
    """The value under these keys, or None."""
    for key in path:
        if not isinstance(table, dict):
            return None
        table = table.get(key)
    return table


def section(table: object, *path: str) -> Table:
    found = at(table, *path)
    return found if isinstance(found, dict) else {}


def put(table: Table, path: KeyPath, value: object) -> None:
    for key in path[:-1]:
        if not isinstance(table.get(key), dict):
            table[key] = {}
        table = table[key]
    table[path[-1]] = value


def strings_named(names: Collection[str], value: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    """Each string that has one of these keys, at any depth. A list's items have their numbers for keys."""
    if isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from strings_named(names, inner, (*path, str(key)))
    elif isinstance(value, str) and path[-1] in names:
        yield path, value


def variables_in(
    table: Mapping[str, object], wanted: Collection[str], source: Path | str, *, fixed: bool = False
) -> dict[str, Configured]:
    strings = {name: value for name, value in table.items() if isinstance(value, str)}
    return {name: Configured(value, str(source), fixed) for name, value in strings.items() if name in wanted}
