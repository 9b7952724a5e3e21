"""What the readers of all dialects remember about an answer.

A reader has two halves that both extend `Interpreter`: a framer cuts bytes into events, and a dialect's `interpret`
says what each one means. They are apart because one set of events can travel in several framings.
"""

from abc import abstractmethod

from unstall.dialects.base import Event, Reader, Role
from unstall.dialects.errors import describe
from unstall.dialects.framing.payload import Json, Unreadable, count, load

MAX_EVENT_BYTES = 16 << 20
MAX_OPEN_ITEMS = 1024
"""How many unfinished choices, blocks or items a reader keeps track of."""


class Interpreter(Reader):
    def __init__(self) -> None:
        self.finished = False
        self.progressed = False
        self.recognised = False
        """Some event was in this dialect."""
        self.puzzled = False
        """Some event was not."""

    @abstractmethod
    def interpret(self, raw: bytes, event: Json) -> Event:
        """Say what one parsed event means."""

    def read(self, raw: bytes, payload: bytes, name: bytes = b"") -> Event:
        """Parse and interpret one event. `name` is the name that its framing gave it."""
        event = load(payload)
        if not isinstance(event, dict):
            raise Unreadable("an event is not a JSON object")
        if name and "type" not in event:
            event["type"] = name.decode("latin-1")
        return self.interpret(raw, event)

    def content(self, raw: bytes, *, completes_tool: bool = False) -> Event:
        self.recognised = self.progressed = True
        return Event(raw, Role.CONTENT, completes_tool)

    def preamble(self, raw: bytes) -> Event:
        self.recognised = True
        return Event(raw, Role.PREAMBLE)

    def empty(self, raw: bytes) -> Event:
        """An event that has room for content, but holds none."""
        return Event(raw, Role.HEARTBEAT) if self.progressed else self.preamble(raw)

    def unknown(self, raw: bytes) -> Event:
        self.puzzled = self.progressed = True
        return Event(raw, Role.CONTENT)

    def finish(self, raw: bytes, *, completes_tool: bool = False) -> Event:
        """A terminal event, or one that trails it. It does not undo an error."""
        self.recognised = self.progressed = self.finished = True
        self.item_open = False
        return Event(raw, Role.ERROR if self.error else Role.FINISH, completes_tool)

    def fail(self, raw: bytes, document: Json, name: str = "") -> Event:
        self.recognised = True
        self.item_open = False
        self.error = self.error or describe(document, name=name)
        return Event(raw, Role.ERROR)

    def give_up(self, raw: bytes, problem: str) -> Event:
        self.problem = problem
        self.item_open = False
        return Event(raw, Role.UNREADABLE)

    def note_tokens(self, input_tokens: object, output_tokens: object) -> None:
        """Counts are cumulative, so the last one stands."""
        if (tokens := count(input_tokens)) is not None:
            self.input_tokens = tokens
        if (tokens := count(output_tokens)) is not None:
            self.output_tokens = tokens


def slot(index: object) -> int:
    """The key under which to track a choice, block or item."""
    return (count(index) or 0) % MAX_OPEN_ITEMS
