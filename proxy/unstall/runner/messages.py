"""What `run` says on stderr once the command has ended."""

from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import urlsplit

from unstall.guard.policy.providers import known_provider
from unstall.records.lifecycle import Finished
from unstall.report.status import Totals
from unstall.report.text import duration
from unstall.runner.result import Result
from unstall.settings.model import Settings

MAX_HOSTS_SHOWN = 8

_NODE = (
    "Node before 22.21 ignores the proxy variables, as does aiohttp without trust_env=True: upgrade, "
    "or add --reverse 127.0.0.1:PORT=https://PROVIDER and make http://127.0.0.1:PORT the program's base URL."
)
_OPENCODE = "opencode's shared background service makes its calls outside this run: give opencode --standalone."


def describe(failure: Finished) -> str:
    """Such as: rate_limit from openai (model gpt-5, HTTP 429, retry after 20s)"""
    request, wait = failure.request, failure.retry_after_seconds
    details = [
        failure.kind if failure.category == "stall" else None,
        request.model and f"model {request.model}",
        f"HTTP {failure.status}" if failure.status and failure.status >= 400 else None,
        failure.error_code,
        failure.provider_request_id and f"request id {failure.provider_request_id}",
        f"retry after {duration(wait)}" if wait else None,
    ]
    known = ", ".join(detail for detail in details if detail)
    return f"{failure.category or 'unknown'} from {request.provider}" + (f" ({known})" if known else "")


def last_line(result: Result, failure: Finished) -> str:
    return f"{'PROVIDER_RETRYABLE' if result.retryable else 'PROVIDER_FAILED'}: {describe(failure)}"


def summary(result: Result, log_file: Path | None) -> str:
    counts = f"{_count(result.requests, 'request')}, {_count(result.stalls, 'stall')}, {result.rescued} rescued"
    return f"{counts}; log: {log_file}" if log_file else counts


def undelivered(count: int) -> str:
    return f"{_count(count, 'notification')} not delivered: see `unstall outbox`, and `unstall outbox retry`."


def bypass(totals: Totals, settings: Settings, command: Sequence[str], ca_cert: Path) -> list[str]:
    """Why traffic may have gone round the guard, the likeliest cause first. Empty if there is no sign of that."""
    causes = []
    if totals.ca_rejected:
        causes.append(
            f"A client of {_hosts(totals.ca_rejected)} did not trust unstall's CA: "
            f"let it inherit SSL_CERT_FILE and NODE_EXTRA_CA_CERTS, or add {ca_cert} to its own CA setting."
        )
    if _passed(totals, settings):
        return causes
    if totals.tunnelled:
        causes.append(
            f"Tunnelled, not guarded: {_hosts(totals.tunnelled)}. "
            f"If one is your gateway, name it: --guard-host {totals.tunnelled.most_common(1)[0][0]}"
        )
    opencode = any(Path(word).name.startswith("opencode") for word in command[:3])
    if opencode:
        causes.append(_OPENCODE)
    elif not totals.ca_rejected:
        causes += [_NODE, _OPENCODE]
    return ["no provider request passed through, so nothing was guarded.", *(f"- {cause}" for cause in causes)]


def _passed(totals: Totals, settings: Settings) -> bool:
    """A call that names no model counts only on a provider's host, and only if nothing went round the guard."""
    gateways = [*settings.guard_host, *(urlsplit(each.url).hostname or "" for each in settings.reverse)]
    reached = any(
        known_provider(host) or any(fnmatchcase(host, glob) for glob in gateways) for host in totals.other_hosts
    )
    return totals.model_requests > 0 or (reached and not totals.tunnelled and not totals.ca_rejected)


def _hosts(hosts: Counter[str]) -> str:
    shown = ", ".join(host for host, _ in hosts.most_common(MAX_HOSTS_SHOWN))
    return shown + (f" and {len(hosts) - MAX_HOSTS_SHOWN} more" if len(hosts) > MAX_HOSTS_SHOWN else "")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
