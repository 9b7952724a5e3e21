"""Check, before any traffic, that mitmproxy still has the private names that the engine uses."""

import inspect
from importlib import import_module
from typing import Any

from unstall.errors import SetupError

# An attribute that `__init__` sets is found among the names that its code uses.
PRIVATE_NAMES = {
    "mitmproxy.proxy.server:ConnectionHandler": (
        "transports",
        "max_conns",
        "server_event",
        "drain_writers",
        "close_connection",
    ),
    "mitmproxy.proxy.mode_servers:ServerInstance": ("make", "handle_stream"),
    "mitmproxy.proxy.layer:Layer": ("_paused", "_handle_event"),
    "mitmproxy.proxy.layers.http:HttpLayer": (
        "streams",
        "connections",
        "command_sources",
        "waiting_for_establishment",
        "make_stream",
        "event_to_child",
    ),
    "mitmproxy.proxy.layers.http:HttpStream": (
        "server_state",
        "state_stream_response_body",
        "handle_connect_regular",
        "handle_connect_finish",
    ),
    "mitmproxy.proxy.layers.http:GetHttpConnection": ("connection_spec_matches",),
    "mitmproxy.proxy.layers.http:HttpClient": ("_handle_event",),
    "mitmproxy.proxy.layers.http:Http1Server": ("buf", "read_headers", "read_body", "passthrough"),
    "mitmproxy.proxy.layers.http:Http1Client": ("buf", "read_headers", "read_body", "done"),
    "mitmproxy.proxy.layers.http._upstream_proxy:HttpUpstreamProxy": ("make", "tunnel_connection"),
    "mitmproxy.proxy.layers.tcp:TCPLayer": ("start", "relay_messages"),
    "mitmproxy.proxy.layers.websocket:WebsocketConnection": ("send2", "frame_buf"),
    "h11._receivebuffer:ReceiveBuffer": ("_data",),
    "asyncio:StreamReader": ("_buffer",),
}


def _has(owner: Any, name: str) -> bool:
    initializers = (vars(base).get("__init__") for base in owner.__mro__)
    return hasattr(owner, name) or any(
        inspect.isfunction(function) and name in function.__code__.co_names for function in initializers
    )


def check() -> None:
    for place, names in PRIVATE_NAMES.items():
        module, _, class_name = place.partition(":")
        try:
            owner = getattr(import_module(module), class_name)
            missing = next((f"{class_name}.{name}" for name in names if not _has(owner, name)), None)
        except (ImportError, AttributeError):
            missing = f"{module}.{class_name}"
        if missing:
            raise SetupError(f"this mitmproxy lacks {missing}; install one that fits: 'mitmproxy>=12.2.3,<12.3'")
