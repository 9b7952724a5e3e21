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
# Sorting on every request would cost more than the request, and one sample hardly moves a p99.
_SAMPLES_BETWEEN_SORTS = 10


def threshold(wait: Wait, samples: Collection[Sample]) -> float:
    """The seconds without progress after which `auto` hedges. The guard also keeps it under half the limit."""
    if len(samples) < MIN_SAMPLES:
        return COLD_SECONDS[wait]
    lengths = sorted(sample.seconds for sample in samples)
    return max(MIN_SECONDS, lengths[math.ceil(_QUANTILE * len(lengths)) - 1])


class LearnedWaits:
    def __init__(self) -> None:
        self._samples: dict[WaitKey, deque[Sample]] = {}

    def load(self, samples: Mapping[WaitKey, Sequence[Sample]]) -> None:
        for key, known in samples.items():
            self._samples[key] = deque(known, maxlen=MAX_SAMPLES)
