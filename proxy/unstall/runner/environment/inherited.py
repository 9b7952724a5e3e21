"""Take back what an outer `unstall run` or `unstall env` did to the environment.

Otherwise a second proxy would chain to the first: two sets of timers and replays on one stream,
and no connection at all once the first has stopped.
"""

import json
import zlib
from collections.abc import Mapping, MutableMapping

from unstall.errors import SetupError

# JSON: {"version": 1, "variables": {name: [the user's value or null, the checksum of ours]}}
UNDO_VARIABLE = "UNSTALL_UNDO"


def undoable(changes: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, str]:
    """These changes to the environment, and the variable that lets `undo` take them back."""
    variables = {name: [environ.get(name), _checksum(ours)] for name, ours in changes.items()}
    return {**changes, UNDO_VARIABLE: json.dumps({"version": 1, "variables": variables}, separators=(",", ":"))}


def undo(environ: MutableMapping[str, str]) -> None:
    """Put back the user's values. A variable that they have set again since stays as it is."""
    if not (saved := environ.pop(UNDO_VARIABLE, "")):
        return
    try:
        for name, (theirs, checksum) in json.loads(saved)["variables"].items():
            if name not in environ or _checksum(environ[name]) != checksum:
                continue
            if theirs is None:
                del environ[name]
            else:
                environ[name] = theirs
    except (ValueError, TypeError, LookupError, AttributeError):
        raise SetupError(f"{UNDO_VARIABLE} is not as unstall wrote it; unset it, or start a new shell") from None


def _checksum(value: str) -> int:
    return zlib.crc32(value.encode(errors="surrogateescape"))
