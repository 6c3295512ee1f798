"""The real `Controller`, set up for a scenario on the memory store.

The controller times its own cycles, so a tick matters only when an action is past its deadline or a
rebalancing is due. It gets only those ticks, so that an idle week costs nothing to simulate.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import anyio

from vmplan.formats.scenario import HORIZON, Scenario
from vmplan.runtime.controller import Controller
from vmplan.simulation.clock import next_tick, now
from vmplan.simulation.fleet import Job, SimulatedFleet


@contextlib.asynccontextmanager
async def controlled(scenario: Scenario, fleet: SimulatedFleet) -> AsyncIterator[Controller]:
    async with Controller.open(
        ":memory:",
        fleet,
        limits=scenario.limits,
        window=scenario.window,
        tuning=scenario.tuning,
        rebalancing=scenario.rebalancing,
        queues=scenario.queues,
        quotas=scenario.quotas,
        policy=scenario.policy.value,
        # Beyond any run. With None, cycles too would wait for a tick.
        tick=2 * HORIZON,
        clock=asyncio.get_running_loop().time,
    ) as controller:
        await controller.add_hosts(scenario.hosts)
        running = {guest.vm.application for guest in scenario.guests if guest.host is not None}
        for application in scenario.applications:
            if application.id in running:
                await controller.add_application(application)
        for host, vms in scenario.residents().items():
            await controller.adopt(vms, host=host)
        async with anyio.create_task_group() as tasks:

            async def tick_at(earliest: float) -> None:
                await asyncio.sleep(next_tick(scenario.tick, earliest) - now())
                await controller.tick()

            async def rebalance() -> None:
                while scenario.rebalancing.mode != "manual":
                    await tick_at(now() + scenario.rebalancing.interval)

            def follow(job: Job) -> None:
                if job.deadline is not None and job.overdue(job.end):
                    tasks.start_soon(tick_at, job.deadline)

            fleet.on_start.append(follow)
            tasks.start_soon(rebalance)
            yield controller
            tasks.cancel_scope.cancel()
