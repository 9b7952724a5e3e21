"""The admin routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from importlib.resources import files

import msgspec
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from unstall.admin.server import Site
from unstall.report import metrics
from unstall.report.database import DatabaseError
from unstall.report.history import query

SNAPSHOT_SECONDS = 1.0
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]
_PAGE = {
    path: (files("unstall.admin").joinpath("page", name).read_bytes(), media_type)
    for path, name, media_type in (
        ("/", "index.html", "text/html"),
        ("/page/style.css", "style.css", "text/css"),
        ("/page/main.js", "main.js", "text/javascript"),
        ("/page/views.js", "views.js", "text/javascript"),
        ("/page/icon.svg", "icon.svg", "image/svg+xml"),
    )
}


def build(site: Site) -> ASGIApp:
    routes = _Routes(site)
    app = Starlette(
        routes=[
            Route("/healthz", routes.health),
            Route("/metrics", routes.metrics),
            Route("/ca.pem", routes.certificate),
            Route("/api/status", routes.status),
            Route("/api/flows", routes.flows),
            Route("/api/flows/{id}/kill", routes.kill, methods=["POST"]),
            Route("/api/history", routes.history),
            Route("/api/outbox", routes.outbox),
            Route("/api/events", routes.events),
            *(Route(path, routes.page) for path in _PAGE),
        ],
        exception_handlers={DatabaseError: routes.unavailable},
    )

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        refusal = site.access.refusal(scope["path"], Headers(scope=scope))
        await (_error(*refusal) if refusal else app)(scope, receive, send_with_headers)

    return guarded


class _Routes:
    """Each is async, which keeps it on the loop, where the store and the flows live."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._reporting = site.reporting

    async def health(self, request: Request) -> Response:
        return PlainTextResponse("ok\n") if self._site.live.healthy else PlainTextResponse("not serving\n", 503)

    async def metrics(self, request: Request) -> Response:
        return Response(self._reporting.metrics.render(), media_type=metrics.CONTENT_TYPE)

    async def certificate(self, request: Request) -> Response:
        try:
            return Response(await asyncio.to_thread(self._site.ca_cert.read_bytes), media_type="application/x-pem-file")
        except OSError as error:
            return _error(503, f"cannot read the certificate: {error.strerror}; restart the proxy")

    async def status(self, request: Request) -> Response:
        return _json(self._reporting.status())

    async def flows(self, request: Request) -> Response:
        return _json(self._site.live.flows())

    async def kill(self, request: Request) -> Response:
        flow_id = request.path_params["id"]
        return _json({"killed": flow_id}) if self._site.live.kill(flow_id) else _error(404, "no open flow has that id")

    async def history(self, request: Request) -> Response:
        try:
            asked = query.parse(request.query_params)
        except ValueError as error:
            return _error(400, str(error))
        return _json(await self._reporting.history.answer(asked))

    async def outbox(self, request: Request) -> Response:
        return _json(await self._reporting.notifier.entries())

    async def events(self, request: Request) -> Response:
        snapshots = self._snapshots() if request.method == "GET" else iter(())
        return StreamingResponse(snapshots, media_type="text/event-stream")

    async def page(self, request: Request) -> Response:
        content, media_type = _PAGE[request.scope["path"]]
        return Response(content, media_type=media_type)

    async def unavailable(self, request: Request, error: Exception) -> Response:
        return _error(503, str(error))

    async def _snapshots(self) -> AsyncIterator[str]:
        """Whole snapshots, so that a reader that falls behind has nothing queued and misses nothing."""
        reporting, live, closing = self._reporting, self._site.live, self._site.closing
        while not closing.is_set():
            flows = live.flows()
            snapshot = {
                "at": time.time(),
                "healthy": live.healthy,
                "status": reporting.store.rows(flows, reporting.notifier.undelivered_for),
                "flows": flows,
                "stalled": reporting.history.stalled,
                "history_problem": reporting.history.problem,
                "undelivered": sum(undelivered for _, undelivered in reporting.notifier.counts().values()),
            }
            yield f"event: snapshot\ndata: {_encode(snapshot)}\n\n"
            with suppress(TimeoutError):
                await asyncio.wait_for(closing.wait(), SNAPSHOT_SECONDS)


def _encode(value: object) -> str:
    """ASCII only, so that it is safe in a terminal and any text from the wire fits."""
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":"))


def _json(value: object) -> Response:
    return Response(_encode(value), media_type="application/json")


def _error(status: int, reason: str) -> Response:
    headers = {"www-authenticate": 'Basic realm="unstall", charset="UTF-8"'} if status == 401 else None
    return Response(_encode({"error": reason}), status, headers, "application/json")
