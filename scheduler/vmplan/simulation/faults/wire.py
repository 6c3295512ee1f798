"""One process's driver. It is unreliable, but it never lies, and it dies with its process."""

import asyncio
from collections.abc import Awaitable, Callable

from vmplan.errors import ActionFailed, Culprit
from vmplan.plan.action import Action, Outcome
from vmplan.simulation.faults.cloud import TIMEOUT
from vmplan.simulation.faults.disk import Link
from vmplan.simulation.faults.fleet import Fleet, Job
from vmplan.simulation.faults.weather import Fault, Weather

Report = Callable[[int, Outcome], Awaitable[None]]

REFUSALS: dict[Culprit, str] = {"vm": "its image is corrupt", "nobody": "there is an election"}


class Wire:
    def __init__(self, fleet: Fleet, link: Link, weather: Weather, report: Report) -> None:
        self._fleet = fleet
        self._link = link
        self._weather = weather
        self._report = report

    async def apply(self, action: Action) -> Outcome:
        weather = self._weather
        self._check_alive()
        self._fleet.on_call(action)
        self._receive(action)
        if weather.strikes(Fault.REFUSAL, action):
            blame, why = weather.random.choice(list(REFUSALS.items()))
            raise ActionFailed(why, blame=blame)
        if weather.strikes(Fault.HANG_BEFORE, action):
            await self._hang()
        if not self._fleet.reaches(action) or weather.strikes(Fault.THROW_BEFORE, action):
            raise ConnectionError("no route to the host")
        job = self._fleet.start(action)
        blocks = weather.maybe(0.5)
        if not blocks:
            weather.spawn(self._announce(job))
        if weather.strikes(Fault.HANG_AFTER, action):
            await self._hang()
        if weather.strikes(Fault.THROW_AFTER, action):
            raise ConnectionError("the connection broke")
        if not blocks:
            return Outcome.RUNNING
        await job.ended.wait()
        if not self._fleet.reaches(action):
            raise ConnectionError("the connection broke")
        if job.outcome is Outcome.FAILED:
            raise ActionFailed("the hypervisor refused")
        return job.outcome

    async def probe(self, action: Action) -> Outcome:
        weather = self._weather
        self._check_alive()
        self._receive(action)
        if weather.strikes(Fault.PROBE_FAILED, action):
            if weather.maybe(0.3):
                await self._hang()
            if weather.maybe(0.5):
                raise ConnectionError("the connection broke")
            return Outcome.UNKNOWN
        if action.host in self._fleet.down:
            return Outcome.UNKNOWN
        job = self._fleet.jobs.get(action.id)
        outcome = job.outcome if job else Outcome.ABSENT
        weather.note(f"probe of #{action.id}: {outcome}")
        if weather.strikes(Fault.PROBE_LATE, action):
            await weather.pause(0, 5)
        return outcome

    def _receive(self, action: Action) -> None:
        """Have the action checked, and then scribble on its data, as a careless driver might."""
        self._fleet.on_hand_over(action)
        for holder in action, action.spec, action.facts:
            if data := getattr(holder, "data", None):
                data["of"] = "the driver"

    async def _announce(self, job: Job) -> None:
        """The fleet's own reports, which go to whoever is the owner by then."""
        weather, action = self._weather, job.action
        if weather.maybe(0.1):
            await weather.pause(0, 3)
            await self._report(action.id, Outcome.RUNNING)
        await job.ended.wait()
        if not self._fleet.reaches(action) or weather.strikes(Fault.REPORT_LOST, action):
            return
        if weather.strikes(Fault.REPORT_LATE, action):
            await weather.pause(0, 2 * TIMEOUT)
        await self._report(action.id, job.outcome)
        while weather.strikes(Fault.REPORT_REPEATED, action):
            await weather.pause(0, TIMEOUT)
            await self._report(action.id, job.outcome)

    async def _hang(self) -> None:
        await asyncio.sleep(self._weather.random.uniform(0, 2.5 * TIMEOUT))
        self._check_alive()

    def _check_alive(self) -> None:
        if self._link.dead:
            raise ConnectionError("the process is dead")
