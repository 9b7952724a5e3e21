"""`unstall kill`"""

import sys
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from unstall.cli.flows import show_flows
from unstall.cli.options import with_settings
from unstall.errors import SetupError
from unstall.report.text import duration
from unstall.settings.model import Settings
from unstall.text import scrub

if TYPE_CHECKING:
    from unstall.admin.client import AdminClient

FlowId = Annotated[
    str | None, typer.Argument(metavar="ID", help="An id from `unstall flows`. With none, the one quiet flow.")
]


def register(app: typer.Typer) -> None:
    app.command()(kill)


@with_settings("home", "admin", "admin_token")
def kill(settings: Settings, flow_id: FlowId = None) -> None:
    """Treat one flow as stalled now. It is replayed, or ended so that its client retries."""
    from unstall.admin import client

    if flow_id is not None and not (flow_id.isascii() and flow_id.replace("-", "").isalnum()):
        raise SetupError(f"{flow_id!r} is no flow id; take one from `unstall flows`")
    proxies = client.targets(settings)
    if not proxies:
        raise SetupError(client.nothing_running(settings))
    if flow_id is None:
        _kill_the_quiet_one(settings, proxies)
    elif _kill(proxies, flow_id):
        print(f"Flow {flow_id} is now treated as stalled.")
    else:
        _give_up(f"no open flow has the id {flow_id}; see `unstall flows`")


def _kill_the_quiet_one(settings: Settings, proxies: "list[AdminClient]") -> None:
    from unstall.admin import client
    from unstall.report.concerns import TUNNEL, Concern, JudgedFlow, by_urgency, quiet_seconds

    requests = [flow for flow in client.gather(settings, "/api/flows", JudgedFlow) if flow.phase != TUNNEL]
    quiet = [flow for flow in requests if flow.concern in (Concern.QUIET, Concern.PATH_DOWN)]
    if not requests:
        _give_up("no request is open, so nothing was killed")
    if len(quiet) != 1:
        show_flows(lambda: sorted(quiet or requests, key=by_urgency))
        found = f"{len(quiet)} flows are quiet" if quiet else "no flow is quiet"
        _give_up(f"{found}, so nothing was killed; give an id: unstall kill ID")
    [flow] = quiet
    # Only the attempt that was quiet: a replay may have taken its place by now.
    if not _kill(proxies, flow.id, f"?attempt={flow.attempt}"):
        _give_up(f"flow {flow.id} has moved on by itself, so nothing was killed")
    whose = scrub(", ".join(filter(None, (flow.agent, flow.model))))
    print(f"Flow {flow.id} ({whose}; quiet for {duration(quiet_seconds(flow))}) is now treated as stalled.")


def _kill(proxies: "list[AdminClient]", flow_id: str, parameters: str = "") -> bool:
    """Raise SetupError if a proxy that may have the flow does not answer."""
    problems = []
    for proxy in proxies:
        try:
            status, body = proxy.call("POST", f"/api/flows/{flow_id}/kill{parameters}")
        except SetupError as problem:
            problems.append(problem)
            continue
        if body == {"killed": flow_id}:
            return True
        if status not in (404, 409):
            problems.append(proxy.unexpected(body))
    if problems:
        raise problems[0]
    return False


def _give_up(reason: str) -> NoReturn:
    print(f"unstall: {reason}", file=sys.stderr)
    raise typer.Exit(1)
