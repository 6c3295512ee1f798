"""What a deep backlog of VMs without an application costs: a fresh request, and working it off."""

import asyncio
import statistics
import time

from benchmarks.tenant_scale import Recorder
from benchmarks.trial import Figures, require
from benchmarks.workload import Instant
from vmplan import VM, Controller, Host
from vmplan.simulation.clock import run_virtual

_HOSTS = 200
_REQUESTS = 9
_AT_ONCE = 200
"""How many VMs of a backlog that is worked off can run at a time."""
_RUN_TIME = 10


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


def work_off(count: int) -> Figures:
    """The CPU time to run `count` VMs that wait for room. 200 run at a time, each for 10 s."""
    return run_virtual(_work_off(count))


async def _work_off(count: int) -> Figures:
    clock, driver = asyncio.get_running_loop().time, Recorder()
    async with Controller.open(":memory:", driver, clock=clock) as controller:
        await controller.add_hosts(Host(f"h{i}", {"cpu": 32}) for i in range(_AT_ONCE // 4))
        began, ended = time.process_time(), 0
        await controller.request(VM(f"b{i}", {"cpu": 8}) for i in range(count))
        await controller.idle()
        while running := driver.deployed[ended:]:
            await asyncio.sleep(_RUN_TIME)
            ended += len(running)
            await controller.release(running)
            await controller.idle()
        seconds = time.process_time() - began
    require(ended == count, f"{ended} of {count} VMs have run")
    return {"seconds": seconds}
