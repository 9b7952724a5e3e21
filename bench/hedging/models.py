"""How long the models take. These are assumptions built on public reports, not measurements."""

import math
from dataclasses import dataclass
from random import Random
from statistics import NormalDist

# No client waits longer than ten minutes by default, so a slower answer is lost with no proxy too.
MAX_FIRST_CONTENT_SECONDS = 590.0
_Z99 = NormalDist().inv_cdf(0.99)


@dataclass(frozen=True, slots=True)
class Pace:
    """One healthy answer's silences, in seconds."""

    first_content: float
    in_text: float
    in_tool_call: float

    @property
    def total(self) -> float:
        return self.first_content + self.in_text + self.in_tool_call


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    median: float
    p99: float
    silent_tool_calls: float = 0.0
    """The share of tool calls that are silent for 30 to 330 s."""
    delayed: float = 0.0
    """The share of answers that an incident puts off to between 30 and 180 s."""

    def draw(self, chance: Random) -> Pace:
        first_content = min(_lognormal(chance, self.median, self.p99), MAX_FIRST_CONTENT_SECONDS)
        if chance.random() < self.delayed:
            first_content = 30 * 6 ** chance.random()
        in_tool_call = _lognormal(chance, 0.5, 4)
        if chance.random() < self.silent_tool_calls:
            in_tool_call = chance.uniform(30, 330)
        return Pace(first_content, _lognormal(chance, 0.5, 4), in_tool_call)


MODELS = (
    Model("quick", 1.7, 10),
    Model("reasoning", 3, 94, silent_tool_calls=1 / 200),
    Model("incident", 1.7, 10, delayed=0.15),
)


def _lognormal(chance: Random, median: float, p99: float) -> float:
    return chance.lognormvariate(math.log(median), math.log(p99 / median) / _Z99)
