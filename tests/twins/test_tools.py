"""An agent's other tools, once alone and once through unstall, on a host that nobody named and on a named one."""

import hashlib
import os
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.engine.helpers import connect, dial, read_all, read_head, read_request, reset, tcp_server
from tests.support import needs
from tests.support.proxy import Proxy, clean_environment, wait_until

MIB = 1 << 20
OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
SSE = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"
UNNAMED, NAMED = "127.0.0.1", "localhost"


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    flags = ["--guard-host", NAMED, "--max-request-size", "1MiB", "--idle-timeout", "2", "--header-timeout", "60"]
    running = Proxy(tmp_path_factory.mktemp("proxy"), *flags).wait_until_listening()
    yield running
    running.stop()
    assert not [sign for sign in ("an internal error", "a bug in unstall") if sign in running.log], running.log


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def curl(proxy, *arguments):
    """Its exit code, and the body followed by the status. With no proxy it runs alone."""
    route = ["--proxy", proxy.url] if proxy else []
    command = [needs.program("curl"), "-q", "-s", "-m", "60", "-w", " %{http_code}", *route, *arguments]
    done = subprocess.run(command, env={}, capture_output=True)
    return done.returncode, done.stdout


def twin_curl(proxy, *arguments):
    alone = curl(None, *arguments)
    assert curl(proxy, *arguments) == alone
    return alone


@contextmanager
def web_server(answer):
    """`answer(handler, body)` gives the headers and the body of a 200."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def read_body(self):
            if "transfer-encoding" not in self.headers:
                return self.rfile.read(int(self.headers.get("content-length", 0)))
            pieces = []
            while piece := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
                pieces.append(piece)
            return b"".join(pieces)

        def do_GET(self):
            headers, body = answer(self, self.read_body())
            self.wfile.write(b"HTTP/1.1 200 OK\r\n%bcontent-length: %d\r\n\r\n%b" % (headers, len(body), body))

        do_POST = do_PUT = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


def digest(_, body):
    return b"", hashlib.md5(body).hexdigest().encode()


@pytest.mark.parametrize(
    ("host", "path", "options"),
    [
        (UNNAMED, "/bucket/object", ["-T"]),
        (UNNAMED, "/bucket/object", ["-H", "transfer-encoding: chunked", "-T"]),
        (UNNAMED, "/api/chat", ["-X", "POST", "-T"]),
        (NAMED, "/v1/files", ["-X", "POST", "-T"]),
        (NAMED, "/v1/files", ["-X", "POST", "-H", "expect:", "-H", "transfer-encoding: chunked", "-T"]),
    ],
)
def test_an_upload_has_no_size_cap(proxy, tmp_path, host, path, options):
    data = os.urandom(5 * MIB)
    (tmp_path / "file").write_bytes(data)
    with web_server(digest) as port:
        result = twin_curl(proxy, *options, tmp_path / "file", f"http://{host}:{port}{path}")
    assert result == (0, digest(None, data)[1] + b" 200")


def test_git_pushes_and_clones(proxy, tmp_path):
    def git(*arguments, **options):
        command = [needs.program("git"), "-c", "user.name=t", "-c", "user.email=t@example.com", *arguments]
        env = clean_environment(tmp_path) | options.pop("env", {})
        return subprocess.run(command, cwd=tmp_path, env=env, check=True, capture_output=True, **options).stdout

    def backend(request, body):
        path, _, query = request.path.partition("?")
        env = {"GIT_PROJECT_ROOT": str(tmp_path), "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "t", "PATH_INFO": path}
        env |= {"QUERY_STRING": query, "REQUEST_METHOD": request.command}
        env["CONTENT_TYPE"] = request.headers.get("content-type", "")
        headers, _, answer = git("http-backend", env=env, input=body).partition(b"\r\n\r\n")
        return headers + b"\r\n", answer

    git("init", "work")
    (tmp_path / "work/big").write_bytes(os.urandom(3 * MIB))
    git("-C", "work", "add", ".")
    git("-C", "work", "commit", "-m", "Big")
    with web_server(backend) as port:
        for side, route in (("alone", ""), ("through", proxy.url)):
            git("init", "--bare", f"{side}.git")
            url = f"http://{UNNAMED}:{port}/{side}.git"
            git("-c", f"http.proxy={route}", "-C", "work", "push", url, "HEAD:refs/heads/big")
            git("-c", f"http.proxy={route}", "clone", "-b", "big", url, side)
            assert (tmp_path / side / "big").read_bytes() == (tmp_path / "work/big").read_bytes()


def test_a_quiet_stream_is_cut_only_on_a_named_host_and_only_if_it_is_no_subscription(proxy):
    speak = threading.Event()
    opened = threading.Semaphore(0)

    def quiet(sock):
        read_request(sock)
        sock.sendall(SSE + chunk(b"data: 1\n\n"))
        opened.release()
        speak.wait(60)
        sock.sendall(chunk(b"data: 2\n\n") + LAST_CHUNK)

    with tcp_server(quiet) as port, ThreadPoolExecutor(8) as pool:
        patient = [
            [f"http://{UNNAMED}:{port}/__webpack_hmr"],
            [f"http://{UNNAMED}:{port}/api/chat", "--json", '{"text": "a web app of our own", "stream": true}'],
            [f"http://{NAMED}:{port}/v1/sessions/abc/events/stream"],
            [f"http://{NAMED}:{port}/api/pull", "-d", '{"model": "llama3"}'],
        ]
        results = [pool.submit(curl, side, *arguments) for arguments in patient for side in (None, proxy)]
        assert all(opened.acquire(timeout=60) for _ in results)
        code, _ = curl(proxy, f"http://{NAMED}:{port}/feed")
        speak.set()
        assert code != 0
        assert [result.result() for result in results] == [(0, b"data: 1\n\ndata: 2\n\n 200")] * len(results)


@pytest.mark.parametrize("options", [[], ["--proxytunnel"], ["-d", "x"]])
def test_a_closed_port_is_a_failure_with_no_response(proxy, options):
    with socket.socket() as closed:
        closed.bind((UNNAMED, 0))
        for side in (None, proxy):
            code, output = curl(side, *options, f"http://{UNNAMED}:{closed.getsockname()[1]}/")
            assert (code != 0, output) == (True, b" 000")


@pytest.mark.parametrize("host", [UNNAMED, NAMED])
def test_the_server_answers_expect_so_an_early_401_spares_the_upload(proxy, tmp_path, host):
    def refuse(sock):
        assert b"100-continue" in read_head(sock)
        sock.sendall(b"HTTP/1.1 401 No\r\ntransfer-encoding: chunked\r\n\r\n" + chunk(b"log in") + LAST_CHUNK)
        read_all(sock)

    (tmp_path / "file").write_bytes(b"x" * 2 * MIB)
    with tcp_server(refuse) as port:
        options = ["--expect100-timeout", "60", "-w", " %{http_code} %{size_upload}", "-T", tmp_path / "file"]
        assert twin_curl(proxy, *options, f"http://{host}:{port}/file") == (0, b"log in 401 0")


ODD_RESPONSES = {
    "a repeated length": b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\nContent-Length: 2\r\n\r\nok",
    "a list of lengths": b"HTTP/1.1 200 OK\r\ncontent-length: 2, 2\r\n\r\nok",
    "a padded length": b"HTTP/1.1 200 OK\r\ncontent-length: 002\r\n\r\nok",
    "a chunked 204": b"HTTP/1.1 204 OK\r\ntransfer-encoding: chunked\r\n\r\n",
    "a chunked 304": b"HTTP/1.1 304 OK\r\ntransfer-encoding: chunked\r\n\r\n",
    "chunks and a length": CHUNKED[:-2] + b"content-length: 9\r\n\r\n" + chunk(b"ok") + LAST_CHUNK,
    "chunks in HTTP/1.0": CHUNKED.replace(b"1.1", b"1.0") + chunk(b"ok") + LAST_CHUNK,
    "a space in a name": OK.replace(b"OK\r\n", b"OK\r\nx odd: 1\r\nx-folded: a\r\n b\r\n"),
    "bare line feeds": OK.replace(b"\r\n", b"\n"),
    "no reason": OK.replace(b" OK", b""),
    "early hints": b"HTTP/1.1 103 Hints\r\nlink: </a>\r\n\r\n" + OK,
}


@pytest.mark.parametrize("host", [UNNAMED, NAMED])
@pytest.mark.parametrize("name", ODD_RESPONSES)
def test_a_head_that_curl_accepts_is_accepted(proxy, name, host):
    with tcp_server(lambda sock: (read_head(sock), sock.sendall(ODD_RESPONSES[name]))) as port:
        assert twin_curl(proxy, f"http://{host}:{port}/")[0] == 0


BROKEN_RESPONSES = {
    "no reply": (b"", socket.socket.close),
    "a reset for a reply": (b"", reset),
    "a short body": (OK[:-1], socket.socket.close),
    "no last chunk": (CHUNKED + chunk(b"ok"), socket.socket.close),
    "a reset in a body with no length": (b"HTTP/1.1 200 OK\r\n\r\nhalf", reset),
}


@pytest.mark.parametrize("name", BROKEN_RESPONSES)
def test_a_broken_response_gives_the_same_exit_code(proxy, name):
    sent, end = BROKEN_RESPONSES[name]
    with tcp_server(lambda sock: (read_head(sock), sock.sendall(sent), end(sock))) as port:
        assert twin_curl(proxy, f"http://{UNNAMED}:{port}/")[0] != 0


def test_an_early_413_survives_the_reset_behind_it(proxy):
    def refuse(sock):
        read_head(sock)
        sock.sendall(b"HTTP/1.1 413 No\r\nconnection: close\r\ncontent-length: 2\r\n\r\nno")
        reset(sock)

    with tcp_server(refuse) as port:
        for _ in range(10):
            assert curl(proxy, "-H", "expect:", "-T", "/dev/zero", f"http://{UNNAMED}:{port}/") == (0, b"no 413")


def each_way(proxy, port):
    """A connection and a request's target: alone, through the proxy, and inside CONNECT as Node sends it."""
    server = f"{UNNAMED}:{port}"
    yield dial(server), b"/"
    yield dial(proxy.address), f"http://{server}/".encode()
    yield connect(proxy, server)[0], b"/"


def read_exactly(sock, expected):
    got = b""
    while len(got) < len(expected) and (piece := sock.recv(len(expected) - len(got))):
        got += piece
    assert got == expected


def test_a_request_and_its_response_flow_at_once_with_their_trailers(proxy):
    def echo(sock):
        read_head(sock)
        sock.sendall(CHUNKED)
        while data := sock.recv(100):
            sock.sendall(data)

    with tcp_server(echo) as port:
        for sock, target in each_way(proxy, port):
            sock.sendall(b"POST %b HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n" % target)
            assert read_head(sock) == CHUNKED
            for piece in (chunk(b"ping"), chunk(b"pong"), b"0\r\nx-sum: 1\r\n\r\n"):
                sock.sendall(piece)
                read_exactly(sock, piece)
            sock.close()


def test_a_client_that_half_closes_gets_its_reply_and_the_server_sees_the_fin(proxy):
    with tcp_server(lambda sock: read_all(sock) and sock.sendall(OK)) as port:
        for sock, target in each_way(proxy, port):
            sock.sendall(b"GET %b HTTP/1.1\r\nhost: a\r\n\r\n" % target)
            sock.shutdown(socket.SHUT_WR)
            assert read_all(sock) == OK


def test_pipelined_requests_are_all_answered_after_a_half_close(proxy):
    def answer_each(sock):
        while read_head(sock):
            sock.sendall(OK)

    with tcp_server(answer_each) as port:
        for sock, target in each_way(proxy, port):
            sock.sendall(b"GET %b HTTP/1.1\r\nhost: a\r\n\r\n" % target * 3)
            sock.shutdown(socket.SHUT_WR)
            assert read_all(sock) == OK * 3


def test_an_upgraded_connection_passes_bytes_that_are_no_websocket_frames(proxy):
    switch = b"HTTP/1.1 101 OK\r\nupgrade: websocket\r\nconnection: upgrade\r\n\r\n"
    asked = b"upgrade: websocket\r\nconnection: upgrade\r\nsec-websocket-version: 13\r\n"

    def shout(sock):
        read_head(sock)
        sock.sendall(switch + b"\xff")
        sock.sendall(read_all(sock).upper())

    with tcp_server(shout) as port:
        for sock, target in each_way(proxy, port):
            sock.sendall(b"GET %b HTTP/1.1\r\nhost: a\r\n%b\r\n" % (target, asked))
            assert read_head(sock) == switch
            sock.sendall(b"hello")
            sock.shutdown(socket.SHUT_WR)
            assert read_all(sock) == b"\xffHELLO"


@pytest.mark.parametrize("host", [UNNAMED, NAMED])
@pytest.mark.parametrize("first", [b"GET /key", b"GET /key\r\n", b"G", b"POST /", b"?"])
def test_a_tunnel_passes_short_first_bytes(proxy, host, first):
    with tcp_server(lambda sock: sock.sendall(sock.recv(100) * 2)) as port:
        for sock in (dial(f"{host}:{port}"), connect(proxy, f"{host}:{port}")[0]):
            sock.sendall(first)
            assert read_all(sock) == first * 2


def test_a_tunnel_whose_client_only_listens_gets_what_the_server_says(proxy):
    with tcp_server(lambda sock: sock.sendall(read_all(sock) + b"hello")) as port:
        for sock in (dial(f"{UNNAMED}:{port}"), connect(proxy, f"{UNNAMED}:{port}")[0]):
            sock.shutdown(socket.SHUT_WR)
            assert read_all(sock) == b"hello"


def test_other_traffic_is_in_no_metric_and_a_model_call_beside_it_is(proxy):
    with web_server(digest) as port:
        base = f"http://{UNNAMED}:{port}"
        call = '{"model": "m", "messages": []}'
        curl(proxy, f"{base}/", "--next", "--proxy", proxy.url, f"{base}/api/messages", "--json", '{"to": "me"}')
        curl(proxy, f"{base}/v1/chat/completions", "--json", call)
    provider = f"{UNNAMED}:{port}"
    wait_until(lambda: [row for row in proxy.api("/api/history") if row["provider"] == provider and row["model"]])
    assert proxy.metric("unstall_requests_total", provider=provider) == 1


@pytest.mark.slow
def test_a_tunnel_and_a_plain_request_outlive_an_outage_of_35_seconds(netns, start_proxy):
    back = threading.Event()

    def answer_late(sock):
        read_head(sock)
        sock.sendall(CHUNKED)
        back.wait(120)
        sock.sendall(LAST_CHUNK)

    through = start_proxy()
    with tcp_server(answer_late) as port:
        ways = [*each_way(through, port), (connect(through, f"{UNNAMED}:{port}")[0], b"not HTTP")]
        for sock, target in ways:
            sock.sendall(b"GET %b HTTP/1.1\r\n\r\n" % target)
            assert read_head(sock) == CHUNKED
        netns.drop(port)
        time.sleep(35)
        netns.restore()
        back.set()
        for sock, _ in ways:
            read_exactly(sock, LAST_CHUNK)
