"""The simulated operators: they play a scenario's events, and record what comes of them.

An event is played once all other work of that instant is done, and reaches the fleet and the
controller together. So the fleet never judges an action by a fact that the controller lacked.
"""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable

import attrs
from anyio.abc import TaskStatus

from vmplan.cluster.host_status import HostStatus
from vmplan.errors import InputError
from vmplan.formats.scenario import Scenario, ScenarioEvent, Verb
from vmplan.plan.action import Action, Operation
from vmplan.plan.submission import Plan, Receipt
from vmplan.runtime.controller import Controller
from vmplan.simulation.clock import RESOLUTION, now, until_idle
from vmplan.simulation.fleet import SimulatedFleet
from vmplan.state.queries.drain import Blocker
from vmplan.state.queries.explain import Explanation
from vmplan.tenants.application import Application
from vmplan.values import MAX_NUMBER

_SET_ASIDE = HostStatus(resting_until=1).unschedulable
"""The start of the reason that the controller gives for a host that is set aside."""


@attrs.define(kw_only=True)
class DrainReport:
    host: str
    at: float
    done_at: float | None = None
    left: int = 0
    """How many VMs the host still had when the drain was called off, or the run ended."""
    blockers: list[Blocker] = attrs.Factory(list)


@attrs.define(kw_only=True)
class SetAsidePeriod:
    """A period in which a host was set aside."""

    host: str
    at: float
    until: float | None = None


@attrs.frozen(kw_only=True)
class BrokenRule:
    vm: str
    host: str
    reason: str


@attrs.frozen(kw_only=True)
class RefusedEvent:
    at: float
    do: str
    reason: str


@attrs.define
class Findings:
    """What the operators saw during a run."""

    drains: list[DrainReport] = attrs.Factory(list)
    set_aside: list[SetAsidePeriod] = attrs.Factory(list)
    refused: list[RefusedEvent] = attrs.Factory(list)
    breaches: list[BrokenRule] = attrs.Factory(list)


class SimulatedOperators:
    _controller: Controller

    def __init__(self, scenario: Scenario, fleet: SimulatedFleet) -> None:
        self.parked: dict[str, str] = {}
        """Each parked VM with its reason, which the controller forgets if its application fails."""
        self._scenario = scenario
        self._fleet = fleet
        self._events = deque(scenario.events)
        self._findings = Findings()
        self._drains: dict[str, DrainReport] = {}
        self._set_aside: dict[str, SetAsidePeriod] = {}
        self._decommissioned: set[str] = set()
        fleet.on_end.append(lambda job: self._close_drains(*job.hosts))

    @property
    def next_at(self) -> float:
        return self._events[0].at if self._events else math.inf

    @property
    def draining(self) -> bool:
        return bool(self._drains)

    @property
    def any_host_set_aside(self) -> bool:
        return bool(self._set_aside)

    async def watch(self, controller: Controller, *, task_status: TaskStatus[None]) -> None:
        """Watch the controller's events, unless nothing in the scenario can go wrong."""
        self._controller, scenario = controller, self._scenario
        rates = [guest.failure_rate for guest in scenario.guests]
        rates += [image.failure_rate for image in scenario.images.values()]
        gangs = (application.gang for application in scenario.applications)
        events = (event.do is not Verb.PREFETCH for event in scenario.events)
        if not (any(events) or scenario.failure_rates or any(rates) or any(gangs)):
            task_status.started()
            return
        stream = controller.events(MAX_NUMBER)
        task_status.started()
        async for event in stream:
            if event.kind == "vm" and event.vm is not None:
                if event.state == "parked":
                    self.parked[event.vm] = event.detail
                elif event.state != "gone":
                    self.parked.pop(event.vm, None)
            elif event.change in ("schedulability", "removed") and event.host is not None:
                self._track_set_aside(event.host, _SET_ASIDE in event.detail)

    async def add_application(self, application: Application) -> None:
        await self._controller.add_application(application)

    async def act(self) -> None:
        """Play the events that are due. All targets of one event are handled at once."""
        while self.next_at <= now() + RESOLUTION:
            await until_idle()
            event = self._events.popleft()
            calls: list[Awaitable[object]]
            if event.do is Verb.PREFETCH:
                calls = [self._announce(image, event.hosts) for image in event.images]
            else:
                calls = [self._on_host(event, host) for host in event.hosts]
            calls += [self._on_vm(event, vm) for vm in event.vms]
            calls += [self._rebalance(cluster) for cluster in event.clusters]
            if described := [
                host for host in event.described if host.id not in self._decommissioned
            ]:
                for host in described:
                    self._fleet.checker.update_host(host)
                calls.append(self._controller.add_hosts(described))
            await asyncio.gather(*(self._record_refusal(event, call) for call in calls))

    def conclude(self, explain: Callable[[str], Explanation]) -> Findings:
        """At the end of a run, add the unfinished drains and the broken rules."""
        for drained in list(self._drains):
            self._abandon_drain(drained)
        for guest in self._scenario.guests:
            vm, host = guest.vm.id, self._fleet.homes.get(guest.vm.id)
            if host is not None:
                found = (cause for cause in explain(vm).reasons if cause.kind == "breach")
                self._findings.breaches += [
                    BrokenRule(vm=vm, host=host, reason=cause.message) for cause in found
                ]
        return self._findings

    async def _record_refusal(self, event: ScenarioEvent, call: Awaitable[object]) -> None:
        try:
            await call
        except InputError as error:
            self._findings.refused.append(RefusedEvent(at=event.at, do=event.do, reason=str(error)))

    async def _on_host(self, event: ScenarioEvent, host: str) -> None:
        controller, fleet, unschedulable = self._controller, self._fleet, self._fleet.unschedulable
        if host in self._decommissioned:
            raise InputError(f"{host} was decommissioned")
        match event.do:
            case Verb.CHANGE if event.failure_rate is not None:
                fleet.host_failure_rates[host] = event.failure_rate
            case Verb.CORDON:
                unschedulable.add(host)
                await controller.cordon(host)
            case Verb.DRAIN:
                unschedulable.add(host)
                if host not in self._drains:
                    self._drains[host] = DrainReport(host=host, at=event.at)
                    self._findings.drains.append(self._drains[host])
                    self._close_drains(host)
                await controller.drain(host)
            case Verb.UNDRAIN:
                unschedulable.discard(host)
                self._abandon_drain(host)
                await controller.undrain(host)
            case Verb.FENCE:
                unschedulable.add(host)
                self._abandon_drain(host)
                fleet.lose(host)
                await controller.fence(host)
            case Verb.DECOMMISSION:
                await controller.decommission(host)
                unschedulable.add(host)
                self._decommissioned.add(host)

    async def _on_vm(self, event: ScenarioEvent, vm: str) -> None:
        if event.failure_rate is not None:
            self._fleet.vm_failure_rates[vm] = event.failure_rate
        elif event.do is Verb.RETRY:
            await self._controller.retry([vm])
        elif event.do is Verb.ABORT:
            if (job := self._fleet.job_of.get(vm)) is None:
                raise InputError(f"no action on {vm} is under way")
            await self._controller.abort(job.action.id)
        elif (host := self._fleet.homes.get(vm)) is None:
            raise InputError(f"{vm} is on no host")
        else:
            plan = Plan([Action(Operation(event.do), vm, host)])
            _raise_refusal(await self._controller.submit(plan))

    async def _announce(self, image: str, hosts: tuple[str, ...]) -> None:
        _raise_refusal(await self._controller.prefetch(image, hosts or None))

    async def _rebalance(self, cluster: str) -> None:
        receipt = (await self._controller.rebalance(cluster)).receipt
        if receipt.plan is not None:
            await self._controller.approve(receipt.plan)
        _raise_refusal(receipt)

    def _close_drains(self, *hosts: str) -> None:
        """Mark as done the drains of those hosts that are empty."""
        for host in hosts:
            if host in self._drains and not self._fleet.checker.present[host]:
                self._drains.pop(host).done_at = round(now(), 3)

    def _abandon_drain(self, host: str) -> None:
        """Record the controller's verdict on a drain that did not finish."""
        if drain := self._drains.pop(host, None):
            status = self._controller.drain_status(host)
            drain.left, drain.blockers = status.left, status.blockers

    def _track_set_aside(self, host: str, is_set_aside: bool) -> None:
        if is_set_aside and host not in self._set_aside:
            self._set_aside[host] = SetAsidePeriod(host=host, at=round(now(), 3))
            self._findings.set_aside.append(self._set_aside[host])
        elif not is_set_aside and host in self._set_aside:
            self._set_aside.pop(host).until = round(now(), 3)


def _raise_refusal(receipt: Receipt) -> None:
    if receipt.refused:
        raise InputError(str(receipt.refused[0]))
