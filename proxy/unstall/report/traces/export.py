"""Send spans over OTLP. The SDK batches them on a thread, in a bounded queue, so no stream waits for a collector."""

import asyncio
import logging
import threading
from collections.abc import Sequence
from importlib.metadata import version

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult

from unstall.report.traces.spans import Spans

logger = logging.getLogger(__name__)

EXIT_SECONDS = 1.0
_FAILED = {"event": "traces_failed"}


class TraceExport:
    def __init__(self) -> None:
        resource = Resource.create({SERVICE_NAME: "unstall"}).merge(OTELResourceDetector().detect())
        # The SDK's own hook at exit would wait 30 s for a dead collector.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_LoggingExporter()))
        self.spans = Spans(self._provider.get_tracer("unstall", version("unstall")))

    async def close(self) -> None:
        # `shutdown` takes no time limit, and a daemon thread can be left behind.
        sending = threading.Thread(target=self._provider.shutdown, name="unstall-traces", daemon=True)
        sending.start()
        await asyncio.to_thread(sending.join, EXIT_SECONDS)
        if sending.is_alive():
            logger.warning("the last traces are lost, as the collector did not take them", extra=_FAILED)


class _LoggingExporter(OTLPSpanExporter):
    """The SDK's own log lines can hold the URL and the collector's answer, so they are not shown."""

    _failing = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = SpanExportResult.FAILURE
        try:
            result = super().export(spans)
        finally:
            failing = result is not SpanExportResult.SUCCESS
            if failing and not self._failing:
                logger.warning("traces are being lost; check the collector and the OTEL_ variables", extra=_FAILED)
            if self._failing and not failing:
                logger.info("traces are being delivered again", extra={"event": "traces_resumed"})
            self._failing = failing
        return result
