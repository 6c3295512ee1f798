"""What a fresh request costs while many VMs wait that fit nowhere."""

import asyncio
import statistics
import time

from benchmarks.trial import Figures, require
from benchmarks.workload import Instant
from vmplan import VM, Controller, Host
from vmplan.simulation.clock import run_virtual

_HOSTS = 200
_REQUESTS = 9


def fresh_request(waiting: int, obstacle: str) -> Figures:
    """The median CPU time from one request until its VM runs. `obstacle` is "label" or "room".

    The clock is virtual, so no run is slow enough to meet a retry or a reservation.
    """
    return run_virtual(_fresh_request(waiting, obstacle))


async def _fresh_request(waiting: int, obstacle: str) -> Figures:
    clock, costs = asyncio.get_running_loop().time, []
    async with Controller.open(":memory:", Instant(), clock=clock) as controller:
        await controller.add_hosts(Host(f"h{i}", {"cpu": 64}) for i in range(_HOSTS))
        if obstacle == "room":
            for i in range(_HOSTS):
                await controller.adopt([VM(f"resident{i}", {"cpu": 60})], host=f"h{i}")
        requires = {"gpu": "a100"} if obstacle == "label" else None
        await controller.request(VM(f"b{i}", {"cpu": 8}, requires=requires) for i in range(waiting))
        await controller.idle()
        for i in range(_REQUESTS):
            began = time.process_time()
            await controller.request([VM(f"fresh{i}", {"cpu": 1})])
            result = await controller.wait_for(f"fresh{i}")
            costs.append(time.process_time() - began)
            require(result.state == "running", f"the fresh VM does not run: {result}")
        left = controller.status().counts["vms_waiting"]
    require(left == waiting, f"{left} of the backlog's {waiting} VMs wait")
    return {"cost": statistics.median(costs) * 1000}
