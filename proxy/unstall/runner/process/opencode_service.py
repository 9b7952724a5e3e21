"""End an opencode service that a script started under our proxy. Every later opencode would hang on it."""

from contextlib import suppress

from unstall.agents.opencode import SERVICE_ARGUMENTS
from unstall.runner.process.descendants import Descendants


async def end(proxy_url: str) -> bool:
    """End a service that depends on this proxy, and no other. The next opencode starts a new one."""
    import psutil

    services = Descendants()
    found = False
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if SERVICE_ARGUMENTS.issubset(process.cmdline()) and process.environ().get("HTTPS_PROXY") == proxy_url:
                services.note(process.pid)
                found = True
    await services.end()
    return found
