"""Find the gateways that opencode's and Codex's config files name."""

import json
import logging
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger(__name__)

MAX_CONFIG_BYTES = 4 << 20
# Only these sections are searched, so that an MCP server's URL is not taken for a gateway.
_SECTIONS = ("provider", "providers", "model_providers", "profiles")
_URL_KEYS = ("baseURL", "api", "endpoint", "base_url", "openai_base_url", "chatgpt_base_url")
_OPENCODE_NAMES = ("opencode.json", "opencode.jsonc")
_STRING = r'("(?:\\.|[^"\\])*")'


class Configured(NamedTuple):
    source: str
    url: str
    """As written: opencode's `{env:NAME}` is still in it."""

    def expanded(self, environ: Mapping[str, str]) -> str:
        return re.sub(r"\{env:([^}]+)\}", lambda match: environ.get(match[1], ""), self.url)


def configured_urls(environ: Mapping[str, str], folder: Path | None) -> list[Configured]:
    """`folder` is where the command runs. A file that cannot be read is logged and passed over."""
    found: list[Configured] = []
    for file in dict.fromkeys(_candidates(environ, folder)):
        if os.path.isfile(file):
            parse = tomllib.loads if file.suffix == ".toml" else _parse_jsonc
            found += _search(str(file), parse, file)
    if inline := environ.get("OPENCODE_CONFIG_CONTENT"):
        found += _search("OPENCODE_CONFIG_CONTENT", _parse_jsonc, inline)
    return list(dict.fromkeys(found))


def _candidates(environ: Mapping[str, str], folder: Path | None) -> Iterator[Path]:
    home = Path(environ.get("HOME") or os.path.expanduser("~"))
    project = [folder, *folder.parents] if folder else []
    user = Path(environ.get("XDG_CONFIG_HOME") or home / ".config") / "opencode"
    opencode = [user, home / ".opencode", *project, *(place / ".opencode" for place in project)]
    if extra := environ.get("OPENCODE_CONFIG_DIR"):
        opencode.append(Path(extra))
    yield user / "config.json"
    yield from (place / name for place in opencode for name in _OPENCODE_NAMES)
    if file := environ.get("OPENCODE_CONFIG"):
        yield Path(file)
    yield Path(environ.get("CODEX_HOME") or home / ".codex") / "config.toml"
    yield from (place / ".codex" / "config.toml" for place in project)


def _search(source: str, parse: Callable[[str], object], content: Path | str) -> list[Configured]:
    try:
        config = parse(_read(content) if isinstance(content, Path) else content)
        if not isinstance(config, dict):
            raise ValueError("it is not a table")
        wanted = {key: value for key, value in config.items() if key in _SECTIONS + _URL_KEYS}
        return [Configured(source, url) for url in _urls(wanted)]
    except (OSError, ValueError, RecursionError) as error:
        log.warning("cannot look for gateways in %s (%s); name them with --guard-host", source, error)
        return []


def _read(file: Path) -> str:
    if file.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"it is over {MAX_CONFIG_BYTES >> 20} MiB")
    return file.read_text("utf-8-sig", errors="replace")


def _parse_jsonc(text: str) -> object:
    """JSON with comments and trailing commas. Each pattern matches strings first, so as to leave them whole."""
    text = re.sub(_STRING + r"|//[^\n]*|/\*.*?\*/", lambda match: match[1] or " ", text, flags=re.DOTALL)
    text = re.sub(_STRING + r"|,(?=\s*[}\]])", lambda match: match[1] or "", text)
    return json.loads(text.strip() or "{}")


def _urls(table: Mapping[str, object]) -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _urls(value)
        elif key in _URL_KEYS and isinstance(value, str):
            yield value
