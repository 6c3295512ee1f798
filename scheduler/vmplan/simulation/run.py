"""One run: a scenario's users and fleet, under one scheduler, on a clock of their own.

The same scenario and seed always give the same run.
"""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import anyio
import attrs

from vmplan.formats.scenario import Scenario
from vmplan.runtime.controller import Controller
from vmplan.simulation.allowances import Stay
from vmplan.simulation.baseline import baseline
from vmplan.simulation.clock import run_virtual
from vmplan.simulation.controlled import controlled
from vmplan.simulation.fleet import Fleet, Job
from vmplan.simulation.operators import Logbook, Operators
from vmplan.simulation.users import Fate, Interruption, Progress, Scheduler, Users
from vmplan.state.queries.status import Status

Rules = Callable[[Scenario, Fleet], AbstractAsyncContextManager[Scheduler]]

RULES: dict[str, Rules] = {"vmplan": controlled, "opennebula": baseline}


@attrs.frozen
class Run:
    scenario: Scenario
    duration: float
    fates: list[Fate]
    jobs: list[Job]
    stays: list[Stay]
    interruptions: list[Interruption]
    parked: list[str]
    logbook: Logbook


def simulate(
    scenario: Scenario, rules: Rules = controlled, progress: Progress | None = None
) -> Run:
    """Raises `Breach` if the fleet saw one."""

    async def main() -> Run:
        fleet = Fleet(scenario)
        async with rules(scenario, fleet) as scheduler:
            run = await _play(scenario, fleet, scheduler, progress)
        if fleet.breach is not None:
            raise fleet.breach
        return run

    return run_virtual(main())


def film(scenario: Scenario, interval: float) -> list[Status]:
    """The controller's status at every `interval` of a run, until it is over."""
    frames: list[Status] = []

    async def shoot(status: Callable[[], Status]) -> None:
        while True:
            await asyncio.sleep(interval)
            frames.append(status())

    async def main() -> list[Status]:
        fleet = Fleet(scenario)
        async with controlled(scenario, fleet) as controller, anyio.create_task_group() as tasks:
            tasks.start_soon(shoot, controller.status)
            run = await _play(scenario, fleet, controller, None)
            tasks.cancel_scope.cancel()
        # A run is known to be over only some time after its last event.
        return frames[: round(run.duration / interval) + 1]

    return run_virtual(main())


async def _play(
    scenario: Scenario, fleet: Fleet, scheduler: Scheduler, progress: Progress | None
) -> Run:
    operators = Operators(scenario, fleet)
    users = Users(scenario, fleet, operators, progress)
    async with anyio.create_task_group() as tasks:
        if isinstance(scheduler, Controller):
            await tasks.start(operators.attend, scheduler)
        await users.play(scheduler)
        tasks.cancel_scope.cancel()
    return Run(
        scenario,
        round(users.last_event, 3),
        list(users.fates.values()),
        fleet.jobs,
        fleet.allowances.stays,
        users.interruptions,
        users.parked,
        operators.conclude(scheduler.explain),
    )
