"""The result of one check."""

from enum import StrEnum

from msgspec import Struct


class Level(StrEnum):
    OK = "ok"
    NOTE = "note"
    """Nothing is wrong, but it is worth knowing."""
    WARN = "warn"
    FAIL = "fail"
    """The proxy cannot start, or clients cannot use it."""


class Finding(Struct, frozen=True):
    check: str
    level: Level
    message: str
    fix: str | None = None


def failure(check: str, error: Exception) -> Finding:
    """From a SetupError, whose message is the problem and then the fix."""
    message, _, fix = str(error).partition("; ")
    return Finding(check, Level.FAIL, message, fix or None)
