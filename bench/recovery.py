"""Seconds from a stall until a real agent has its answer, alone and through unstall with default settings.

It prints Markdown, and a missed target is exit 1. The timers are real, so it takes about twelve minutes.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from tests.twins.harness import Case, Twin, play
from unstall.rehearsal.replies import TEXT, Reply
from unstall.rehearsal.requests import sample

HISTORY_ANSWERS = 100
PATIENCE_SECONDS = 630
HEARTBEAT_SECONDS = 5.0
# They mostly sleep, and each takes about 400 MB.
AT_ONCE = 44
# An answer that arrives in one read has no gap in its text to learn from.
QUICK_MODEL = Reply(at="preamble", pause=1.7, pace=0.3)
FAULTS = ("silence", "heartbeats")


@dataclass(frozen=True)
class Contender:
    title: str
    client: str
    host: str
    dialect: str
    model: str
    hedged: bool = True
    has_standby: bool = True


@dataclass(frozen=True)
class Situation:
    title: str
    at: str
    target_seconds: float
    history: bool = True
    hold_all: bool = False

    def holds_for(self, contender: Contender) -> bool:
        needs_standby = self.at == "content" and not self.hold_all
        return contender.hedged and (contender.has_standby or not needs_standby)


_ANTHROPIC = ("api.anthropic.com", "anthropic", "claude-sonnet-4-5")
_OPENAI = ("api.openai.com", "responses", "gpt-5")
CONTENDERS = (
    Contender("Claude Code", "claude-code", *_ANTHROPIC),
    Contender("opencode 1.19", "opencode-1.19-anthropic", *_ANTHROPIC),
    Contender("Gemini CLI", "gemini-cli", "generativelanguage.googleapis.com", "gemini", "gemini-2.5-pro"),
    Contender("Codex, SSE", "codex-sse", *_OPENAI),
    Contender("opencode 2", "opencode-2-anthropic", *_ANTHROPIC, has_standby=False),
    Contender("Codex, WebSocket", "codex-ws", *_OPENAI, hedged=False),
)
ROWS = (
    Situation("Before the first content", "preamble", 15),
    Situation("The same, with an empty history", "preamble", 50, history=False),
    Situation("In mid-text", "content", 20),
    Situation("In mid-text, `--hold all`", "content", 20, hold_all=True),
)


def stalling(contender: Contender, fault: str, at: str) -> Case:
    stall = Reply(fault, at=at, heartbeat_interval=HEARTBEAT_SECONDS)
    return Case(contender.client, [stall, Reply(id="2")], patience=PATIENCE_SECONDS)


def home_with_history(folder: Path, contender: Contender) -> Path:
    """A home through which the contender's model has really answered."""
    request = sample(contender.dialect, model=contender.model)
    case = Case("httpx", [QUICK_MODEL], request=request, host=contender.host)
    twins = play(folder, {f"answer {number}": case for number in range(HISTORY_ANSWERS)}, sides=["through"])
    sides = [twin.through for twin in twins.values()]
    if errors := [side.error for side in sides if side.error]:
        sys.exit(f"a healthy answer failed: {errors[0]}")
    return Path(sides[0].folder, "unstall")


def measure(folder: Path, contenders: list[Contender]) -> dict[str, Twin]:
    slow: dict[str, Case] = {}
    quick: dict[str, Case] = {}
    homes: dict[str, Path] = {}
    for contender, fault, row in product(contenders, FAULTS, ROWS):
        if contender.model not in homes:
            homes[contender.model] = home_with_history(folder / contender.model, contender)
        case = stalling(contender, fault, row.at)
        slow[f"{contender.client} {fault} {row.at}"] = replace(case, sides=["alone"])
        flags = ["--hold", "all"] if row.hold_all else []
        home = homes[contender.model] if row.history else None
        group = quick if row.holds_for(contender) else slow
        group[f"{contender.client} {fault} {row.title}"] = replace(case, flags=flags, home=home, sides=["through"])
    # They start in this order, and the quick ones run while the slow ones wait.
    return dict(play(folder, slow | quick, at_once=AT_ONCE))


def seconds(twin: Twin) -> float | None:
    side = twin.alone or twin.through
    # opencode 2 exits 1 after any broken answer, so only the text counts.
    return float(side.printed_after) if side.error != "hung" and side.text.endswith(TEXT) else None


def shown(twin: Twin) -> str:
    if (value := seconds(twin)) is not None:
        return f"{value:.0f}"
    side = twin.alone or twin.through
    return f"over {PATIENCE_SECONDS}" if side.error == "hung" else f"failed, {side.error}"


def report(twins: dict[str, Twin], contenders: list[Contender], fault: str) -> list[str]:
    """Print one fault's table, and return the targets that were missed."""
    missed = []
    print(f"| {fault.capitalize()} | Target | {' | '.join(contender.title for contender in contenders)} |")
    print("|---" * (len(contenders) + 2) + "|")
    for row in ROWS:
        cells = []
        for contender in contenders:
            alone = twins[f"{contender.client} {fault} {row.at}"]
            through = twins[f"{contender.client} {fault} {row.title}"]
            cells.append(f"{shown(alone)} → **{shown(through)}**")
            took = seconds(through)
            if row.holds_for(contender) and (took is None or took > row.target_seconds):
                missed.append(f"{contender.title}, {fault}: {row.title}")
        print(f"| {row.title} | {row.target_seconds:g} | {' | '.join(cells)} |")
    print()
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agent", action="append", choices=[contender.client for contender in CONTENDERS])
    chosen = parser.parse_args().agent
    contenders = [contender for contender in CONTENDERS if not chosen or contender.client in chosen]
    with tempfile.TemporaryDirectory(prefix="unstall-recovery-") as folder:
        twins = measure(Path(folder), contenders)
    print("Seconds from the stall to the agent's printed answer: alone → **through unstall**.\n")
    missed = [name for fault in FAULTS for name in report(twins, contenders, fault)]
    if missed:
        sys.exit("Missed: " + "; ".join(missed))


if __name__ == "__main__":
    main()
