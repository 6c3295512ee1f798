"""One run: a scenario's users and fleet, under one scheduler, on a clock of their own.

The same scenario and seed always give the same run.
"""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import anyio
import attrs

from vmplan.formats.scenario import Scenario
from vmplan.simulation.baseline import baseline
from vmplan.simulation.clock import run_virtual
from vmplan.simulation.controlled import controlled
from vmplan.simulation.fleet import Fleet, Job
from vmplan.simulation.users import Fate, Progress, Scheduler, Users
from vmplan.state.status import Status

Rules = Callable[[Scenario, Fleet], AbstractAsyncContextManager[Scheduler]]

RULES: dict[str, Rules] = {"vmplan": controlled, "opennebula": baseline}


@attrs.frozen
class Run:
    duration: float
    fates: list[Fate]
    jobs: list[Job]


def simulate(
    scenario: Scenario, rules: Rules = controlled, progress: Progress | None = None
) -> Run:
    """Raises `Breach` if the fleet saw one."""

    async def main() -> Run:
        fleet = Fleet(scenario)
        users = Users(scenario, fleet, progress)
        async with rules(scenario, fleet) as scheduler:
            await users.play(scheduler)
        if fleet.breach is not None:
            raise fleet.breach
        return Run(round(users.last_event, 3), list(users.fates.values()), fleet.jobs)

    return run_virtual(main())


def film(scenario: Scenario, interval: float) -> list[Status]:
    """The controller's status at every `interval` of a run, and at its end."""
    frames: list[Status] = []

    async def shoot(status: Callable[[], Status]) -> None:
        while True:
            await asyncio.sleep(interval)
            frames.append(status())

    async def main() -> None:
        fleet = Fleet(scenario)
        async with controlled(scenario, fleet) as controller, anyio.create_task_group() as tasks:
            tasks.start_soon(shoot, controller.status)
            await Users(scenario, fleet, None).play(controller)
            await controller.tick()
            frames.append(controller.status())
            tasks.cancel_scope.cancel()

    run_virtual(main())
    return frames
