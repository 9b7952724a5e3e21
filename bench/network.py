"""A network namespace of our own with nothing but loopback, in which packets can be lost for real."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_TABLE = "inet bench"


def _identity() -> str:
    return os.readlink("/proc/thread-self/ns/net")


def _run(program: str, *arguments: str, text: str | None = None) -> None:
    path = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")
    if path is None:
        sys.exit(f"this needs {program}; on Debian: apt-get install iproute2 nftables")
    subprocess.run([path, *arguments], input=text, text=True, check=True)


class OwnNetwork:
    def __init__(self) -> None:
        self._identity = _identity()

    def lose(self, port: int, percent: int = 100) -> None:
        """Lose this share of the packets to this port, and of those from it."""
        chance = "" if percent == 100 else f"numgen random mod 100 < {percent}"
        # On input, as a drop on output would be reported to the sender.
        self._nft(f"""
            add table {_TABLE}
            add chain {_TABLE} lost {{ type filter hook input priority 0; }}
            add rule {_TABLE} lost tcp sport {port} {chance} drop
            add rule {_TABLE} lost tcp dport {port} {chance} drop
        """)

    def restore(self) -> None:
        self._nft(f"delete table {_TABLE}")

    def _nft(self, rules: str) -> None:
        if _identity() != self._identity:
            raise RuntimeError("this thread is outside the benchmark's namespace")
        _run("nft", "-f", "-", text=rules)


@contextmanager
def isolated() -> Iterator[OwnNetwork]:
    """This thread steps in, and the sockets and processes that it makes from then on are inside."""
    with open("/proc/thread-self/ns/net") as outside:
        try:
            os.unshare(os.CLONE_NEWNET)
        except PermissionError:
            sys.exit("losing packets needs a network namespace: run this as root, or under `unshare -rn`")
        try:
            _run("ip", "link", "set", "lo", "up")
            yield OwnNetwork()
        finally:
            os.setns(outside, os.CLONE_NEWNET)
