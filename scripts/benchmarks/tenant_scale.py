"""What many queues cost, and what a deep backlog of applications' VMs costs.

The store is in memory and the clock is virtual, so the figures are the scheduler's own CPU time.
"""

import asyncio
import statistics
import time

from benchmarks.trial import Figures, require
from benchmarks.workload import Instant
from vmplan import VM, Action, Application, Controller, Host, Outcome, Queue, Quota
from vmplan.simulation.clock import run_virtual

_TEAMS_PER_DEPARTMENT = 10
_APPLICATIONS_PER_QUEUE = 4
_VMS_PER_APPLICATION = 5

_TEAMS = 10
_AT_ONCE = 200
"""How many VMs of the backlog can run at a time."""
_RUN_TIME = 10
_REQUESTS = 9


class Recorder(Instant):
    def __init__(self) -> None:
        super().__init__()
        self.deployed: list[str] = []

    async def apply(self, action: Action) -> Outcome:
        if action.operation == "deploy":
            self.deployed.append(action.vm)
        return await super().apply(action)


def queues(count: int, preempt: bool = True) -> Figures:
    """The CPU time to run the applications of `count` queues, each with a guarantee and a quota.

    There are 4 applications, 20 VMs and a host for each queue. The applications come one after
    another, so each has a cycle of its own.
    """
    return run_virtual(_queues(count, preempt))


async def _queues(count: int, preempt: bool) -> Figures:
    names = [f"department{i // _TEAMS_PER_DEPARTMENT}.team{i}" for i in range(count)]
    limits = {"guarantee": {"cpu": 32}, "maximum": {"cpu": 64}}
    clock, driver = asyncio.get_running_loop().time, Instant()
    async with Controller.open(":memory:", driver, clock=clock) as controller:
        await controller.add_hosts(Host(f"h{i}", {"cpu": 64}) for i in range(count))
        began = time.process_time()
        await controller.configure(
            queues=[Queue(name, **limits, preempt=preempt) for name in names],
            quotas=[Quota(user=f"user{i}", resources={"cpu": 48}) for i in range(count)],
        )
        for number in range(count * _APPLICATIONS_PER_QUEUE):
            name, team = f"job{number}", number % count
            await controller.add_application(
                Application(name, user=f"user{team}", queue=names[team])
            )
            ids = [f"{name}-{i}" for i in range(_VMS_PER_APPLICATION)]
            await controller.request(VM(vm, {"cpu": 2}, application=name) for vm in ids)
            await controller.wait_for(ids[-1])
        await controller.idle()
        seconds = time.process_time() - began
        running = controller.status().counts["vms_running"]
    wanted = count * _APPLICATIONS_PER_QUEUE * _VMS_PER_APPLICATION
    require(running == driver.applied == wanted, f"{running} of {wanted} VMs run")
    return {"seconds": seconds}


def backlog(count: int, obstacle: str = "quota", preempt: bool = False) -> Figures:
    """The CPU time to work off `count` VMs of ten teams. 200 run at a time, each for 10 s.

    `obstacle` is what the others wait for: "quota", "maximum" or "room". Two more figures are in
    seconds too: `queueing` is the part until the first 200 have run, and `fresh` is the median
    time from another team's request until its VM runs, behind the whole backlog.
    """
    return run_virtual(_backlog(count, obstacle, preempt))


async def _backlog(count: int, obstacle: str, preempt: bool) -> Figures:
    teams, share = [f"team{i}" for i in range(_TEAMS)], {"cpu": 8 * _AT_ONCE // _TEAMS}
    maximum = share if obstacle == "maximum" else {}
    tree = [Queue(team, guarantee=share, maximum=maximum, preempt=preempt) for team in teams]
    quotas = [Quota(user=team, resources=share) for team in teams if obstacle == "quota"]
    hosts = _AT_ONCE // 4 * (1 if obstacle == "room" else 2)
    clock, driver = asyncio.get_running_loop().time, Recorder()
    async with Controller.open(":memory:", driver, clock=clock) as controller:
        await controller.configure(queues=tree, quotas=quotas)
        await controller.add_hosts(Host(f"h{i}", {"cpu": 32, "disk": 100}) for i in range(hosts))
        for team in teams:
            await controller.add_application(Application(team, user=team, queue=team))
        began = time.process_time()
        await controller.request(
            VM(f"b{i}", {"cpu": 8}, application=teams[i % _TEAMS]) for i in range(count)
        )
        await controller.idle()
        await asyncio.sleep(_RUN_TIME)
        queueing = time.process_time() - began
        left = controller.status().counts["vms_waiting"]
        require(left == max(count - _AT_ONCE, 0), f"{left} of the backlog's {count} VMs wait")
        fresh = await _fresh_request(controller)
        began, ended = time.process_time(), 0
        while running := driver.deployed[ended:]:
            ended += len(running)
            await controller.release(running)
            await controller.idle()
            await asyncio.sleep(_RUN_TIME)
        seconds = queueing + time.process_time() - began
    require(ended == count + _REQUESTS, f"{ended} of {count + _REQUESTS} VMs have run")
    return {"seconds": seconds, "queueing": queueing, "fresh": fresh}


async def _fresh_request(controller: Controller) -> float:
    """The VMs ask only for disk, so they fit beside those of the backlog and take no CPU."""
    await controller.add_application(Application("fresh", user="newcomer"))
    costs = []
    for i in range(_REQUESTS):
        began = time.process_time()
        await controller.request([VM(f"fresh{i}", {"disk": 1}, application="fresh")])
        result = await controller.wait_for(f"fresh{i}")
        costs.append(time.process_time() - began)
        require(result.state == "running", f"the fresh VM does not run: {result}")
    return statistics.median(costs)
