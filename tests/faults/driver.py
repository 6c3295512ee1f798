"""The driver of one controller process. It hangs and throws, but never gives a false result."""

import asyncio
from collections.abc import Awaitable, Callable

from tests.faults.cloud import TIMEOUT
from tests.faults.fleet import Fleet, Job
from tests.faults.injector import Fault, FaultInjector
from tests.faults.store import FaultyStore
from vmplan.errors import ActionFailed, Culprit
from vmplan.plan.action import Action, Outcome

Report = Callable[[int, Outcome], Awaitable[None]]

REFUSALS: dict[Culprit, str] = {"vm": "its image is corrupt", "nobody": "there is an election"}


class FaultyDriver:
    def __init__(
        self, fleet: Fleet, store: FaultyStore, injector: FaultInjector, report: Report
    ) -> None:
        self._fleet = fleet
        self._store = store
        self._injector = injector
        self._report = report

    async def apply(self, action: Action) -> Outcome:
        injector = self._injector
        self._check_alive()
        self._fleet.on_call(action)
        self._receive(action)
        if injector.inject(Fault.REFUSAL, action):
            blame, why = injector.rng.choice(list(REFUSALS.items()))
            raise ActionFailed(why, blame=blame)
        if injector.inject(Fault.HANG_BEFORE, action):
            await self._hang()
        if not self._fleet.reaches(action) or injector.inject(Fault.THROW_BEFORE, action):
            raise ConnectionError("no route to the host")
        job = self._fleet.start(action)
        blocks = injector.maybe(0.5)
        if not blocks:
            injector.spawn(self._send_reports(job))
        if injector.inject(Fault.HANG_AFTER, action):
            await self._hang()
        if injector.inject(Fault.THROW_AFTER, action):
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
        injector = self._injector
        self._check_alive()
        self._receive(action)
        if injector.inject(Fault.PROBE_FAILED, action):
            if injector.maybe(0.3):
                await self._hang()
            if injector.maybe(0.5):
                raise ConnectionError("the connection broke")
            return Outcome.UNKNOWN
        if action.host in self._fleet.down:
            return Outcome.UNKNOWN
        job = self._fleet.jobs.get(action.id)
        outcome = job.outcome if job else Outcome.ABSENT
        injector.log(f"probe of #{action.id}: {outcome}")
        if injector.inject(Fault.PROBE_LATE, action):
            await injector.sleep(0, 5)
        return outcome

    def _receive(self, action: Action) -> None:
        """Have the action checked, and then overwrite its data, as a careless driver might."""
        self._fleet.on_hand_over(action)
        for holder in action, action.spec, action.facts:
            if data := getattr(holder, "data", None):
                data["of"] = "the driver"

    async def _send_reports(self, job: Job) -> None:
        """Report a job's result, as the fleet would, to whichever controller is serving by then."""
        injector, action = self._injector, job.action
        if injector.maybe(0.1):
            await injector.sleep(0, 3)
            await self._report(action.id, Outcome.RUNNING)
        await job.ended.wait()
        if not self._fleet.reaches(action) or injector.inject(Fault.REPORT_LOST, action):
            return
        if injector.inject(Fault.REPORT_LATE, action):
            await injector.sleep(0, 2 * TIMEOUT)
        await self._report(action.id, job.outcome)
        while injector.inject(Fault.REPORT_REPEATED, action):
            await injector.sleep(0, TIMEOUT)
            await self._report(action.id, job.outcome)

    async def _hang(self) -> None:
        await asyncio.sleep(self._injector.rng.uniform(0, 2.5 * TIMEOUT))
        self._check_alive()

    def _check_alive(self) -> None:
        if self._store.dead:
            raise ConnectionError("the process is dead")
