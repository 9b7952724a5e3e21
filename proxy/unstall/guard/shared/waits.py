"""How long each model's healthy gaps are, and so when a quiet attempt is worth a hedge."""

import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence

from unstall.records.views import Sample, WaitKey
from unstall.records.vocabulary import Wait

MIN_SAMPLES = 100
MAX_SAMPLES = 1000
MAX_KEYS = 1024
MIN_SECONDS = 10.0
# Public reports have healthy first tokens after 2 to 7 s on most models, and much longer pauses inside an item.
COLD_SECONDS = {Wait.START: 45.0, Wait.TEXT: 30.0, Wait.REASONING: 120.0, Wait.TOOL: 120.0}
_QUANTILE = 0.99
# The gaps that ended lack the longest healthy ones, which hedges overtook.
_HEADROOM = 1.5
# Sorting on every request would cost more than the request, and one sample hardly moves a p99.
_SAMPLES_BETWEEN_SORTS = 10


def threshold(wait: Wait, samples: Collection[Sample]) -> float:
    """The seconds without progress after which `auto` hedges. The guard also keeps it under half the limit."""
    if len(samples) < MIN_SAMPLES:
        return COLD_SECONDS[wait]
    learned = _quantile([sample.seconds for sample in samples])
    # A gap that we cut short counts, or the threshold would chase itself downwards. But a stall is cut just after the
    # threshold, so with over 1% of stalls it would climb for ever. Only gaps that ended lift it past the cold value.
    ended = [sample.seconds for sample in samples if not sample.cut_short]
    ceiling = max(COLD_SECONDS[wait], _HEADROOM * _quantile(ended))
    return max(MIN_SECONDS, min(learned, ceiling))


def _quantile(lengths: list[float]) -> float:
    if not lengths:
        return 0.0
    return sorted(lengths)[math.ceil(_QUANTILE * len(lengths)) - 1]


class _Gaps:
    """One key's recent samples, and the threshold that they gave when they were last sorted."""

    def __init__(self, wait: Wait, samples: Sequence[Sample] = ()) -> None:
        self._wait = wait
        self._samples = deque(samples, maxlen=MAX_SAMPLES)
        self._threshold: float | None = None
        self._unsorted = 0

    def add(self, sample: Sample) -> None:
        self._samples.append(sample)
        self._unsorted += 1
        if self._unsorted >= _SAMPLES_BETWEEN_SORTS or len(self._samples) == MIN_SAMPLES:
            self._threshold = None

    def threshold(self) -> float:
        if self._threshold is None:
            self._threshold = threshold(self._wait, self._samples)
            self._unsorted = 0
        return self._threshold


class LearnedWaits:
    def __init__(self) -> None:
        self._gaps: dict[WaitKey, _Gaps] = {}
        """The least recently used key comes first."""

    def load(self, samples: Mapping[WaitKey, Sequence[Sample]]) -> None:
        for key, known in samples.items():
            self._gaps.pop(key, None)
            self._put(key, _Gaps(key.wait, known))

    def add(self, key: WaitKey, sample: Sample) -> None:
        gaps = self._gaps.pop(key, None) or _Gaps(key.wait)
        gaps.add(sample)
        self._put(key, gaps)

    def threshold(self, key: WaitKey) -> float:
        gaps = self._gaps.get(key)
        return gaps.threshold() if gaps else COLD_SECONDS[key.wait]

    def _put(self, key: WaitKey, gaps: _Gaps) -> None:
        self._gaps[key] = gaps
        if len(self._gaps) > MAX_KEYS:
            del self._gaps[next(iter(self._gaps))]
