"""The driver of one controller process. It hangs and throws, but never gives a false result."""

import asyncio
from collections.abc import Awaitable, Callable

from tests.faults.cloud import TIMEOUT, Cloud
from tests.faults.fleet import Fleet, Job, Probe
from tests.faults.injector import Fault, FaultInjector
from tests.faults.store import FaultyStore
from vmplan.errors import ActionFailed, Culprit
from vmplan.plan.action import BASIC_OPERATIONS, Action, Outcome

Report = Callable[[int, Outcome], Awaitable[None]]

REFUSALS: dict[Culprit, str] = {"vm": "its image is corrupt", "nobody": "there is an election"}
FINAL_REFUSAL = "it can never work"
FAILED_DOWNLOAD = "the registry broke off"


class FaultyDriver:
    def __init__(
        self,
        cloud: Cloud,
        fleet: Fleet,
        store: FaultyStore,
        injector: FaultInjector,
        report: Report,
    ) -> None:
        if cloud.operations != set(BASIC_OPERATIONS):
            self.operations = cloud.operations
        if cloud.can_abort:
            self.abort, self.abortable = self._abort, cloud.abortable
        if cloud.tells_progress:
            self.progress = self._progress
        self.fenceable = cloud.fenceable
        self.expects_calls = False
        """Whether its process has entered the block of `open`."""
        self._fleet = fleet
        self._store = store
        self._injector = injector
        self._report = report

    async def apply(self, action: Action) -> Outcome:
        injector = self._injector
        self._receive("apply", action)
        if injector.inject(Fault.REFUSAL, action):
            blame, why = injector.rng.choice(list(REFUSALS.items()))
            raise ActionFailed(why, blame=blame)
        if injector.inject(Fault.FINAL_REFUSAL, action):
            raise ActionFailed(FINAL_REFUSAL, retry=False)
        if injector.inject(Fault.HANG_BEFORE, action):
            await self._hang()
        if not self._fleet.reaches(action) or injector.inject(Fault.THROW_BEFORE, action):
            raise ConnectionError("no route to the host")
        if action.id in self._fleet.aborted:
            raise ActionFailed("it was stopped before it began")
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
            raise ActionFailed(FAILED_DOWNLOAD if action.image else "the hypervisor refused")
        return job.outcome

    async def probe(self, action: Action) -> Outcome:
        self._receive("probe", action)
        self._fleet.probes[action.id].append(probe := Probe())
        try:
            outcome = await self._look_up(action)
        finally:
            probe.ended = self._injector.clock()
        probe.said_running = outcome is Outcome.RUNNING
        return outcome

    async def _look_up(self, action: Action) -> Outcome:
        injector = self._injector
        if injector.inject(Fault.PROBE_FAILED, action):
            if injector.maybe(0.3):
                await self._hang()
            if injector.maybe(0.5):
                raise ConnectionError("the connection broke")
            return Outcome.UNKNOWN
        job = self._fleet.jobs.get(action.id)
        # A back end may know by itself that a call never left it.
        answers = action.is_fence or self._fleet.answers(action.host)
        if not answers and (job or injector.maybe(0.5)):
            return Outcome.UNKNOWN
        outcome = job.outcome if job else Outcome.ABSENT
        injector.log(f"probe of #{action.id}: {outcome}")
        if injector.inject(Fault.PROBE_LATE, action):
            await injector.sleep(0, 5)
        return outcome

    async def _abort(self, action: Action) -> None:
        self._receive("abort", action)
        await self._misbehave(Fault.ABORT_FAILED, action)
        if not self._fleet.reaches(action):
            raise ConnectionError("no route to the host")
        self._fleet.abort(action)

    async def _progress(self, action: Action) -> str:
        self._receive("progress", action)
        await self._misbehave(Fault.PROGRESS_FAILED, action)
        self._injector.counts["progress"] += 1
        return f"#{action.id} is at {self._injector.rng.randrange(100)}%"

    async def _misbehave(self, fault: Fault, action: Action) -> None:
        if self._injector.inject(fault, action):
            if self._injector.maybe(0.3):
                await self._hang()
            raise ConnectionError("the connection broke")

    def _receive(self, method: str, action: Action) -> None:
        """Have the action checked, and then overwrite its data, as a careless driver might."""
        self._check_alive()
        if not self.expects_calls:
            self._injector.fail(f"{action}: {method} is called before the block is entered")
        for check in self._fleet.on_call:
            check(method, action)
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
