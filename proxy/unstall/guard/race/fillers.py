"""Keep a waiting client's own timer from firing, but only when it would fire on something healthy."""

import math

from unstall.dialects.base import Filler
from unstall.guard.attempt.state import Attempt
from unstall.guard.client.side import ClientSide
from unstall.guard.policy.plan import ADVERTISED_SHARE, DEFAULT_FILLER_SECONDS, Plan
from unstall.guard.race.attempts import Race
from unstall.records.vocabulary import Hold

# Once held bytes stop, a filler this soon starts the agent's timer about when the last of them would have.
_QUIET_SECONDS = 2.0
_STALLED_TOO_SECONDS = 60.0


def forms_due(now: float, plan: Plan, client: ClientSide, race: Race, *, waiting: bool) -> frozenset[Filler] | None:
    """The forms in which a filler may go out now, or None if none is due. `waiting` is for an outage."""
    interval = plan.policy.filler_interval
    if not interval:
        return None
    profile = plan.profile
    lead = race.lead
    second = _second_attempt(client, race)
    if client.withheld_at is not None or second or lead is None:
        # With no proxy, the client would not be in this silence.
        interval = min(interval, (plan.advertised_timeout or math.inf) / 3)
    silence = now - client.last_sent
    late = silence >= interval

    # An agent that retries by itself keeps its own timer, unless it has reason to wait.
    in_outage = lead is None or (waiting and not client.committed)
    if not profile.resends or in_outage or (lead and _shows_work(plan, lead)):
        return profile.harmless_fillers if late else None
    if second and late and _needs_more_time(now, plan, second, silence):
        return profile.harmless_fillers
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


def _second_attempt(client: ClientSide, race: Race) -> Attempt | None:
    if race.hedge:
        return race.hedge
    if race.lead and race.lead.number > 1 and not client.committed:
        return race.lead
    return None


def _needs_more_time(now: float, plan: Plan, second: Attempt, silence: float) -> bool:
    """Whether the agent's timer is about to cut short a second attempt that still looks alive.

    Each filler restarts that timer. Sent sooner, or for an attempt that has stalled too, it would only put off the
    agent's own retry.
    """
    if now - second.gaps.since > _STALLED_TOO_SECONDS:
        return False
    # Whoever shortened the interval has an agent whose timer is shorter than its default.
    if plan.policy.filler_interval < DEFAULT_FILLER_SECONDS:
        return True
    return silence >= min(plan.profile.timeouts, default=0.0) * ADVERTISED_SHARE
