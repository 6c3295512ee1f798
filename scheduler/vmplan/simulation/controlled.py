"""The real `Controller`, set up for a scenario on the memory store.

Its ticks are those of a timer that never stops, less the ones that could find nothing to do: while
no action is under way and no failed VM awaits its retry. So a quiet week costs nothing.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator

import anyio

from vmplan.formats.scenario import HORIZON, PolicyName, Scenario
from vmplan.planners.placement import Placement
from vmplan.runtime.controller import Controller
from vmplan.simulation.clock import next_beat, now
from vmplan.simulation.fleet import Fleet, Job


def placement_of(scenario: Scenario) -> Placement:
    return Placement("pack" if scenario.policy is PolicyName.PACK else "spread")


@contextlib.asynccontextmanager
async def controlled(scenario: Scenario, fleet: Fleet) -> AsyncIterator[Controller]:
    async with Controller.open(
        ":memory:",
        fleet,
        limits=scenario.limits,
        window=scenario.window,
        policy=placement_of(scenario).policy,
        # Not None, which would also round the window up to a tick.
        tick=2 * HORIZON,
        clock=asyncio.get_running_loop().time,
    ) as controller:
        await controller.add_hosts(scenario.hosts)
        for host, vms in scenario.residents().items():
            await controller.adopt(vms, host=host)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_Timer(scenario, fleet).run, controller)
            yield controller
            tasks.cancel_scope.cancel()


class _Timer:
    def __init__(self, scenario: Scenario, fleet: Fleet) -> None:
        self._scenario = scenario
        self._needed_until = -math.inf
        self._needed = asyncio.Event()
        fleet.on_start.append(self._follow)

    async def run(self, controller: Controller) -> None:
        while True:
            await self._needed.wait()
            await asyncio.sleep(next_beat(self._scenario.tick) - now())
            if now() > self._needed_until:
                self._needed.clear()
            await controller.tick()

    def _follow(self, job: Job) -> None:
        backoff = self._scenario.window.retry if job.failed else 0
        self._needed_until = max(self._needed_until, job.end + backoff)
        self._needed.set()
