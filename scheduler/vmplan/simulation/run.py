"""One run: a scenario's users and fleet, under one scheduler, on a virtual clock.

The same scenario and seed always give the same run.
"""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import anyio
import attrs

from vmplan.formats.scenario import Scenario
from vmplan.runtime.controller import Controller
from vmplan.simulation.baseline import baseline
from vmplan.simulation.clock import run_virtual
from vmplan.simulation.controlled import controlled
from vmplan.simulation.fleet import Job, SimulatedFleet, UsagePeriod
from vmplan.simulation.operators import Findings, Operators
from vmplan.simulation.users import Interruption, Progress, RequestResult, Scheduler, Users
from vmplan.state.queries.status import Status

SchedulerFactory = Callable[[Scenario, SimulatedFleet], AbstractAsyncContextManager[Scheduler]]

SCHEDULERS: dict[str, SchedulerFactory] = {"vmplan": controlled, "opennebula": baseline}


@attrs.frozen
class Run:
    """The raw record of one run. `figures_of` sums it up."""

    scenario: Scenario
    duration: float
    results: list[RequestResult]
    jobs: list[Job]
    usage: list[UsagePeriod]
    interruptions: list[Interruption]
    parked: list[str]
    findings: Findings


def simulate(
    scenario: Scenario,
    open_scheduler: SchedulerFactory = controlled,
    progress: Progress | None = None,
) -> Run:
    """Play a scenario. Raises `SafetyViolation` if the scheduler sends an unsafe action."""

    async def main() -> Run:
        fleet = SimulatedFleet(scenario)
        async with open_scheduler(scenario, fleet) as scheduler:
            run = await _play(scenario, fleet, scheduler, progress)
        if fleet.violation is not None:
            raise fleet.violation
        return run

    return run_virtual(main())


def record_statuses(scenario: Scenario, interval: float) -> list[Status]:
    """Play a scenario, and return the controller's status at every `interval` of it."""
    frames: list[Status] = []

    async def record(status: Callable[[], Status]) -> None:
        while True:
            await asyncio.sleep(interval)
            frames.append(status())

    async def main() -> list[Status]:
        fleet = SimulatedFleet(scenario)
        async with controlled(scenario, fleet) as controller, anyio.create_task_group() as tasks:
            tasks.start_soon(record, controller.status)
            run = await _play(scenario, fleet, controller, None)
            tasks.cancel_scope.cancel()
        # A run is known to be over only some time after its last event.
        return frames[: round(run.duration / interval) + 1]

    return run_virtual(main())


async def _play(
    scenario: Scenario, fleet: SimulatedFleet, scheduler: Scheduler, progress: Progress | None
) -> Run:
    operators = Operators(scenario, fleet)
    users = Users(scenario, fleet, operators, progress)
    async with anyio.create_task_group() as tasks:
        if isinstance(scheduler, Controller):
            await tasks.start(operators.watch, scheduler)
        await users.play(scheduler)
        tasks.cancel_scope.cancel()
    return Run(
        scenario,
        round(users.last_event, 3),
        list(users.results.values()),
        fleet.jobs,
        fleet.usage,
        users.interruptions,
        users.parked,
        operators.conclude(scheduler.explain),
    )
