"""A bare connection to a suspect path's peer tells one dead connection from an outage of the whole network."""

import asyncio
import logging

from unstall.engine.net import dialing
from unstall.settings.values import Address

log = logging.getLogger(__name__)

# Time for one lost SYN, which is sent again after a second (RFC 6298, section 2.1).
_LIMIT_SECONDS = 2.0


async def connects(peer: Address) -> bool:
    try:
        async with asyncio.timeout(_LIMIT_SECONDS):
            sock = await dialing.dial(peer.host, peer.port)
    except OSError as error:
        log.debug("the witness could not connect to %s: %r", peer, error)
        return False
    sock.close()
    return True
