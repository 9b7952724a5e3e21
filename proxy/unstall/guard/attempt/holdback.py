"""Decide which events wait, so that a stalled attempt can be replaced without the client knowing."""

from unstall.dialects.base import Event, Role
from unstall.guard.shared.repeats import Budget
from unstall.records.vocabulary import Hold

MAX_HELD_BYTES = 16 << 20
# What keeping one event costs beyond its bytes, so that a flood of tiny ones also meets the cap.
_EVENT_OVERHEAD = 96


class Holdback:
    """One attempt's waiting events. They only ever leave in the order in which they came."""

    def __init__(self, hold: Hold, budget: Budget, *, hold_tool_calls: bool) -> None:
        self._hold = hold
        self._budget = budget
        self._hold_tool_calls = hold_tool_calls
        self._events: list[Event] = []
        self._bytes = 0
        self._first_tool_call: int | None = None
        self.overflowed = False

    @property
    def holding(self) -> bool:
        return bool(self._events)

    def admit(self, events: list[Event]) -> list[Event]:
        """Take in new events, and return those that the client may now have."""
        if self._hold is Hold.NONE and not self._hold_tool_calls:
            return events
        released: list[Event] = []
        for event in events:
            if self._must_wait(event):
                self._keep(event)
                if self._bytes > MAX_HELD_BYTES or self._budget.left < 0:
                    self.overflowed = True
                    released += self.release()
                continue
            if event.role is Role.ERROR and self._first_tool_call is not None:
                # The client will retry after this error, and would then run the tool a second time.
                del self._events[self._first_tool_call :]
            released += self.take() if event.role in (Role.HEARTBEAT, Role.PREAMBLE, Role.CONTENT) else self.release()
            released.append(event)
            self._hold = Hold.NONE
        return released

    def release(self) -> list[Event]:
        """Stop holding for good."""
        self._hold, self._hold_tool_calls = Hold.NONE, False
        return self.take()

    def take(self) -> list[Event]:
        events, self._events = self._events, []
        self._budget.left += self._bytes
        self._bytes, self._first_tool_call = 0, None
        return events

    def _must_wait(self, event: Event) -> bool:
        if event.role in (Role.MARKER, Role.FINISH, Role.ERROR, Role.UNREADABLE):
            return False
        if self._hold_tool_calls and event.completes_tool and self._first_tool_call is None:
            self._first_tool_call = len(self._events)
        if self._first_tool_call is not None or self._hold is Hold.ALL:
            return True
        return self._hold is Hold.START and event.role is not Role.CONTENT

    def _keep(self, event: Event) -> None:
        cost = len(event.raw) + _EVENT_OVERHEAD
        self._events.append(event)
        self._bytes += cost
        self._budget.left -= cost
