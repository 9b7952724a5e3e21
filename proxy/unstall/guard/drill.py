"""Faults that `--drill` fakes in real traffic, to show how an agent and its alerts respond."""

from enum import StrEnum


class Fault(StrEnum):
    """Each but the last two is named after the verdict that it leads to."""

    DEAD_PATH = "dead_path"
    CONNECT = "connect"
    HEADERS = "headers"
    IDLE = "idle"
    NO_PROGRESS = "no_progress"
    CUT = "cut"
    TRUNCATED = "truncated"
    RATE_LIMIT = "rate_limit"
    OVERLOADED = "overloaded"
