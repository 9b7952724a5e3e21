"""Packets are dropped for real, in a network namespace of the test's own."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.helpers import connect, fetch, tcp_server
from tests.support.proxy import wait_until
from unstall.engine import tcp
from unstall.rehearsal.replies import Reply
from unstall.rehearsal.script import Gate
from unstall.settings.values import Keepalive

PATIENT = ("--idle-timeout", "600", "--keepalive", "1,1,2")


def test_a_path_that_dies_in_mid_stream_is_found_within_5_seconds(netns, provider, start_proxy):
    proxy, gate = start_proxy(*PATIENT), Gate()
    provider.queue(Reply(gate=gate))
    with proxy.client() as client, ThreadPoolExecutor() as pool:
        result = pool.submit(fetch, client, provider.url)
        wait_until(lambda: [flow["phase"] for flow in proxy.api("/api/flows")] == ["streaming"])
        netns.drop(provider.requests[0].peer[1])
        dropped = time.monotonic()
        wait_until(lambda: any("not answering" in flow["diagnosis"] for flow in proxy.api("/api/flows")))
        assert not result.result().whole
        assert time.monotonic() - dropped < 5
    assert proxy.metric("unstall_stalls_total") == proxy.metric("unstall_stalls_total", kind="dead_path") == 1


def test_a_model_that_is_quiet_on_a_live_path_is_left_alone(netns, provider, start_proxy):
    proxy = start_proxy(*PATIENT)
    provider.queue(Reply(pause=6))
    with proxy.client() as client, ThreadPoolExecutor() as pool:
        result = pool.submit(fetch, client, provider.url)
        wait_until(lambda: any("alive (" in flow["diagnosis"] for flow in proxy.api("/api/flows")))
        assert result.result().body == Reply().body("chat")
    assert proxy.metric("unstall_stalls_total") == 0


def test_a_request_written_into_a_dead_pooled_connection_is_replayed_within_5_seconds(netns, provider, start_proxy):
    proxy = start_proxy(*PATIENT)
    with proxy.client() as client:
        fetch(client, provider.url)
        netns.drop(provider.requests[0].peer[1])
        assert fetch(client, provider.url).body == Reply().body("chat")
    [verdict] = wait_until(lambda: proxy.events("stall"))
    assert (verdict["kind"], verdict["remedy"]) == ("dead_path", "replay")
    assert verdict["silent_seconds"] < 5


def test_a_connection_that_is_never_answered_meets_the_connect_limit(netns, provider, start_proxy):
    proxy = start_proxy("--connect-timeout", "0.5")
    netns.drop(provider.port)
    with proxy.client() as client:
        assert fetch(client, provider.url).headers["x-unstall-kind"] == "connect"
    netns.map_hosts("tunnelled.test")
    _, head = connect(proxy, f"tunnelled.test:{provider.port}")
    assert head.startswith(b"HTTP/1.1 502")
    assert "no connection within 0.5 s" in wait_until(lambda: proxy.events("tunnel"))[0]["detail"]


def test_a_tls_handshake_that_is_never_answered_meets_the_connect_limit(start_proxy):
    proxy = start_proxy("--guard-host", "*", "--connect-timeout", "0.5")
    with socket.create_server(("127.0.0.1", 0)) as deaf, proxy.client() as client:
        result = fetch(client, f"https://127.0.0.1:{deaf.getsockname()[1]}")
    assert (result.status, result.headers["x-unstall-kind"]) == (504, "connect")


def test_a_tunnel_has_keepalive_too_and_its_death_is_a_reset(netns, start_proxy):
    def greet(sock):
        sock.sendall(b"220 hello\r\n")
        sock.recv(1)

    proxy = start_proxy(*PATIENT)
    with tcp_server(greet) as port:
        sock, _ = connect(proxy, f"127.0.0.1:{port}")
        assert sock.recv(100) == b"220 hello\r\n"
        netns.drop(port)
        with pytest.raises(ConnectionResetError):
            sock.recv(100)
    assert "stopped answering" in wait_until(lambda: proxy.events("tunnel"))[0]["detail"]


def test_macos_gets_its_own_spelling_of_the_options():
    options = tcp.keepalive_options(Keepalive(15, 5, 3), "darwin")
    assert [option[1:] for option in options] == [
        (socket.SO_KEEPALIVE, 1),
        (0x10, 15),
        (0x101, 5),
        (0x102, 3),
        (0x80, 30),
    ]
