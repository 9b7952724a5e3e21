"""A small shell beside the command, for the two things that this process cannot do itself.

It ends the command if we are killed outright. And when it shares our process group it shows whether a
signal went to the whole group, as Ctrl-C does, or to us alone: Python cannot ask who sent a signal on macOS.
"""

import asyncio
import logging
import os
import socket
import subprocess
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

log = logging.getLogger(__name__)

GRACE_SECONDS = 5
"""Between SIGTERM and SIGKILL, for a process that has to go."""
_ANSWER_SECONDS = 2

# A shell runs its traps before its next command, so a signal's number is always written before the answer.
# A trap can break off `read` just as the end of the input does; `trapped` tells the two apart.
_SCRIPT = f"""
trap '' TSTP TTIN TTOU PIPE
for number; do trap "echo $number; trapped=1" "$number"; done
target=
while trapped=; line=; read -r line || [ "$trapped" ]; do
    case $line in
        ask) echo answer ;;
        watch*) target=${{line#watch}} ;;
    esac
done
[ "$target" ] && kill -s TERM -- $target || exit
kill -s CONT -- $target
left={GRACE_SECONDS}
while sleep 1 && kill -s 0 -- $target; do
    [ $((left -= 1)) -gt 0 ] || {{ kill -s KILL -- $target; exit; }}
done
"""


class Watchdog:
    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter

    def __init__(self) -> None:
        self._seen: set[int] = set()

    @asynccontextmanager
    async def running(self, signals: Iterable[int], *, same_group: bool) -> AsyncIterator[None]:
        ours, theirs = socket.socketpair()
        self._reader, self._writer = await asyncio.open_unix_connection(sock=ours)
        with theirs:
            shell = subprocess.Popen(
                ["/bin/sh", "-c", _SCRIPT, "watchdog", *map(str, signals)],
                # Where sh is bash, the user's TMOUT would end `read`, and with it the command.
                env={"PATH": os.environ.get("PATH", os.defpath)},
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                process_group=None if same_group else 0,
            )
        try:
            yield
        finally:
            shell.kill()
            shell.wait()
            self._writer.close()

    def watch(self, target: int | None) -> None:
        """Name the process, or the group as a negative number, that must not outlive us."""
        self._writer.write(f"watch{target or ''}\n".encode())

    async def also_got(self, number: int) -> bool:
        """Whether the signal that we just got went to our whole process group."""
        self._writer.write(b"ask\n")
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                while (line := (await self._reader.readline()).strip()).isdigit():
                    self._seen.add(int(line))
        except OSError as error:
            log.warning("cannot tell whether the command got signal %d too (%r), so it is passed on", number, error)
        seen = number in self._seen
        self._seen.discard(number)
        return seen
