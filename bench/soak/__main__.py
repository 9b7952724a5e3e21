import argparse
import asyncio
import sys

from bench import peers
from bench.soak import churn, crowd, floods, lossy, memory, oversize, starved
from bench.soak.checks import Broken
from unstall.rehearsal.provider import Provider

SCENARIOS = {
    "mixed": crowd.mixed_faults,
    "all-replayed": crowd.all_stall_before_content,
    "all-ended": crowd.all_stall_after_content,
    "all-quiet": crowd.all_go_quiet,
    "outage": lossy.outage,
    "loss": lossy.loss,
    "tight-loop": floods.tight_loop,
    "tiny-events": floods.tiny_events,
    "large-requests": memory.large_requests,
    "large-documents": memory.large_documents,
    "stopped": starved.stopped,
    "starved": starved.starved,
    "churn": churn.clients_leave,
    "oversize": oversize.oversize,
}
MAX_SECONDS = 900


async def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.soak")
    parser.add_argument("--only", choices=SCENARIOS, action="append")
    chosen = parser.parse_args().only or list(SCENARIOS)
    peers.prepare_load()
    failed = []
    for name in chosen:
        async with Provider(keep=1).running() as provider:
            try:
                print(f"{name}: ok: {await asyncio.wait_for(SCENARIOS[name](provider), MAX_SECONDS)}", flush=True)
            except (Broken, TimeoutError) as problem:
                print(f"{name}: FAILED: {problem or 'it did not finish'}", flush=True)
                failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


asyncio.run(main())
