"""One run: a scenario's users and fleet, under one scheduler, on a virtual clock.

The same scenario and seed always give the same run.
"""

from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager

import anyio
import attrs

from vmplan.formats.scenario import Scenario
from vmplan.runtime.controller import Controller
from vmplan.simulation.caches import ImageDownload
from vmplan.simulation.clock import run_virtual
from vmplan.simulation.controlled import controlled
from vmplan.simulation.fleet import FleetJob, SimulatedFleet, UsagePeriod
from vmplan.simulation.operators import Findings, SimulatedOperators
from vmplan.simulation.users import Interruption, Progress, RequestResult, Scheduler, SimulatedUsers
from vmplan.simulation.versions import with_versions

SchedulerFactory = Callable[[Scenario, SimulatedFleet], AbstractAsyncContextManager[Scheduler]]

Observer = Callable[[SimulatedFleet, Controller], Coroutine[None, None, None]]
"""A task that runs beside a controller's run, on its clock, and changes nothing."""


@attrs.frozen
class Run:
    """The raw record of one run. `figures_of` sums it up."""

    scenario: Scenario
    duration: float
    results: list[RequestResult]
    jobs: list[FleetJob]
    downloads: list[ImageDownload]
    usage: list[UsagePeriod]
    interruptions: list[Interruption]
    parked: list[str]
    findings: Findings


def simulate(
    scenario: Scenario,
    open_scheduler: SchedulerFactory = controlled,
    progress: Progress | None = None,
    observer: Observer | None = None,
) -> Run:
    """Play a scenario. Raises `SafetyViolation` if the scheduler sends an unsafe action."""
    scenario = with_versions(scenario)

    async def main() -> Run:
        fleet = SimulatedFleet(scenario)
        async with open_scheduler(scenario, fleet) as scheduler:
            run = await _play(scenario, fleet, scheduler, progress, observer)
        if fleet.violation is not None:
            raise fleet.violation
        return run

    return run_virtual(main())


async def _play(
    scenario: Scenario,
    fleet: SimulatedFleet,
    scheduler: Scheduler,
    progress: Progress | None,
    observer: Observer | None,
) -> Run:
    operators = SimulatedOperators(scenario, fleet)
    users = SimulatedUsers(scenario, fleet, operators, progress)
    async with anyio.create_task_group() as tasks:
        if isinstance(scheduler, Controller):
            await tasks.start(operators.watch, scheduler)
            if observer is not None:
                tasks.start_soon(observer, fleet, scheduler)
        await users.play(scheduler)
        tasks.cancel_scope.cancel()
    return Run(
        scenario,
        round(users.last_event, 3),
        list(users.results.values()),
        fleet.jobs,
        fleet.caches.downloads,
        fleet.usage,
        users.interruptions,
        users.parked,
        operators.conclude(scheduler.explain),
    )
