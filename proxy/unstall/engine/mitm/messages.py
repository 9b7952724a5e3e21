"""Translate between mitmproxy's requests and responses and the guard's plain values."""

from dataclasses import replace

from mitmproxy import http
from mitmproxy.proxy.layers.http import ResponseHeaders
from mitmproxy.proxy.mode_specs import TransparentMode

from unstall.dialects.base import Call
from unstall.dialects.classify import classify, is_responses_socket
from unstall.guard.attempt.body import Head
from unstall.guard.policy.plan import Incoming

_SMALL_BYTES = 1 << 20


def _plain(headers: http.Headers) -> dict[str, str]:
    plain: dict[str, str] = {}
    for raw_name, raw_value in headers.fields:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode(errors="replace")
        plain[name] = f"{plain[name]}, {value}" if name in plain else value
    return plain


def incoming(flow: http.HTTPFlow, body: bytes | None) -> Incoming:
    request, host = flow.request, flow.request.host
    if isinstance(flow.client_conn.proxy_mode, TransparentMode):
        host = flow.client_conn.sni or request.pretty_host
    return Incoming(host.lower().rstrip("."), request.port, request.path, _plain(request.headers), body)


def read_request(flow: http.HTTPFlow) -> tuple[Incoming, Call]:
    request = incoming(flow, flow.request.raw_content)
    call = classify(flow.request.method, request.path, request.headers, request.body)
    if request.headers.get("upgrade", "").lower() == "websocket":
        # A handshake is due as soon as a stream's head, and when Codex's is refused, its turn has failed.
        call = replace(call, streaming=True, generates=is_responses_socket(request.path))
    return request, call


def read_head(response: http.Response) -> Head:
    return Head(response.status_code, _plain(response.headers))


def _is_chunked(headers: http.Headers) -> bool:
    return "chunked" in headers.get("transfer-encoding", "").lower()


def is_framed(response: http.Response) -> bool:
    return "content-length" in response.headers or _is_chunked(response.headers)


def is_small(response: http.Response) -> bool:
    length = response.headers.get("content-length", "")
    return length.isdigit() and int(length) <= _SMALL_BYTES


def ends_with_connection(head: ResponseHeaders) -> bool:
    """Such a body looks complete however its connection ended."""
    return not (head.end_stream or is_framed(head.response))


def head_for_client(request: http.Request, head: ResponseHeaders, *, decoded: bool, reframe: bool) -> ResponseHeaders:
    """A copy, since the upstream endpoint reads the original again when the body ends."""
    original = head.response.data
    response = http.Response(
        original.http_version,
        original.status_code,
        original.reason,
        http.Headers(original.headers.fields),
        None,
        None,
        original.timestamp_start,
        None,
    )
    headers, empty = response.headers, head.end_stream and not decoded
    if decoded:
        headers.pop("content-encoding", None)
        headers.pop("content-length", None)
    if request.is_http10:
        headers.pop("transfer-encoding", None)
    elif reframe and not empty and not is_framed(response):
        headers["transfer-encoding"] = "chunked"
        response.http_version = "HTTP/1.1"
    response.stream = not empty
    return ResponseHeaders(head.stream_id, response, empty)


def connect_failure(error: str) -> str:
    if error.startswith("Certificate verify failed"):
        return f"{error[:200]}; if this is your own gateway or proxy, pass its CA with --upstream-ca"
    return f"could not connect: {error[:200]}"
