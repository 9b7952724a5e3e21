"""`unstall run` from start to end: the private proxy, the command, and the result."""

import asyncio
import dataclasses
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from msgspec import UNSET

from unstall.report.store import Store
from unstall.runner import messages, opencode
from unstall.runner.console import Console
from unstall.runner.environment import inherited, routes, variables
from unstall.runner.files import ResultFile
from unstall.runner.process.supervisor import supervising
from unstall.runner.result import Result, RunEnd
from unstall.runner.runs import Runs
from unstall.settings.model import Settings, variable_name

DELIVERY_SECONDS = 5.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    command: Sequence[str]
    result_file: ResultFile | None = None
    emit_result: bool = False
    strict: bool = False
    retries: int = 0


def run(job: Job, settings: Settings) -> int:
    """Return the exit code."""
    inherited.undo(os.environ)
    exported = variable_name("upstream_proxy")
    if settings.sources.get("upstream_proxy") == exported and exported not in os.environ:
        settings = dataclasses.replace(settings, upstream_proxy=None)
    return asyncio.run(_run(job, settings, Console(settings)))


async def _run(job: Job, settings: Settings, console: Console) -> int:
    began = time.monotonic()
    async with supervising() as supervisor:
        asking = opencode.private_command(job.command)
        # Most of our start-up time goes here, so signals are being taken by now.
        from unstall import app

        plan = routes.plan(settings, job.command, os.environ)
        for note in plan.notes:
            console.say(note)
        async with app.running(plan.settings) as proxy:
            changes = variables.proxy_variables(plan.settings, proxy.proxy, proxy.authority.bundle, os.environ)
            changes |= plan.rewritten(proxy.reverse)
            environ = {**os.environ, **inherited.undoable(changes, os.environ)}
            store = proxy.reporting.store
            runs = Runs(supervisor, console, store, proxy.live, copy_stdout=job.emit_result)
            if (command := await asking) != job.command:
                console.say(f"added {opencode.STANDALONE}: opencode's shared background service cannot be guarded.")
            ending = await runs.until_settled(command, environ, job.retries)
            used_opencode = "opencode" in " ".join([*command, *(row.agent for row in store.rows())])
            if used_opencode and await opencode.end_service(changes["HTTPS_PROXY"]):
                console.say("stopped the opencode service that this run started, as it would hang without our proxy.")
            undelivered = await proxy.reporting.notifier.finish(DELIVERY_SECONDS)

        if ending.retryable and supervisor.interrupt:
            # It came during the deliveries. A 75 would have the caller start again after being told to stop.
            ending = RunEnd(ending.code, signal=supervisor.interrupt.number, running=False)
        result = _result(job, ending, runs, store, undelivered, time.monotonic() - began)
        line = msgspec.json.encode(result) + b"\n"
        if job.result_file:
            _save(line, job.result_file, console)
        log_file = console.close_log()
        if console.terminal and (result.requests or log_file):
            console.say(messages.summary(result, log_file))
        if runs.started:
            for note in messages.bypass(store.totals, plan.settings, job.command, proxy.authority.cert):
                console.say(note)
        if undelivered:
            console.say(messages.undelivered(undelivered))
        last_line = messages.last_line(result, ending.cause) if ending.cause else None
        console.finish(last_line, line if job.emit_result and not runs.stdout_stuck else None)
        return result.exit_code


def _result(job: Job, ending: RunEnd, runs: Runs, store: Store, undelivered: int, seconds: float) -> Result:
    totals, cause = store.totals, ending.cause
    return Result(
        outcome=ending.outcome,
        retryable=ending.retryable,
        category=ending.category,
        exit_code=ending.exit_code(strict=job.strict),
        command_exit_code=ending.code,
        runs=runs.count,
        requests=totals.requests,
        stalls=totals.stalls,
        rescued=totals.rescued,
        input_tokens=totals.input_tokens,
        output_tokens=totals.output_tokens,
        models=store.models(),
        denied_tools=runs.denied_tools,
        undelivered=undelivered,
        duration_seconds=round(seconds, 3),
        provider=cause.request.provider if cause else UNSET,
        provider_request_id=cause.provider_request_id if cause and cause.provider_request_id else UNSET,
        retry_after_seconds=cause.retry_after_seconds if cause and cause.retry_after_seconds is not None else UNSET,
    )


def _save(line: bytes, file: ResultFile, console: Console) -> None:
    try:
        file.write(line)
    except OSError as error:
        console.say(f"cannot write {file.path} ({error.strerror}). It would hold: {line.decode().strip()}")
