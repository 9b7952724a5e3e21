"""Records and flows, made by hand."""

import itertools
import time

from unstall.dialects.base import Category
from unstall.records.lifecycle import Finished, Request, Stalled, Started
from unstall.records.views import Flow
from unstall.records.vocabulary import Kind, Outcome, Remedy

_ids = itertools.count(1)


def request(**fields):
    usual = {"provider": "openai", "host": "api.openai.com", "dialect": "chat", "model": "big", "has_tools": True}
    usual |= {"id": f"{next(_ids):08x}", "started_at": time.time(), "agent": "opencode", "session": "main"}
    return Request(**usual | fields)


def finished(of, ending="ok", **fields):
    """`ending` is an outcome, or the category of a failure."""
    if ending in Outcome:
        usual = {"outcome": Outcome(ending)}
    elif ending == "stall":
        usual = {"outcome": Outcome.ABORTED, "category": Category.STALL, "kind": Kind.IDLE, "stalls": 1}
    else:
        usual = {"outcome": Outcome.PROVIDER_ERROR, "category": Category(ending)}
    return Finished(request=of, **{"at": time.time()} | usual | fields)


def stalled(of, **fields):
    return Stalled(request=of, **{"at": time.time(), "kind": Kind.IDLE, "remedy": Remedy.REPLAY} | fields)


def whole(ending="ok", **fields):
    """The records of one request."""
    made = request(**fields)
    return [Started(request=made), finished(made, ending)]


def flow(**fields):
    return Flow(**{"id": "f1", "provider": "openai", "host": "api.openai.com", "phase": "streaming"} | fields)


class ScriptedLive:
    def __init__(self, *flows):
        self.healthy = True
        self.open = list(flows)
        self.killed = []

    def flows(self):
        return list(self.open)

    def kill(self, flow_id):
        found = any(each.id == flow_id for each in self.open)
        self.killed += [flow_id] * found
        self.open = [each for each in self.open if each.id != flow_id]
        return found
