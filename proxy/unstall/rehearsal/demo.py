"""The two scenes of `unstall demo`. Each checks that what it tells really happened."""

import asyncio
import json
import ssl
import time
from contextlib import AbstractAsyncContextManager
from pathlib import Path

import httpx
from rich.console import Console
from rich.text import Text

from unstall.guard.policy.limits import DEFAULT_IDLE_SECONDS
from unstall.records.lifecycle import Finished, Record, Stalled
from unstall.records.vocabulary import Outcome, Remedy
from unstall.rehearsal.provider import Provider
from unstall.rehearsal.replies import Fault, Point, Reply
from unstall.rehearsal.requests import sample

ANSWER = "Here is the whole answer, once, and the agent never noticed."
HANG_SECONDS = 2.5
GIVE_UP_SECONDS = 30.0

_REQUEST = sample("anthropic")
_STALL = Reply(Fault.SILENCE, at=Point.PREAMBLE)


class NotAsShown(Exception):
    """Something other than the demo's story happened."""


class Stage:
    idle_seconds = 1.0

    def __init__(self) -> None:
        self.provider = Provider()
        self._console = Console(highlight=False, soft_wrap=True)
        self._began = 0.0
        self._finished: asyncio.Queue[Finished] = asyncio.Queue()

    async def hang(self) -> None:
        self._console.print("A fake provider on this machine will accept a request, begin its reply, and go silent.")
        self._scene("Without unstall", _STALL)
        try:
            async with (
                asyncio.timeout(GIVE_UP_SECONDS) as patience,
                httpx.AsyncClient(verify=self.provider.client_context(), trust_env=False, timeout=None) as client,
                self._ask(client) as response,
            ):
                self._say("provider", f"{response.status_code} OK, opens the stream, then sends nothing")
                patience.reschedule(asyncio.get_running_loop().time() + HANG_SECONDS)
                with self._console.status("waiting"):
                    await response.aread()
        except TimeoutError:
            if not self.provider.requests:
                raise NotAsShown("the request never reached the fake provider") from None
        except httpx.HTTPError as error:
            raise NotAsShown(f"the request failed instead of hanging: {error!r}") from None
        else:
            raise NotAsShown("the request ended instead of hanging")
        self._say("agent", "still waiting: the socket is open and nothing throws, so no retry fires")
        self._console.print("  Hung. It would wait for ever, so the demo moves on.", style="bold red")

    async def rescue(self, proxy_url: str, ca_file: Path) -> None:
        self._scene("The same request and the same fault, through unstall", _STALL, Reply(text=ANSWER, pace=0.06))
        trust = ssl.create_default_context(cafile=ca_file)
        try:
            async with (
                asyncio.timeout(GIVE_UP_SECONDS),
                httpx.AsyncClient(verify=trust, proxy=proxy_url, trust_env=False, timeout=None) as client,
                self._ask(client) as response,
            ):
                answer = await self._read(response)
                finished = await self._finished.get()
        except (TimeoutError, httpx.HTTPError) as error:
            raise NotAsShown(f"the request was not rescued: {error!r}") from None
        if answer != ANSWER or finished.outcome is not Outcome.RESCUED:
            raise NotAsShown(f"the outcome was {finished.outcome}, and the answer {answer!r}")
        if len({request.body for request in self.provider.requests}) != 1:
            raise NotAsShown("the requests were not the same")
        self._console.print(f"  Rescued in {finished.duration_seconds:.1f} s.", style="bold green")
        self._console.print(
            f"\nThe demo allows {self.idle_seconds:g} s of silence. The default is {DEFAULT_IDLE_SECONDS:g} s, as"
            " healthy models think for minutes.\nNow guard your own agent:  [bold]unstall run -- opencode[/]"
        )

    def on_record(self, record: Record) -> None:
        if isinstance(record, Stalled):
            remedy = "sends it again on a new connection" if record.remedy is Remedy.REPLAY else "ends it"
            self._say("unstall", f"{record.detail}: drops the request and {remedy}", "yellow")
        elif isinstance(record, Finished):
            self._finished.put_nowait(record)

    def _scene(self, title: str, *replies: Reply) -> None:
        self._console.print(f"\n{title}", style="bold")
        self.provider.queue(*replies)
        self._began = time.monotonic()

    def _ask(self, client: httpx.AsyncClient) -> AbstractAsyncContextManager[httpx.Response]:
        self._say("agent", f"POST {_REQUEST.target}")
        return client.stream("POST", self.provider.url + _REQUEST.target, json=_REQUEST.json)

    async def _read(self, response: httpx.Response) -> str:
        self._say("agent", f"gets {response.status_code} {response.reason_phrase}: ", end="")
        answer = ""
        try:
            async for line in response.aiter_lines():
                if line.startswith("data:"):
                    word = json.loads(line.removeprefix("data:")).get("delta", {}).get("text", "")
                    self._console.print(word, style="green", end="", markup=False)
                    answer += word
        finally:
            self._console.print()
        return answer

    def _say(self, who: str, what: str, style: str = "", end: str = "\n") -> None:
        clock = f"  {time.monotonic() - self._began:4.1f} s  "
        self._console.print(Text.assemble((clock, "dim"), (f"{who:9}", f"bold {style}"), (what, style)), end=end)
