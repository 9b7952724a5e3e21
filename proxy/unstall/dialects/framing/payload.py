"""Reading JSON that nobody promised is well formed or well typed."""

import json
import re
from typing import Any

import msgspec

type Json = dict[str, Any]

BOM = b"\xef\xbb\xbf"
MAX_DEPTH = 1000
MAX_CONTAINERS = 1_000_000
"""Three bytes of JSON can become seventy of Python, so the size of an event is not cap enough."""
MAX_TOKENS = 10**12
"""A larger count is nonsense, and would spoil every sum that it enters."""

WHITESPACE = re.compile(rb"[ \t\r\n]*")

_ANY = msgspec.json.Decoder()
_IDENTIFIER = re.compile(r"[\w.:=+/-]{1,128}", re.ASCII)
_JSON_START = re.compile(rb'[\[\s]*+(\{\s*+("|\}|\Z)|[-"\d\]]|\Z)')
_UP_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL)
_UP_TO_QUOTE = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)


class Unreadable(Exception):
    """The bytes are not in the dialect. The message is fixed text that holds nothing from the wire."""


def load(data: bytes | bytearray, decoder: msgspec.json.Decoder[Any] = _ANY) -> Any:
    """Parse `data`, or return None. A decoder for a TypedDict only saves time: its types are not enforced."""
    if decoder is _ANY and len(data) > MAX_CONTAINERS and _is_crowded(data):
        return None
    try:
        return decoder.decode(data)
    except RecursionError:
        return None
    except ValueError:
        # Clients accept what msgspec refuses: NaN, half a surrogate pair, broken UTF-8, a field of another type.
        try:
            return None if _is_crowded(data) else json.loads(data.decode("utf-8-sig", "replace"), strict=False)
        except (ValueError, RecursionError):
            return None


def _is_crowded(data: bytes | bytearray) -> bool:
    return data.count(b"{") + data.count(b"[") > MAX_CONTAINERS


def dump(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def mapping(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def mappings(value: object) -> list[Json]:
    """The objects in a list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def text(value: object) -> str:
    return value if isinstance(value, str) else ""


def count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value <= MAX_TOKENS else None


def identifier(value: object) -> str | None:
    """An id that is safe to print, or None."""
    return value if isinstance(value, str) and _IDENTIFIER.fullmatch(value) else None


class Scanner:
    """Finds the end of a JSON object or array in a growing buffer, without going over old bytes again."""

    def __init__(self, start: int) -> None:
        self.start = start
        self._position = start
        self._depth = 0
        self._in_string = False

    def find_end(self, buffer: bytearray) -> int | None:
        position, size = self._position, len(buffer)
        while True:
            position = skip(_UP_TO_QUOTE if self._in_string else _UP_TO_BRACKET, buffer, position)
            if position == size or buffer[position] == 0x5C:  # A backslash waits for the byte that it escapes.
                self._position = position
                return None
            byte = buffer[position]
            position += 1
            if byte == 0x22:
                self._in_string = not self._in_string
            elif byte in b"[{":
                self._depth += 1
                if self._depth > MAX_DEPTH:
                    raise Unreadable("JSON is nested too deeply")
            else:
                self._depth -= 1
                if not self._depth:
                    return position


def skip(pattern: re.Pattern[bytes], buffer: bytes | bytearray, position: int) -> int:
    """The first position that `pattern` does not cover."""
    match = pattern.match(buffer, position)
    return match.end() if match else position


def require_json_start(buffer: bytearray, start: int) -> None:
    """Tell JSON that was cut short from other text that begins with a bracket."""
    if not _JSON_START.match(buffer, start):
        raise Unreadable("the body is not JSON")
