"""Share out this process's file descriptors, so that running short fails some requests and nothing else."""

import errno
import logging
import resource
import socket
import sys

log = logging.getLogger(__name__)

EXHAUSTED = "Too many open files in unstall itself; try again, or raise its limit (ulimit -n)"
REFUSALS_AT_ONCE = 16
"""Clients that there is no room for, and that stay just long enough to be told so."""

# For the listeners, the database, the log and the admin API's clients.
_OWN_USE = 48
# The last of those, which no upstream connection may take.
_RESERVE = 24
# For hedges and pooled connections, where the limit is ours to choose.
_SPARE = 256


def _limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def raise_limit(clients: int) -> None:
    """macOS starts programs with a limit of 256, and many Linux shells with 1,024."""
    wanted = 2 * clients + _SPARE
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if _limit() >= wanted:
        return
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    except (OSError, ValueError) as error:
        log.warning("could not raise the limit on open files from %d: %s", soft, error)


def room_for_clients() -> int:
    """Each needs its own socket and one upstream."""
    return max(1, (_limit() - _OWN_USE - REFUSALS_AT_ONCE) // 2)


def upstream_socket(family: int) -> socket.socket:
    sock = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    # POSIX hands out the lowest free number, so every one below it is in use.
    if sock.fileno() >= _limit() - _RESERVE:
        sock.close()
        raise OSError(errno.EMFILE, EXHAUSTED)
    return sock


def are_exhausted() -> bool:
    try:
        upstream_socket(socket.AF_INET).close()
    except OSError as error:
        return error.errno in (errno.EMFILE, errno.ENFILE)
    return False
