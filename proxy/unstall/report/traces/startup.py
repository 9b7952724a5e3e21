"""Decide by the standard `OTEL_*` variables whether to trace.

Agents read the same variables, so one that does not suit us is said in the log, and never stops the start.
"""

import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from unstall.records.lifecycle import Record

if TYPE_CHECKING:
    from unstall.report.traces.export import TraceExport

logger = logging.getLogger(__name__)

_PROTOCOL = "http/protobuf"


@asynccontextmanager
async def tracing(subscribe: Callable[[Callable[[Record], None]], None]) -> AsyncIterator[None]:
    export = _start()
    if export:
        subscribe(export.spans.on_record)
    try:
        yield
    finally:
        if export:
            await export.close()


def _start() -> "TraceExport | None":
    if not _is_asked_for() or not _speaks_our_protocol():
        return None
    try:
        from unstall.report.traces.export import TraceExport

        return TraceExport()
    except ImportError:
        _say_off(logging.INFO, "the OTEL_ variables are set, but the extra `unstall[otel]` is not installed")
    except (ValueError, RuntimeError, OSError) as error:
        # Its words can quote a header.
        _say_off(logging.WARNING, f"the OpenTelemetry SDK refused an OTEL_ variable ({type(error).__name__})")
    return None


def _is_asked_for() -> bool:
    """Unlike the SDK, we send nothing to the default address unless a variable asks for OTLP."""
    if _variable("OTEL_SDK_DISABLED") == "true":
        return False
    if exporters := _variable("OTEL_TRACES_EXPORTER"):
        return "otlp" in exporters.replace(",", " ").split()
    return bool(_variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"))


def _speaks_our_protocol() -> bool:
    # A collector's HTTP port takes both encodings.
    if _variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL") in ("", _PROTOCOL, "http/json"):
        return True
    _say_off(logging.WARNING, f"set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL={_PROTOCOL}, and an endpoint that takes it")
    return False


def _variable(*names: str) -> str:
    """The first that is set."""
    values = (os.environ.get(name, "").strip().lower() for name in names)
    return next(filter(None, values), "")


def _say_off(level: int, why: str) -> None:
    logger.log(level, "no traces are sent: %s", why, extra={"event": "traces_off"})
