"""Keep a waiting client's own timer from firing, but only when it would fire on something healthy."""

import math

from unstall.dialects.base import Filler
from unstall.guard.attempt.state import Attempt
from unstall.guard.client import ClientSide
from unstall.guard.policy.plan import ADVERTISED_SHARE, Plan
from unstall.records.vocabulary import Hold

# Once held bytes stop, a filler this soon starts the agent's timer about when the last of them would have.
_QUIET_SECONDS = 2.0


def forms_due(now: float, plan: Plan, client: ClientSide, lead: Attempt | None) -> frozenset[Filler] | None:
    """The forms in which a filler may go out now, or None if none is due. `lead` is None unless it runs alone."""
    interval = plan.policy.filler_interval
    if not interval:
        return None
    profile = plan.profile
    ours_to_explain = client.withheld_at is not None or lead is None
    if ours_to_explain:
        interval = min(interval, (plan.advertised_timeout or math.inf) / 3)
    late = now - client.last_sent >= interval

    # An agent that retries by itself keeps its own timer, unless it has reason to wait.
    if not profile.resends or lead is None or _shows_work(plan, lead):
        return profile.harmless_fillers if late else None
    if client.withheld_at is None or not (late or now - client.withheld_at >= _QUIET_SECONDS):
        return None
    # Comments alone would not have reset a timer that counts events.
    return profile.harmless_fillers if client.withheld_event else profile.fillers


def must_release(now: float, plan: Plan, client: ClientSide, attempt: Attempt) -> bool:
    """Whether a client that can take no filler needs the held bytes themselves, to keep its timer from firing."""
    if client.withheld_at is None or not attempt.holdback.holding:
        return False
    timeout = plan.advertised_timeout or min(plan.profile.timeouts, default=None)
    if timeout:
        return now - client.last_sent >= timeout * ADVERTISED_SHARE
    # Its timer is unknown. Only a user who asked for whole answers has accepted that risk.
    return attempt.holdback.hold is not Hold.ALL


def _shows_work(plan: Plan, attempt: Attempt) -> bool:
    body = attempt.reading
    if body and body.reader.item_open:
        return True
    loading = attempt.route.local and attempt.first_content_at is None
    return plan.call.flex or loading or attempt.factor > 1
