"""The simulated users: they request and release VMs, and decide when a run is over.

A run ends once every VM has started or never can, every event is played and the fleet is idle. It
also ends when nothing has happened for longer than any scheduler sleeps, and at the horizon. So a
run always ends, whatever the scheduler does.
"""

import asyncio
import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Literal, Protocol

import attrs

from vmplan.cluster.columns import Columns
from vmplan.cluster.host import HostBook
from vmplan.cluster.record import VMState
from vmplan.cluster.resources import shape_of
from vmplan.cluster.vm import VM
from vmplan.errors import InputError
from vmplan.formats.scenario import DAY, HORIZON, Scenario
from vmplan.plan.action import Operation
from vmplan.plan.deadlines import Deadlines
from vmplan.simulation.clock import RESOLUTION, now
from vmplan.simulation.draws import Draws
from vmplan.simulation.fleet import FleetJob, SimulatedFleet
from vmplan.simulation.operators import SimulatedOperators
from vmplan.state.queries.explain import Explanation

_MAX_SET_ASIDE_FACTOR = 64
"""The longest time for which a host is set aside, as a multiple of the first."""

Progress = Callable[[], None]
"""Called each time that a requested VM has started."""


class Scheduler(Protocol):
    """The part of `Controller` that users see."""

    async def request(self, vms: Iterable[VM]) -> object: ...
    async def release(self, vms: Iterable[str]) -> object: ...
    def explain(self, vm: str) -> Explanation: ...


@attrs.define(kw_only=True)
class RequestResult:
    """What became of one requested VM."""

    vm: str
    requested_at: float
    sent_at: float | None = None
    """When the VM's first deploy was sent."""
    running_at: float | None = None
    lost: float | None = None
    """The time from its request until it ran, less the boot itself."""
    host: str | None = None
    reason: str | None = None
    """Why the VM never started."""


@attrs.define(kw_only=True)
class Interruption:
    """A running VM was lost or preempted, and had to start again."""

    vm: str
    cause: Literal["fenced", "preempted"]
    at: float
    running_at: float | None = None
    reason: str | None = None
    """Why the VM never started again."""


class SimulatedUsers:
    def __init__(
        self,
        scenario: Scenario,
        fleet: SimulatedFleet,
        operators: SimulatedOperators,
        progress: Progress | None,
    ) -> None:
        self.last_event = 0.0
        self.interruptions: list[Interruption] = []
        self.parked: list[str] = []
        self._scenario = scenario
        self._fleet = fleet
        self._operators = operators
        self._progress = progress
        self._draws = Draws(scenario.seed)
        self._guests = {guest.vm.id: guest for guest in scenario.guests}
        self.results = {
            guest.vm.id: RequestResult(vm=guest.vm.id, requested_at=self._draws.arrival(guest))
            for guest in scenario.guests
            if guest.host is None
        }
        self._arrivals = sorted(self.results.values(), key=lambda result: result.requested_at)[::-1]
        """The requests to come, with the next one last."""
        self._releases: Deadlines[str] = Deadlines()
        self._released: set[str] = set()
        self._applications = {application.id: application for application in scenario.applications}
        self._unreleased = Counter(g.vm.application for g in scenario.guests if g.host is not None)
        """How many VMs each application has that its user still wants."""
        self._startable = _could_fit(scenario)
        """The VMs that are not running, but may yet start."""
        self._interrupted: dict[str, Interruption] = {}
        self._outlives_horizon = False
        """Whether some VM's lifetime ends past the horizon."""
        gangs = [a.gang.timeout for a in scenario.applications if a.gang is not None]
        preemptions = [queue.preempt_after for queue in scenario.queues if queue.preempt]
        self._longest_hold = 2 * scenario.tuning.reserve_for + max([0, *gangs, *preemptions])
        """How long the controller itself may keep a VM waiting, while nothing happens."""
        self._job_ended = asyncio.Event()
        fleet.on_start.append(self._started)
        fleet.on_end.append(self._ended)
        fleet.on_loss.append(lambda vm: self._interrupt(vm, "fenced"))
        for guest in scenario.guests:
            if guest.host is not None:
                self._plan_release(guest.vm.id)

    async def play(self, scheduler: Scheduler) -> None:
        """Run to the end, and then record for each VM that never started why it did not."""
        while not self._fleet.violation:
            self._job_ended.clear()
            await self._act(scheduler)
            if (wake_at := self._next_event_at()) == math.inf:
                wake_at = self._give_up_at()
                if wake_at <= now() + RESOLUTION:
                    if wake_at >= HORIZON or not self._held_by_a_reservation(scheduler):
                        break
                    wake_at = min(now() + self._longest_hold, HORIZON)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(wake_at):
                    await self._job_ended.wait()
        if self._fleet.violation is None:
            self._conclude(scheduler)

    @property
    def _work_pending(self) -> bool:
        """Whether a request, an event or a drain is pending, so that a release could matter."""
        operators = self._operators
        waiting = not self._startable <= operators.parked.keys()
        return bool(self._arrivals or waiting or operators.next_at < math.inf or operators.draining)

    def _held_by_a_reservation(self, scheduler: Scheduler) -> bool:
        """Whether some VM would start but for a reservation, which can outlast many periods."""
        for vm in sorted(self._startable):
            with contextlib.suppress(InputError):
                if any(reason.kind == "reservation" for reason in scheduler.explain(vm).reasons):
                    return True
        return False

    def _conclude(self, scheduler: Scheduler) -> None:
        if at_horizon := now() >= HORIZON - RESOLUTION:
            self.last_event = HORIZON
        unstarted: list[RequestResult | Interruption] = [
            *self.results.values(),
            *self._interrupted.values(),
        ]
        for each in unstarted:
            if each.running_at is None and each.reason is None:
                try:
                    found = scheduler.explain(each.vm)
                except InputError:  # The VM was forgotten, with its failed application.
                    each.reason = self._operators.parked[each.vm]
                    continue
                each.reason = found.summary
                if found.state is VMState.PARKED:
                    self.parked.append(each.vm)
                if each.vm in self._startable and (at_horizon or self._outlives_horizon):
                    each.reason += f" (a run lasts {HORIZON // DAY} days at most)"

    async def _act(self, scheduler: Scheduler) -> None:
        """Play the events, releases and requests that are due."""
        if self._operators.next_at <= now() + RESOLUTION:
            self.last_event = now()
            await self._operators.act()
        moment, arriving = now() + RESOLUTION, []
        leaving = list(self._releases.due(moment)) if self._work_pending else []
        while self._arrivals and self._arrivals[-1].requested_at <= moment:
            arriving.append(self._guests[self._arrivals.pop().vm].vm)
        if leaving or arriving:
            self.last_event = now()
        if leaving:
            self._released.update(leaving)
            self._unreleased.subtract(self._guests[vm].vm.application for vm in leaving)
            await scheduler.release(leaving)
        if arriving:
            await asyncio.gather(*self._requests(scheduler, arriving))

    def _requests(self, scheduler: Scheduler, vms: list[VM]) -> Iterator[Awaitable[object]]:
        """The calls that request some VMs, after adding any application that is not live."""
        batches: defaultdict[str | None, list[VM]] = defaultdict(list)
        for vm in vms:
            application = self._applications.get(vm.application or "")
            if application is not None and not self._unreleased[application.id]:
                yield self._operators.add_application(application)
            self._unreleased[vm.application] += 1
            may_fail = application is not None and application.gang and application.gang.hard
            batches[vm.application if may_fail else None].append(vm)
        for name, batch in batches.items():
            if name is None:
                yield scheduler.request(batch)
            else:
                yield self._request_gang(scheduler, batch)

    async def _request_gang(self, scheduler: Scheduler, vms: list[VM]) -> None:
        """Request the VMs of an application whose hard gang may have timed out."""
        try:
            await scheduler.request(vms)
        except InputError:
            for vm in vms:
                self.results[vm.id].reason = f"application {vm.application} had failed"
                self._startable.discard(vm.id)

    def _next_event_at(self) -> float:
        if not self._work_pending:
            return math.inf
        times = [result.requested_at for result in self._arrivals[-1:]]
        return min(*times, self._releases.first(), self._operators.next_at)

    def _give_up_at(self) -> float:
        """When to give up on the waiting VMs, unless something happens before."""
        if self._fleet.in_flight:
            return HORIZON
        scenario, window, tuning = self._scenario, self._scenario.window, self._scenario.tuning
        sleep = 10 * (window.age + window.retry + scenario.tick + scenario.baseline.timer)
        if self._work_pending:
            sleep += self._longest_hold
            if self._operators.any_host_set_aside:
                sleep += tuning.rest * _MAX_SET_ASIDE_FACTOR
        if (rebalancing := scenario.rebalancing).mode != "manual":
            sleep += 3 * rebalancing.interval + (rebalancing.cooldown or 0)
        return min(self.last_event + sleep, HORIZON)

    def _started(self, job: FleetJob) -> None:
        self.last_event = now()
        result = self.results.get(job.action.vm)
        if result is not None and result.sent_at is None:
            result.sent_at = round(job.start, 3)

    def _ended(self, job: FleetJob) -> None:
        self.last_event = now()
        self._job_ended.set()
        vm, operation, moment = job.action.vm, job.action.operation, round(job.end, 3)
        if operation is Operation.TERMINATE:
            self._interrupt(vm, "preempted")
        if operation is not Operation.DEPLOY or job.failed:
            return
        self._startable.discard(vm)
        self._plan_release(vm)
        if vm in self._interrupted:
            self._interrupted.pop(vm).running_at = moment
            return
        result, boot = self.results[vm], self._draws.seconds(self._guests[vm], "boot")
        result.running_at, result.host = moment, job.action.host
        result.lost = max(0.0, round(job.end - result.requested_at - boot, 3))
        if self._progress is not None:
            self._progress()

    def _interrupt(self, vm: str, cause: Literal["fenced", "preempted"]) -> None:
        """Record an interruption. The VM's work is lost, so its lifetime will start over."""
        if vm not in self._released and vm not in self._interrupted:
            self._interrupted[vm] = Interruption(vm=vm, cause=cause, at=round(now(), 3))
            self.interruptions.append(self._interrupted[vm])
            self._releases.clear(vm)
            self._startable.add(vm)

    def _plan_release(self, vm: str) -> None:
        if self._guests[vm].lifetime is None:
            return
        lifetime = self._draws.seconds(self._guests[vm], "lifetime")
        if now() + lifetime < HORIZON:
            self._releases.set(vm, now() + lifetime)
        else:
            self._outlives_horizon = True


def _could_fit(scenario: Scenario) -> set[str]:
    """The requested VMs that fit on some empty host. A run does not wait for the others."""
    changed = (host for event in scenario.events for host in event.described)
    hosts = enumerate([*scenario.hosts, *changed])
    empty = Columns(HostBook(attrs.evolve(host, id=str(number))) for number, host in hosts)
    needs = {
        guest.vm.id: (shape_of(guest.vm.resources), guest.vm.cells, guest.vm.cluster)
        for guest in scenario.guests
        if guest.host is None
    }
    fitting = {
        (shape, cells, cluster)
        for shape, cells, cluster in set(needs.values())
        if (
            empty.fits(shape)
            & empty.parts.fit((shape, cells), empty.free)
            & (True if cluster is None else empty.in_cluster(cluster))
        ).any()
    }
    return {vm for vm, need in needs.items() if need in fitting}
