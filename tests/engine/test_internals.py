"""The start-up check knows every private name that the engine uses."""

import ast
import inspect
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
from mitmproxy.proxy.layers.http import HttpLayer

from unstall import engine
from unstall.engine.mitm import fast_lane, internals, patches
from unstall.errors import SetupError

SOURCES = [path.read_text() for path in Path(engine.__file__).parent.rglob("*.py") if path.name != "internals.py"]
# None of these is in mitmproxy's documented API, so all of their names count as private.
UNDOCUMENTED = (
    "mitmproxy.addonmanager:AddonManager",
    "mitmproxy.addons.proxyserver:Proxyserver",
    "mitmproxy.addons.tlsconfig:TlsConfig",
    "mitmproxy.certs:CertStore",
    "mitmproxy.proxy.server:ConnectionHandler",
    "mitmproxy.proxy.server:ConnectionIO",
    "mitmproxy.proxy.layer:NextLayer",
    "mitmproxy.proxy.layers.tcp:TCPLayer",
    "mitmproxy.proxy.layers.tls:ClientTLSLayer",
    "mitmproxy.proxy.layers.websocket:WebsocketLayer",
    "mitmproxy.proxy.layers.websocket:WebsocketConnection",
    "mitmproxy.proxy.layers.http._upstream_proxy:HttpUpstreamProxy",
    *(
        f"mitmproxy.proxy.layers.http:{name}"
        for name in ("HttpLayer", "HttpStream", "HttpClient", "Http1Server", "Http1Client", "GetHttpConnection")
    ),
)


def names_of(place):
    module, _, name = place.partition(":")
    for base in getattr(import_module(module), name).__mro__:
        if base.__module__.startswith("mitmproxy"):
            yield from vars(base)
            yield from inspect.get_annotations(base)
            yield from re.findall(r"self\.(\w+)(?:: .*)? = ", inspect.getsource(base))


def private_uses(source, undocumented):
    """By name alone, so it errs towards finding too many."""
    nodes = list(ast.walk(ast.parse(source)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    methods = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    own = methods | {
        node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    used = {node.attr for node in attributes}
    used |= set(re.findall(r'[gs]etattr\(.*?, "(\w+)"', source))
    found = {name for name in used - own if name.startswith("_")}
    if "mitmproxy" in source:
        found |= (used | methods) & undocumented
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and "._" in node.module:
            found |= {alias.name for alias in node.names}
    return {name for name in found if not name.startswith("__")}


def unchecked(*sources):
    patches.skip_stock_addons()
    undocumented = {name for place in UNDOCUMENTED for name in names_of(place)}
    checked = {place.partition(":")[2] for place in internals.PRIVATE_NAMES}
    checked |= {name for names in internals.PRIVATE_NAMES.values() for name in names}
    # The fast lane has a check of its own, which only switches it off.
    checked |= set(re.findall(r"\w+", inspect.getsource(fast_lane.missing_names)))
    return {name for source in sources for name in private_uses(source, undocumented)} - checked


def test_the_check_covers_every_private_name_in_use():
    assert sorted(unchecked(*SOURCES)) == []


def test_a_new_use_of_a_private_name_would_be_found():
    source = """
from mitmproxy.proxy.layers.http._http2 import Http2Server
class Ours(HttpStream):
    def check_killed(self):
        self._mine = self.response_body_buf, transport._sock, getattr(x, "_eof")
"""
    assert unchecked(source) == {
        "Http2Server",
        "check_killed",
        "response_body_buf",
        "_sock",
        "_eof",
    }


def test_a_mitmproxy_that_lacks_a_private_name_is_refused_at_start_up(monkeypatch):
    internals.check()
    monkeypatch.delattr(HttpLayer, "make_stream")
    with pytest.raises(SetupError, match=r"HttpLayer\.make_stream"):
        internals.check()


def test_the_patches_load_no_stock_addon_before_they_can_skip_them():
    code = "import sys, unstall.engine.mitm.patches; print('mitmproxy.addons' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
