"""The sandbox that the agents run in."""

import socket
from pathlib import Path

import pytest

from tests.support.netns import isolated


def test_the_real_host_names_lead_to_loopback_and_only_inside():
    hosts = Path("/etc/hosts")
    before = socket.if_nameindex(), hosts.read_bytes(), Path.cwd()
    with isolated():
        assert socket.gethostbyname("api.openai.com") == "127.0.0.1"
        assert Path("/proc/thread-self/net/route").read_text().splitlines()[1:] == []
    assert (socket.if_nameindex(), hosts.read_bytes(), Path.cwd()) == before


def test_dropped_packets_are_lost_in_silence(netns):
    with socket.create_server(("127.0.0.1", 0)) as server:
        netns.drop(server.getsockname()[1])
        with pytest.raises(TimeoutError):
            socket.create_connection(server.getsockname(), timeout=0.3)
        netns.restore()
        socket.create_connection(server.getsockname(), timeout=30).close()
