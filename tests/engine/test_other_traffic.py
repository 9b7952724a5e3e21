"""Tunnels, and requests to a named host that are no model calls. tests/twins/test_tools.py has the other hosts."""

import json
import socket
import threading
import time

import httpx
import psutil
import pytest

from tests.engine.helpers import ask, connect, dial, read_all, read_head, read_request, reset, skip, tcp_server
from tests.support.proxy import Proxy, wait_until

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"
MIB = 1 << 20


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    flags = ("--max-request-size", "16MiB", "--guard-host", "localhost")
    running = Proxy(tmp_path_factory.mktemp("proxy"), *flags).wait_until_listening()
    yield running
    running.stop()
    assert "an internal error" not in running.log


def head_of(method, port, *headers, path="/"):
    return "\r\n".join([f"{method} http://localhost:{port}{path} HTTP/1.1", "host: a.test", *headers, "", ""]).encode()


def test_a_client_that_half_closes_its_tunnel_still_gets_the_reply(proxy):
    with tcp_server(lambda sock: sock.sendall(read_all(sock).upper())) as port:
        sock, _ = connect(proxy, f"127.0.0.1:{port}")
        sock.sendall(b"hello")
        sock.shutdown(socket.SHUT_WR)
        assert read_all(sock) == b"HELLO"
    wait_until(lambda: proxy.api("/api/flows") == [])


def test_a_reset_in_a_tunnel_stays_a_reset(proxy):
    with tcp_server(lambda sock: sock.recv(9) and reset(sock)) as port:
        sock, _ = connect(proxy, f"127.0.0.1:{port}")
        sock.sendall(b"hello")
        with pytest.raises(ConnectionResetError):
            read_all(sock)


def test_a_tunnel_closes_when_its_server_leaves_without_a_word(proxy):
    with tcp_server(lambda sock: time.sleep(0.2)) as port:
        assert read_all(connect(proxy, f"127.0.0.1:{port}")[0]) == b""


def test_a_tunnel_does_not_deadlock_when_its_server_writes_before_it_reads(proxy):
    def write_first(sock):
        time.sleep(0.5)
        sock.sendall(b"y" * 24 * MIB)
        skip(sock, 24 * MIB)

    with tcp_server(write_first) as port:
        sock, _ = connect(proxy, f"127.0.0.1:{port}")
        threading.Thread(target=sock.sendall, args=(b"x" * 24 * MIB,), daemon=True).start()
        assert len(read_all(sock)) == 24 * MIB


def test_an_early_answer_does_not_wait_behind_the_upload(proxy):
    done = threading.Event()

    def refuse(sock):
        read_head(sock)
        sock.sendall(b"HTTP/1.1 400 No\r\ncontent-length: 2\r\n\r\n")
        time.sleep(0.2)
        sock.sendall(b"no")
        done.wait(60)

    with tcp_server(refuse) as port, proxy.client(timeout=20) as client:
        assert client.put(f"http://localhost:{port}/", content=b"x" * 12 * MIB).text == "no"
        done.set()


@pytest.mark.parametrize(("method", "second"), [("GET", 200), ("POST", 504)])
def test_only_a_read_only_request_is_sent_again_when_its_pooled_connection_was_stale(proxy, method, second):
    def answer_once(sock):
        read_request(sock)
        sock.sendall(OK)
        read_request(sock)

    with tcp_server(answer_once) as port, proxy.client() as client:
        assert [client.request(method, f"http://localhost:{port}/").status_code for _ in range(2)] == [200, second]


def test_the_504_to_a_head_request_has_no_body(proxy):
    with tcp_server(read_head) as port:
        sock, head = ask(proxy.address, head_of("HEAD", port) * 2)
        assert (head[:12], read_head(sock)[:12]) == (b"HTTP/1.1 504",) * 2


def test_a_request_with_trailers_is_answered(proxy):
    with tcp_server(lambda sock: read_head(sock) and (sock.sendall(OK), read_all(sock))) as port:
        request = head_of("PUT", port, "transfer-encoding: chunked") + b"1\r\nx\r\n0\r\nx-sum: 1\r\n\r\n"
        assert ask(proxy.address, request)[1].startswith(b"HTTP/1.1 200")


def test_a_413_also_follows_a_100_continue(proxy):
    headers = ("expect: 100-continue", "transfer-encoding: chunked")
    sock, head = ask(proxy.address, head_of("POST", 1, *headers, path="/v1/messages"))
    sock.sendall(b"%x\r\n" % (17 * MIB) + b"x" * 17 * MIB)
    assert (head[:12], read_head(sock)[:12]) == (b"HTTP/1.1 100", b"HTTP/1.1 413")


def test_an_upgraded_connection_is_not_kept_in_memory(proxy):
    def upgrade(sock):
        read_head(sock)
        sock.sendall(b"HTTP/1.1 101 OK\r\nupgrade: tcp\r\nconnection: upgrade\r\n\r\n" + b"x" * 150 * MIB)
        sock.recv(1)

    process = psutil.Process(proxy.process.pid)
    before = process.memory_info().rss
    with tcp_server(upgrade) as port:
        sock, _ = ask(proxy.address, head_of("GET", port, "upgrade: tcp", "connection: upgrade"))
        skip(sock, 150 * MIB)
        assert process.memory_info().rss - before < 75 * MIB


def test_another_sites_session_header_is_not_recorded(proxy):
    with tcp_server(read_head) as port, proxy.client() as client:
        client.get(f"http://localhost:{port}/", headers={"x-session-id": "a-login", "user-agent": "site-client"})
    wait_until(lambda: any(row["agent"] == "site-client" for row in proxy.api("/api/history")))
    assert "a-login" not in proxy.log + json.dumps(proxy.api("/api/history"))


def test_an_upload_that_keeps_moving_may_outlast_the_slow_client_limit(start_proxy):
    with tcp_server(lambda sock: read_request(sock) and sock.sendall(OK)) as port:
        sock = dial(start_proxy("--slow-client-timeout", "2", "--guard-host", "localhost").address)
        sock.sendall(head_of("PUT", port, "content-length: 400000"))
        for _ in range(40):
            sock.sendall(b"x" * 10_000)
            time.sleep(0.1)
        assert read_head(sock).startswith(b"HTTP/1.1 200")


def test_watch_only_does_not_turn_a_reset_into_a_clean_end(start_proxy):
    def break_off(sock):
        read_head(sock)
        sock.sendall(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\nhalf")
        time.sleep(0.3)
        reset(sock)

    watcher = start_proxy("--watch-only", "--guard-host", "localhost")
    with tcp_server(break_off) as port, watcher.client() as client, pytest.raises(httpx.ReadError):
        client.get(f"http://localhost:{port}/")
