"""A whole fleet through a `Controller` on SQLite, with its default settings."""

import asyncio
import itertools
import os
import time
from collections.abc import Awaitable

import attrs

from benchmarks.trial import Figures, require, resident
from benchmarks.workload import VMS_PER_HOST, Instant, fleet
from vmplan import VM, Controller, Host

DATABASE = "state.db"
_INTERVAL = 0.005
_READS_A_STATUS = 20


class LagMonitor:
    """A task that asks for the event loop every 5 ms, and records its longest delay."""

    async def __aenter__(self) -> "LagMonitor":
        self.longest = 0.0
        self._stopped = False
        self._task = asyncio.create_task(self._sample())
        await asyncio.sleep(0)
        return self

    async def __aexit__(self, *error: object) -> None:
        self._stopped = True
        await self._task

    async def _sample(self) -> None:
        while not self._stopped:
            due = time.perf_counter() + _INTERVAL
            await asyncio.sleep(_INTERVAL)
            self.longest = max(self.longest, time.perf_counter() - due)


async def to_running(count: int) -> Figures:
    """From one `request` of every VM until the last is committed as running."""
    hosts, vms = fleet(count)
    async with Controller.open(DATABASE, Instant()) as controller:
        await controller.add_hosts(hosts)
        async with LagMonitor() as lag:
            began = time.perf_counter()
            await controller.request(vms)
            await controller.idle()
            seconds = time.perf_counter() - began
        running = controller.status().counts["vms_running"]
    require(running == count, f"{running} of {count} VMs run")
    return {"seconds": seconds, "memory": resident(peak=True), "stall": lag.longest * 1000}


def _fleet_with_rules(count: int) -> tuple[list[Host], list[VM]]:
    """A fifth of the VMs each are in groups, require a label, or are bound to a NUMA cell.

    A tenth have half a GPU, and one in a hundred is pinned. So every host needs an N+1 search.
    """
    hosts, vms = fleet(count, "groups")
    for i, host in enumerate(hosts):
        cell = {name: amount / 2 for name, amount in host.resources.items()}
        resources, labels = {**host.resources, "gpu": 4}, {**host.labels, "zone": f"z{i % 2}"}
        hosts[i] = attrs.evolve(host, resources=resources, labels=labels, cells=[cell, cell])
    for i, vm in enumerate(vms):
        if i % 5 == 1:
            vms[i] = attrs.evolve(vm, requires={"zone": f"z{i % 2}"})
        elif i % 5 == 2:
            vms[i] = attrs.evolve(vm, cells=1)
        elif i % 10 == 3:
            vms[i] = attrs.evolve(vm, resources={**vm.resources, "gpu": 0.5})
        elif i % 100 == 4:
            vms[i] = attrs.evolve(vm, pin=hosts[i // VMS_PER_HOST].id, priority=1)
    return hosts, vms


async def with_readers(count: int, rules: bool = False) -> Figures:
    """The longest stall in each large change, while a task reads `vm()` and `status()`.

    A read that is slow, or that waits for a batch, holds up the loop and so counts as a stall.
    With `rules`, most VMs need more of a host than room, which makes the status's work harder.
    """
    hosts, vms = _fleet_with_rules(count) if rules else fleet(count)
    async with Controller.open(os.environ.get("VMPLAN_DB", DATABASE), Instant()) as controller:

        async def read() -> None:
            for turn in itertools.count():
                controller.vm(vms[turn % count].id)
                if turn % _READS_A_STATUS == 0:
                    controller.status()
                await asyncio.sleep(_INTERVAL)

        async def stall(change: Awaitable[object], running: int) -> float:
            async with LagMonitor() as lag:
                await change
                await controller.idle()
            found = controller.status().counts["vms_running"]
            require(found == running, f"{found} VMs run, not {running}")
            return lag.longest * 1000

        await controller.add_hosts(hosts)
        reader = asyncio.create_task(read())
        figures = {"request": await stall(controller.request(vms), count)}
        by_id = {vm.id: vm for vm in vms}
        inventory = {h.id: [by_id[vm] for vm in controller.host(h.id).vms] for h in hosts}
        figures["sync"] = await stall(controller.sync(hosts, running=inventory), count)
        figures["release"] = await stall(controller.release(list(by_id)), 0)
        require(not reader.done(), "the reader has failed")
        reader.cancel()
    return figures


async def to_backlog(count: int) -> Figures:
    """Leave a database in which every VM has a deploy that is yet to be sent."""
    hosts, vms = fleet(count)
    async with Controller.open(DATABASE, Instant()) as controller:
        await controller.add_hosts(hosts)
        await controller.pause()
        await controller.request(vms)
        async with asyncio.timeout(600):
            while controller.status().counts["vms_starting"] < count:
                await asyncio.sleep(0.2)
        await controller.tick()  # The status may be ahead of the disk by one commit.
    return {}


async def restart(count: int, spawned_at: float) -> Figures:
    """From before this process existed until its controller has finished a tick."""
    async with Controller.open(DATABASE, Instant()) as controller:
        await controller.tick()
        seconds = time.time() - spawned_at
        known = len(controller.vms())
    require(known == count, f"{known} of {count} VMs were read")
    return {"seconds": seconds}
