"""`python -m bench.hedging`: hedges beside fixed limits. It prints Markdown; a missed target is exit 1."""

import argparse
import itertools
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from bench.hedging.models import MODELS
from bench.hedging.simulation import Scenario, Simulation, Tally
from unstall.guard.policy.limits import Timeouts
from unstall.guard.policy.plan import Policy
from unstall.guard.policy.profiles import Profile
from unstall.records.vocabulary import Hold

# Under `--hold all` every wait can be hedged, so it is also the most that hedging can cost.
_HEDGING = Policy(hold=Hold.ALL, clients=(Profile("any", "*"),))
POLICIES = {
    "hedges": _HEDGING,
    "60 s": replace(_HEDGING, hedge_after="off", timeouts=Timeouts(idle_timeout=60)),
    "300 s": replace(_HEDGING, hedge_after="off"),
}
STALL_RATES = (0.001, 0.05)
MAX_EXTRA_REQUESTS = 0.03
# A p99 of a thousand samples wanders by this much with no drift at all.
DRIFT_TOLERANCE = 0.1
COLUMNS = (
    "Model",
    "Stalls",
    "Slow",
    "Rule",
    "Lost per stall, median / mean s",
    "Extra requests",
    "Extra s per request",
    "Healthy attempts ended",
    "Healthy answers lost",
    "Stalls not rescued",
    "Threshold early / late s",
)


def simulate(scenario: Scenario) -> Tally:
    return Simulation(scenario).run()


def early_and_late(thresholds: list[float]) -> tuple[float, float]:
    """The mean of each half of the run, after a first tenth in which the history fills."""
    warm = thresholds[len(thresholds) // 10 :]
    return statistics.mean(warm[: len(warm) // 2]), statistics.mean(warm[len(warm) // 2 :])


def row(scenario: Scenario, rule: str, tally: Tally) -> list[str]:
    early, late = early_and_late(tally.thresholds)
    return [
        scenario.model.name,
        f"{scenario.stall_rate:.1%}",
        "request" if scenario.slow_requests else "attempt",
        rule,
        f"{statistics.median(tally.seconds_lost):.0f} / {statistics.mean(tally.seconds_lost):.0f}",
        f"{tally.extra_requests / scenario.requests:.2%}",
        f"{tally.extra_seconds / scenario.requests:.2f}",
        str(tally.healthy_ended),
        str(tally.healthy_lost),
        str(tally.unrescued),
        f"{early:.0f} / {late:.0f}" if rule == "hedges" else "",
    ]


def missed_targets(scenario: Scenario, tally: Tally) -> list[str]:
    early, late = early_and_late(tally.thresholds)
    calm = scenario.stall_rate == STALL_RATES[0] and not scenario.model.delayed
    missed = {
        "a healthy answer was lost": tally.healthy_lost > 0,
        "too many extra requests": calm and tally.extra_requests / scenario.requests >= MAX_EXTRA_REQUESTS,
        "over the budget": tally.over_budget > 0,
        "the threshold drifted down": late < early * (1 - DRIFT_TOLERANCE),
    }
    return [name for name, happened in missed.items() if happened]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--rule", choices=POLICIES, action="append", help="only these rules")
    options = parser.parse_args()
    cases = list(itertools.product(MODELS, STALL_RATES, (True, False), options.rule or POLICIES))
    scenarios = [Scenario(model, rate, slow, POLICIES[rule], options.requests) for model, rate, slow, rule in cases]

    missed = []
    print(f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}")
    with ProcessPoolExecutor() as pool:
        for (*_, rule), scenario, tally in zip(cases, scenarios, pool.map(simulate, scenarios), strict=True):
            cells = row(scenario, rule, tally)
            print(f"| {' | '.join(cells)} |", flush=True)
            if rule == "hedges":
                missed += [f"{', '.join(cells[:3])}: {name}" for name in missed_targets(scenario, tally)]
    for line in missed:
        print(f"Missed: {line}", file=sys.stderr)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
