"""Admit new connections a few at a time.

A TLS handshake takes milliseconds of CPU. When a fleet starts or an outage ends, a thousand of them must not land in
one turn of the loop, or open streams and their timers would wait for seconds.
"""

import asyncio

_CONNECTIONS_A_TURN = 2


class Pacer:
    def __init__(self) -> None:
        self._places = asyncio.Semaphore(_CONNECTIONS_A_TURN)

    async def enter(self) -> None:
        async with self._places:
            await asyncio.sleep(0)
