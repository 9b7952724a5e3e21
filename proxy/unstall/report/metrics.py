"""Prometheus metrics. Plain numbers are kept here, so that prometheus_client loads only at the first scrape."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING

from unstall.dialects.base import Category
from unstall.records.lifecycle import Finished, Record, Replayed, Request, Stalled, Started
from unstall.records.views import Live
from unstall.records.vocabulary import Kind, Outcome, ReplayResult
from unstall.report.text import encodable

if TYPE_CHECKING:
    from prometheus_client import Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Seconds, with an edge at each default limit.
BUCKETS = (0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 180.0, 300.0, 600.0, 1200.0, 1800.0, 3600.0)

# Name: help, the second label, and its values.
_COUNTERS: Mapping[str, tuple[str, str, tuple[str, ...]]] = {
    "requests": ("Finished requests.", "outcome", tuple(Outcome)),
    "stalls": ("Verdicts on stalled attempts.", "kind", tuple(Kind)),
    "replays": ("Finished replays.", "result", tuple(ReplayResult)),
    "provider_errors": (
        "Errors that the provider itself reported.",
        "category",
        tuple(category for category in Category if category is not Category.STALL),
    ),
    "tokens": ("Tokens, as the provider counted them.", "direction", ("input", "output")),
}
_HISTOGRAMS = {
    "time_to_first_content": "Time from a request to its first content.",
    "max_gap": "The longest silence in each answer that arrived whole.",
    "request_duration": "Time from a request to its end.",
}


@dataclass(slots=True)
class _Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))
    total: float = 0.0

    def observe(self, seconds: float | None) -> None:
        if seconds is not None:
            self.counts[bisect_left(BUCKETS, seconds)] += 1
            self.total += seconds


class _Series:
    """One provider's numbers. They all start at zero, so that `rate()` sees the first stall."""

    def __init__(self) -> None:
        self.counters = {name: Counter(dict.fromkeys(values, 0)) for name, (_, _, values) in _COUNTERS.items()}
        self.histograms = {name: _Histogram() for name in _HISTOGRAMS}


class Metrics:
    def __init__(self, live: Live, notifications: Callable[[], Mapping[str, tuple[int, int]]]) -> None:
        self._live = live
        self._notifications = notifications
        self._providers: dict[str, _Series] = {}

    def on_record(self, record: Record) -> None:
        match record:
            case Started(request=request):
                self._series(request)
            case Stalled(request=request) if not request.drill:
                self._series(request).counters["stalls"][record.kind] += 1
            case Replayed(request=request) if not request.drill:
                self._series(request).counters["replays"][record.result] += 1
            case Finished():
                self._finish(record)

    def render(self) -> bytes:
        from prometheus_client import generate_latest

        return generate_latest(self)

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        for name, (help, label, _) in _COUNTERS.items():
            counter = CounterMetricFamily(f"unstall_{name}", help, labels=("provider", label))
            for provider, series in self._providers.items():
                for value, count in series.counters[name].items():
                    counter.add_metric((provider, value), count)
            yield counter

        edges = [*map(str, BUCKETS), "+Inf"]
        for name, help in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"unstall_{name}_seconds", help, labels=("provider",))
            for provider, series in self._providers.items():
                histogram = series.histograms[name]
                buckets = list(zip(edges, accumulate(histogram.counts), strict=True))
                family.add_metric((provider,), buckets, histogram.total)
            yield family

        for name, help, label, values in self._gauges():
            gauge = GaugeMetricFamily(f"unstall_{name}", help, labels=(label,))
            for value, number in values.items():
                gauge.add_metric((value,), number)
            yield gauge

    def _gauges(self) -> Iterator[tuple[str, str, str, Mapping[str, float]]]:
        silences: dict[str, list[float]] = {provider: [] for provider in self._providers}
        for flow in self._live.flows():
            if flow.phase != "tunnel":
                silences.setdefault(encodable(flow.provider), []).append(flow.silent_seconds)
        active = {provider: len(each) for provider, each in silences.items()}
        longest = {provider: max(each, default=0.0) for provider, each in silences.items()}
        yield "active_streams", "Open requests.", "provider", active
        yield "longest_silence_seconds", "The longest current silence of an open request.", "provider", longest

        counts = self._notifications()
        pending = {target: waiting for target, (waiting, _) in counts.items()}
        undelivered = {target: given_up for target, (_, given_up) in counts.items()}
        yield "notifications_pending", "Notifications that are still being tried.", "target", pending
        yield "notifications_undelivered", "Notifications that were given up.", "target", undelivered

    def _series(self, request: Request) -> _Series:
        provider = encodable(request.provider)
        if provider not in self._providers:
            self._providers[provider] = _Series()
        return self._providers[provider]

    def _finish(self, finished: Finished) -> None:
        series = self._series(finished.request)
        series.counters["requests"][finished.outcome] += 1
        series.counters["tokens"]["input"] += finished.input_tokens or 0
        series.counters["tokens"]["output"] += finished.output_tokens or 0
        if finished.request.drill:
            return
        if finished.outcome is Outcome.PROVIDER_ERROR:
            series.counters["provider_errors"][finished.category or Category.UNKNOWN] += 1
        if finished.outcome in (Outcome.OK, Outcome.RESCUED):
            series.histograms["max_gap"].observe(finished.max_gap_seconds)
        series.histograms["time_to_first_content"].observe(finished.first_content_seconds)
        series.histograms["request_duration"].observe(finished.duration_seconds)
