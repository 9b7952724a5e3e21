"""Find the tool calls that opencode refused to run, in the output of `opencode run --format json`."""

import json
import logging

log = logging.getLogger(__name__)

# An event holds a tool's whole input, which can be a large file.
MAX_LINE_BYTES = 16 << 20
# Only the error's text tells a denial from any other failed call.
_DENIED = (
    "The user rejected permission to use this specific tool call",
    "The user has specified a rule which prevents you",
)
_NOBODY_TO_ASK = "This non-interactive run cannot ask the user for permission"


class Denials:
    def __init__(self) -> None:
        self.count = 0
        self.stopped = False
        """No step has begun since the last denial. A model that carries on has not been stopped."""
        self._line: bytearray | None = bytearray()

    def feed(self, data: bytes) -> None:
        *ended, rest = data.split(b"\n")
        for piece in ended:
            self._extend(piece)
            self.end_line()
        self._extend(rest)

    def end_line(self) -> None:
        line, self._line = self._line, bytearray()
        if not line or not (b'"tool_use"' in line or b'"step_start"' in line):
            return
        try:
            event = json.loads(line)
        except (ValueError, RecursionError):
            return  # Any command may print anything.
        match event:
            case {"type": "step_start"}:
                self.stopped = False
            case {"type": "tool_use", "part": {"state": {"status": "error", "error": str(error)}}}:
                if error.startswith(_DENIED) or _NOBODY_TO_ASK in error:
                    self.count += 1
                    self.stopped = True

    def _extend(self, piece: bytes) -> None:
        if self._line is None:
            return
        self._line += piece
        if len(self._line) > MAX_LINE_BYTES:
            log.warning("a line of output is over %d MiB, so it is not searched for denials", MAX_LINE_BYTES >> 20)
            self._line = None
