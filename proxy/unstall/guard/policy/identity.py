"""Tell conversations and their subagents apart by the headers that agents send."""

from collections.abc import Mapping

from unstall.text import clip


def conversation(headers: Mapping[str, str]) -> tuple[str | None, str | None]:
    """The request's own conversation or subagent, and its parent."""

    def first(*names: str) -> str | None:
        return next((clip(headers[name]) for name in names if headers.get(name)), None)

    if root := first("x-claude-code-session-id"):
        agent = first("x-claude-code-agent-id")
        return (agent, first("x-claude-code-parent-agent-id") or root) if agent else (root, None)

    if thread := first("thread-id"):
        # A Codex subagent shares the session id, and has a thread of its own.
        parent = first("x-codex-parent-thread-id", "session-id", "session_id")
        return thread, parent if parent != thread else None

    # Recent opencode puts the parent's id in its older headers, so the newest header goes first.
    own = first(
        "x-opencode-session-id", "x-session-id", "x-session-affinity", "x-opencode-session", "session-id", "session_id"
    )
    parent = first("x-opencode-parent-session-id", "x-parent-session-id", "x-codex-parent-thread-id")
    return own, parent if parent != own else None
