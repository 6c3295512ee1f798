"""The real `Controller`, set up for a scenario on the memory store.

The controller times its own cycles, so a tick matters only when an action is past its timeout or a
rebalancing is due. It gets only those ticks, so that an idle week costs nothing to simulate.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import anyio

from vmplan.formats.scenario import HORIZON, Scenario
from vmplan.runtime.controller import Controller
from vmplan.simulation.clock import next_tick, now
from vmplan.simulation.fleet import FleetJob, SimulatedFleet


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
        # Longer than any run. None would not do, since cycles would then wait for ticks too.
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
        last_tick = 0.0
        async with anyio.create_task_group() as tasks:

            async def sleep_until_tick(earliest: float = 0) -> None:
                await asyncio.sleep(next_tick(scenario.tick, earliest) - now())

            async def rebalance() -> None:
                while scenario.rebalancing.mode != "manual":
                    await sleep_until_tick(now() + scenario.rebalancing.interval)
                    await controller.tick()

            async def probe(job: FleetJob, overdue_at: float) -> None:
                """Tick while a job is overdue, until it ends or has lost its slots."""
                nonlocal last_tick
                await sleep_until_tick(overdue_at)
                while job in fleet.in_flight and not job.overdue(now() - 2 * scenario.tick):
                    if last_tick < now():  # One tick serves all jobs.
                        last_tick = now()
                        await controller.tick()
                    await sleep_until_tick()

            def watch_for_timeout(job: FleetJob) -> None:
                overdue_at = job.start + scenario.limits.timeout_of(job.action.operation)
                if overdue_at < job.end:
                    tasks.start_soon(probe, job, overdue_at)

            fleet.on_start.append(watch_for_timeout)
            tasks.start_soon(rebalance)
            yield controller
            tasks.cancel_scope.cancel()
