"""What events cost: each is stored, followed live and then replayed from the database."""

import asyncio
import time

from benchmarks.trial import Figures, require
from benchmarks.workload import Instant, fleet
from vmplan import Controller, EventStream


async def events(count: int) -> Figures:
    """CPU time until `count` VMs run, a stream has seen each start, and a replay has too."""
    hosts, vms = fleet(count)

    async def starts(stream: EventStream) -> None:
        seen = set()
        async for event in stream:
            if event.kind == "vm" and event.state == "running":
                seen.add(event.vm)
            if len(seen) == count:
                return
        require(False, f"a stream has ended after {len(seen)} of {count} starts")

    async with Controller.open("state.db", Instant()) as controller:
        await controller.add_hosts(hosts)
        began = time.process_time()
        await asyncio.gather(starts(controller.events()), controller.request(vms))
        await starts(controller.events(after=0))
        return {"seconds": time.process_time() - began}
