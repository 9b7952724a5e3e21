"""Put records into log lines: what happened, and what was done about it."""

import logging

from unstall.records.lifecycle import CaRejected, Finished, Record, Request, Stalled
from unstall.records.vocabulary import Outcome, Remedy
from unstall.report.status import Change, ModelChanged
from unstall.report.store import MAX_NAMES
from unstall.report.text import duration

logger = logging.getLogger(__name__)

_DONE = {
    Remedy.REPLAY: "replaying it on a new connection",
    Remedy.STATUS: "answered 504, so that the client retries",
    Remedy.FIN: "cut the client's stream, so that it retries",
    Remedy.EVENT: "sent the client an error event and cut its stream",
    Remedy.JSON: "sent the client an error that it retries",
    Remedy.CLOSE: "closed the WebSocket with 1011, so that the client retries",
    Remedy.NONE: "changed nothing",
}


class LogLines:
    def __init__(self) -> None:
        self._rejected: set[str] = set()

    def on_record(self, record: Record) -> None:
        match record:
            case Stalled():
                _stalled(record)
            case Finished(status=404, request=Request(model=None, generates=False)):
                pass  # Package managers and agents look for optional things all the time.
            case Finished(outcome=Outcome.PROVIDER_ERROR):
                _provider_error(record)
            case Finished(outcome=Outcome.RESCUED, attempts=attempts, duration_seconds=seconds):
                words = f"rescued: attempt {attempts} gave the whole answer, {duration(seconds)} after the request"
                _say(logging.INFO, "rescued", record.request, words, attempts=attempts)
            case CaRejected(host=host) if host not in self._rejected and len(self._rejected) < MAX_NAMES:
                self._rejected.add(host)
                logger.warning(
                    "a client of %s does not trust unstall's CA; start it with `unstall run`, or set the variables "
                    "that `unstall env` prints",
                    host,
                    extra={"event": "ca_rejected", "fields": {"host": host}},
                )

    def on_change(self, change: Change) -> None:
        if isinstance(change, ModelChanged):
            words = f"model changed: from {change.previous} to {change.request.model}"
            _say(logging.WARNING, "model_changed", change.request, words, previous_model=change.previous)


def _stalled(stall: Stalled) -> None:
    words = f"stall ({stall.kind}): {stall.detail or f'silent for {duration(stall.silent_seconds)}'}"
    words += f"; {_DONE[stall.remedy]}"
    if stall.why_no_replay:
        words += f"; no replay: {stall.why_no_replay}"
    if stall.tool_call_seen:
        words += "; the client already had a whole tool call and may have run it"
    _say(
        logging.WARNING,
        "stall",
        stall.request,
        words,
        kind=stall.kind,
        remedy=stall.remedy,
        attempt=stall.attempt,
        silent_seconds=round(stall.silent_seconds, 3),
        why_no_replay=stall.why_no_replay,
        tool_call_seen=stall.tool_call_seen,
    )


def _provider_error(failure: Finished) -> None:
    facts = [
        f"status {failure.status}" if failure.status else None,
        failure.error_code,
        f"retry after {duration(failure.retry_after_seconds)}" if failure.retry_after_seconds else None,
        f"request id {failure.provider_request_id}" if failure.provider_request_id else None,
    ]
    _say(
        logging.WARNING,
        "provider_error",
        failure.request,
        f"provider error ({failure.category}): {', '.join(filter(None, facts)) or 'no details'}; passed it on",
        category=failure.category,
        status=failure.status,
        error_code=failure.error_code,
        retry_after_seconds=failure.retry_after_seconds,
        provider_request_id=failure.provider_request_id,
    )


def _say(level: int, event: str, request: Request, words: str, **more: object) -> None:
    who = " ".join(filter(None, (request.id, request.agent, request.provider, request.model)))
    fields = {name: getattr(request, name) for name in ("id", "agent", "session", "provider", "host", "model", "drill")}
    prefix = "drill: " if request.drill else ""
    logger.log(level, "%s%s [%s]", prefix, words, who, extra={"event": event, "fields": fields | more})
