"""The simulated users: they ask for VMs, release them, and know when a run is over.

A run ends once every VM has started or never can, or when nothing has happened for longer than any
scheduler sleeps, or at the horizon. So it always ends, whatever the scheduler does.
"""

import asyncio
import contextlib
import heapq
from collections.abc import Callable, Iterable
from typing import Protocol

import attrs

from vmplan.cluster.columns import Columns
from vmplan.cluster.host import HostBook
from vmplan.cluster.resources import shape_of
from vmplan.cluster.vm import VM
from vmplan.formats.scenario import DAY, HORIZON, Scenario
from vmplan.plan.action import Operation
from vmplan.simulation.clock import RESOLUTION, now
from vmplan.simulation.draws import Draws
from vmplan.simulation.fleet import Fleet, Job
from vmplan.state.explain import Explanation

MAX_ATTEMPTS = 5
"""After so many failed deploys, a user gives up and withdraws the VM."""

Progress = Callable[[int], None]
"""Hears how many of the requested VMs have started or been given up."""


class Scheduler(Protocol):
    """The part of `Controller` that users see."""

    async def request(self, vms: Iterable[VM]) -> None: ...
    async def release(self, vms: Iterable[str]) -> None: ...
    def explain(self, vm: str) -> Explanation: ...


@attrs.define(kw_only=True)
class Fate:
    """What became of one requested VM."""

    vm: str
    requested_at: float
    sent_at: float | None = None
    """When its first deploy was sent."""
    running_at: float | None = None
    host: str | None = None
    reason: str | None = None
    """Why it never started."""


class Users:
    def __init__(self, scenario: Scenario, fleet: Fleet, progress: Progress | None) -> None:
        self.last_event = 0.0
        self._scenario = scenario
        self._fleet = fleet
        self._progress = progress
        self._draws = Draws(scenario.seed)
        self._guests = {guest.vm.id: guest for guest in scenario.guests}
        self.fates = {
            guest.vm.id: Fate(vm=guest.vm.id, requested_at=round(self._draws.arrival(guest), 3))
            for guest in scenario.guests
            if guest.host is None
        }
        self._arrivals = sorted(self.fates.values(), key=lambda fate: fate.requested_at)[::-1]
        self._releases: list[tuple[float, str]] = []
        self._hopeful = _could_fit(scenario)
        self._settled = 0
        self._outlived = False
        """Some VM's lifetime ends past the horizon."""
        self._woken = asyncio.Event()
        fleet.on_start.append(self._started)
        fleet.on_end.append(self._ended)
        for guest in scenario.guests:
            if guest.host is not None:
                self._plan_release(guest.vm.id)

    async def play(self, scheduler: Scheduler) -> None:
        """Run to the end, and then give each VM that never started its reason."""
        while True:
            self._woken.clear()
            await self._act(scheduler)
            if not (self._arrivals or self._hopeful) or self._fleet.breach:
                break
            if (alarm := self._next_errand()) is None:
                alarm = self._last_hope()
                if alarm <= now() + RESOLUTION:
                    break
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(alarm):
                    await self._woken.wait()
        if self._fleet.breach is None:
            self._conclude(scheduler)

    def _conclude(self, scheduler: Scheduler) -> None:
        if at_horizon := now() >= HORIZON - RESOLUTION:
            self.last_event = HORIZON
        for fate in self.fates.values():
            if fate.running_at is None and fate.reason is None:
                fate.reason = scheduler.explain(fate.vm).summary
                if fate.vm in self._hopeful and (at_horizon or self._outlived):
                    fate.reason += f" (a run lasts {HORIZON // DAY} days at most)"

    async def _act(self, scheduler: Scheduler) -> None:
        moment, leaving, arriving = now() + RESOLUTION, [], []
        while self._releases and self._releases[0][0] <= moment:
            leaving.append(heapq.heappop(self._releases)[1])
        while self._arrivals and self._arrivals[-1].requested_at <= moment:
            arriving.append(self._guests[self._arrivals.pop().vm].vm)
        if leaving or arriving:
            self.last_event = now()
        if leaving:
            await scheduler.release(leaving)
        if arriving:
            await scheduler.request(arriving)

    def _next_errand(self) -> float | None:
        times = [fate.requested_at for fate in self._arrivals[-1:]]
        return min(times + [time for time, _ in self._releases[:1]], default=None)

    def _last_hope(self) -> float:
        """When to give up on those who wait, unless something happens before."""
        if self._fleet.under_way:
            return HORIZON
        scenario, window = self._scenario, self._scenario.window
        longest_sleep = window.age + window.retry + scenario.tick + scenario.baseline.timer
        return min(self.last_event + 10 * longest_sleep, HORIZON)

    def _started(self, job: Job) -> None:
        self.last_event = now()
        fate = self.fates.get(job.action.vm)
        if fate is not None and fate.sent_at is None:
            fate.sent_at = round(job.start, 3)

    def _ended(self, job: Job) -> None:
        self.last_event = now()
        self._woken.set()
        if job.action.operation is not Operation.DEPLOY:
            return
        fate = self.fates[job.action.vm]
        if not job.failed:
            fate.running_at, fate.host = round(job.end, 3), job.action.host
            self._plan_release(fate.vm)
        elif self._fleet.attempts[fate.vm] == MAX_ATTEMPTS:
            fate.reason = f"its deploy failed {MAX_ATTEMPTS} times"
            heapq.heappush(self._releases, (now(), fate.vm))
        else:
            return
        self._hopeful.discard(fate.vm)
        self._settled += 1
        if self._progress is not None:
            self._progress(self._settled)

    def _plan_release(self, vm: str) -> None:
        lifetime = self._draws.lifetime(self._guests[vm])
        if lifetime is None:
            return
        if now() + lifetime < HORIZON:
            heapq.heappush(self._releases, (now() + lifetime, vm))
        else:
            self._outlived = True


def _could_fit(scenario: Scenario) -> set[str]:
    """The requested VMs that some host would hold if it were empty. No run waits for the rest."""
    empty = Columns(HostBook(host) for host in scenario.hosts)
    needs = {
        guest.vm.id: (shape_of(guest.vm.resources), guest.vm.cluster)
        for guest in scenario.guests
        if guest.host is None
    }
    fitting = {
        (shape, cluster)
        for shape, cluster in set(needs.values())
        if (empty.fits(shape) & (cluster is None or empty.having(None, (cluster,)))).any()
    }
    return {vm for vm, need in needs.items() if need in fitting}
