"""One short line about all agents, for tmux or an agent's status line."""

import re
from collections import Counter
from collections.abc import Sequence

from unstall.report.status import AgentRow, State
from unstall.report.text import duration

FAILURE_SECONDS = 3600.0
"""An agent that failed and was closed never sends the request that would clear its failure."""
_MAX_NAME_CHARS = 20
_URGENCY = (State.QUIET, State.RETRYING, State.FAILED, State.WORKING)


def line(rows: Sequence[AgentRow], silent_proxies: int, now: float) -> str:
    """The most urgent agent by name, and a count of the others."""
    active = [row for row in rows if _is_news(row, now)]
    active.sort(key=lambda row: (_URGENCY.index(row.state), row.since))
    parts = []
    if active and active[0].state is not State.WORKING:
        parts.append(_trouble(active.pop(0), now))
    parts += [f"{count} {state}" for state, count in Counter(row.state for row in active).items()]
    if silent_proxies:
        parts.append(f"{silent_proxies} not answering")
    return f"unstall: {', '.join(parts) or 'idle'}"


def _is_news(row: AgentRow, now: float) -> bool:
    if row.state is State.FAILED:
        return now - row.since < FAILURE_SECONDS
    return row.state is not State.IDLE


def _trouble(row: AgentRow, now: float) -> str:
    words = [_plain(row.agent), row.state.value]
    if row.state is not State.FAILED:
        words.append(duration(now - row.since))
    cause = row.cause or row.category
    if cause:
        words.append(f"({_plain(cause)})")
    return " ".join(words)


def _plain(name: str) -> str:
    """tmux acts on `#`, and a shell's prompt on `%`, `$` and more, though all of those print."""
    return re.sub(r"[^\w.-]", "?", name[:_MAX_NAME_CHARS], flags=re.ASCII)
