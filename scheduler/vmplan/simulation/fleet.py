"""The simulated hosts: a driver whose actions take time, and which checks each action it gets.

An action that exceeds a cap, does not suit its VM's state or fails the `Checker` is a violation,
and ends the run in an error.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable

import attrs

from vmplan.cluster.vm import VM
from vmplan.errors import ActionFailed, VmplanError
from vmplan.formats.scenario import Scenario, ScenarioVM
from vmplan.plan.action import BASIC_OPERATIONS, Action, Operation, Outcome
from vmplan.simulation.caches import ImageCaches, ImageDownload
from vmplan.simulation.checker import Checker, caps_of
from vmplan.simulation.clock import RESOLUTION, now
from vmplan.simulation.draws import Draws

_ARRIVALS = Operation.DEPLOY, Operation.MIGRATE


class SafetyViolation(VmplanError):
    """A scheduler did what it must never do. The bug is in vmplan, not in the scenario."""


@attrs.define(kw_only=True, eq=False)
class FleetJob:
    """One action, as the fleet carried it out."""

    action: Action
    start: float
    end: float
    deadline: float | None
    """When it loses its slot, if it has not ended. None if it took no slot."""
    error: str | None
    download: ImageDownload | None = None
    """The download that it waits for."""

    @property
    def failed(self) -> bool:
        return self.error is not None

    @property
    def hosts(self) -> list[str]:
        return [host for host in (self.action.host, self.action.source) if host is not None]

    @property
    def slot_end(self) -> float:
        """When the action gave back its slot."""
        return self.start if self.deadline is None else min(self.end, self.deadline)

    def overdue(self, moment: float) -> bool:
        return self.deadline is not None and self.deadline < moment


@attrs.define
class UsagePeriod:
    """How long a tenant's VM held resources: from the start of its deploy until it was gone."""

    vm: VM
    start: float
    end: float | None = None


class SimulatedFleet:
    def __init__(self, scenario: Scenario) -> None:
        self.operations = set(BASIC_OPERATIONS)
        if scenario.prefetch:
            self.operations.add(Operation.PREFETCH)
        self.checker = Checker(
            scenario.hosts, scenario.applications, scenario.queues, scenario.quotas
        )
        self.caches = ImageCaches(scenario, self.checker)
        self.unschedulable: set[str] = set()
        """The hosts that an operator has closed to new VMs."""
        self.usage: list[UsagePeriod] = []
        self.jobs: list[FleetJob] = []
        self.violation: SafetyViolation | None = None
        self.attempts: Counter[str] = Counter()
        """How often each VM was deployed or migrated."""
        self.homes: dict[str, str] = {}
        """The host of each VM that is running or off."""
        self.in_flight: dict[FleetJob, asyncio.Event] = {}
        """The jobs under way, each with the event that its end sets."""
        self.job_of: dict[str, FleetJob] = {}
        """The job under way for each VM that has one."""
        self.vm_failure_rates = {guest.vm.id: guest.failure_rate for guest in scenario.guests}
        self.host_failure_rates = dict(scenario.failure_rates)
        self.on_start: list[Callable[[FleetJob], None]] = []
        self.on_end: list[Callable[[FleetJob], None]] = []
        self.on_loss: list[Callable[[str], None]] = []
        """Called for each VM that went down with its host."""
        self._limits = scenario.limits
        self._draws = Draws(scenario.seed)
        self._guests = {guest.vm.id: guest for guest in scenario.guests}
        self._off: set[str] = set()
        self._open_usage: dict[str, UsagePeriod] = {}
        self._slots: defaultdict[str, set[FleetJob]] = defaultdict(set)
        self._by_action: dict[int, FleetJob] = {}
        for guest in scenario.guests:
            if guest.host is not None:
                self.checker.add(guest.vm, guest.host)
                self._start_usage(guest.vm, 0)
                self._set_home(guest, guest.host)

    async def apply(self, action: Action) -> Outcome:
        """Carry out an action for a controller, whose probes keep its slots past its timeout."""
        limits = self._limits
        hold = max(limits.timeout_of(action.operation), limits.max_duration)
        return await self.carry_out(action, hold)

    async def probe(self, action: Action) -> Outcome:
        if (job := self._by_action.get(action.id)) is None:
            return Outcome.ABSENT
        if job in self.in_flight:
            return Outcome.RUNNING
        return _result(job)

    async def abort(self, action: Action) -> None:
        """Stop a deploy, a migration or a prefetch. Anything else runs to its end."""
        job = self._by_action.get(action.id)
        if job in self.in_flight and action.operation in (*_ARRIVALS, Operation.PREFETCH):
            self._cut_short(job, "it was stopped")

    async def carry_out(self, action: Action, hold: float | None) -> Outcome:
        """Do an action that holds its slots for `hold` seconds at most. With None it takes none."""
        if why := self._why_invalid(action) or (hold is not None and self._over_cap(action)):
            self.violation = self.violation or SafetyViolation(
                f"at {now():g} s, {action} was sent, but {why}"
            )
            raise ActionFailed(why)
        job = self._begin(action, hold)
        asyncio.get_running_loop().call_later(job.end - job.start, self._end, job)
        await self.in_flight[job].wait()
        return _result(job)

    def lose(self, host: str) -> None:
        """Take a host down, with its VMs and its actions in flight."""
        for job in [job for job in self.in_flight if host in job.hosts]:
            gone_anyway = job.action.operation is Operation.TERMINATE
            self._cut_short(job, None if gone_anyway else f"{host} went down")
        for vm in list(self.checker.present[host]):
            self._remove(vm)
            for listener in self.on_loss:
                listener(vm)

    def _cut_short(self, job: FleetJob, error: str | None) -> None:
        job.end, job.error = now(), error
        self._end(job)
        download = job.download
        if download is not None and all(other.download is not download for other in self.in_flight):
            self.caches.stop(download)

    def _begin(self, action: Action, hold: float | None) -> FleetJob:
        start = now()
        deadline = None if hold is None else start + hold
        job = FleetJob(action=action, start=start, end=start, deadline=deadline, error=None)
        if action.operation is Operation.PREFETCH:
            self._begin_prefetch(job)
        else:
            self._begin_on_vm(job, self._guests[action.vm])
        if (download := job.download) is not None:
            if download.failed:
                job.end, job.error = download.end, f"the download of {download.image} failed"
            else:
                job.end += download.end - start
        self.jobs.append(job)
        self.in_flight[job] = asyncio.Event()
        self._by_action[action.id] = job
        if hold is not None:
            for scope in self._caps(action):
                self._slots[scope].add(job)
        for listener in self.on_start:
            listener(job)
        return job

    def _begin_prefetch(self, job: FleetJob) -> None:
        host, image = job.action.host, job.action.image
        assert image is not None
        self.caches.delete(host, job.action.evict)
        if self.caches.has_room(host, image):
            job.download = self.caches.fetch(host, image)
        else:
            job.error = "the host has no room for another image"

    def _begin_on_vm(self, job: FleetJob, guest: ScenarioVM) -> None:
        action = job.action
        self.job_of[action.vm] = job
        job.end += self._draws.seconds(guest, _duration_field(action.operation))
        if action.operation in _ARRIVALS:
            self.checker.add(guest.vm, action.host)
            self.attempts[action.vm] += 1
            job.error = self._failure(action)
        if action.operation is Operation.DEPLOY:
            self._start_usage(guest.vm, job.start)
            job.download = self.caches.fetch_for(guest, action.host)

    def _failure(self, action: Action) -> str | None:
        vm, attempt = action.vm, self.attempts[action.vm]
        on_host = self.host_failure_rates.get(action.host, 0)
        if self._draws.happens(vm, f"host failure {attempt}", on_host):
            return "the host could not start it"
        own = self.vm_failure_rates[vm] if action.operation is Operation.DEPLOY else 0
        return "the boot failed" if self._draws.happens(vm, f"failure {attempt}", own) else None

    def _end(self, job: FleetJob) -> None:
        if (ended := self.in_flight.pop(job, None)) is None:  # The job was cut short.
            return
        for scope in self._caps(job.action):
            self._slots[scope].discard(job)
        if job.action.operation is not Operation.PREFETCH:
            self._end_on_vm(job, self._guests[job.action.vm])
        for listener in self.on_end:
            listener(job)
        ended.set()

    def _end_on_vm(self, job: FleetJob, guest: ScenarioVM) -> None:
        action = job.action
        del self.job_of[action.vm]
        if job.failed:
            if action.operation in _ARRIVALS:
                self.checker.remove(guest.vm, action.host)
            if action.operation is Operation.DEPLOY:
                self._end_usage(action.vm)
        elif action.operation in _ARRIVALS:
            if action.source is not None:
                self.checker.remove(guest.vm, action.source)
            self._set_home(guest, action.host)
        elif action.operation is Operation.TERMINATE:
            self._remove(action.vm)
        elif action.operation is Operation.POWEROFF:
            self._off.add(action.vm)
        elif action.operation is Operation.RESUME:
            self._off.remove(action.vm)

    def _set_home(self, guest: ScenarioVM, host: str) -> None:
        self.homes[guest.vm.id] = host
        if guest.vm.image is not None:
            self.caches.add(host, guest.vm.image)

    def _remove(self, vm: str) -> None:
        self.checker.remove(self._guests[vm].vm, self.homes.pop(vm))
        self._end_usage(vm)
        self._off.discard(vm)

    def _start_usage(self, vm: VM, start: float) -> None:
        if vm.application is not None:
            self._open_usage[vm.id] = UsagePeriod(vm, start)
            self.usage.append(self._open_usage[vm.id])

    def _end_usage(self, vm: str) -> None:
        if period := self._open_usage.pop(vm, None):
            period.end = now()

    def _why_not_arrive(self, vm: VM, host: str) -> str | None:
        if host in self.unschedulable:
            return "the host is closed to new VMs"
        return self.checker.placement_violation(vm, host)

    def _why_invalid(self, action: Action) -> str | None:
        if action.operation not in self.operations:
            return f"the driver cannot {action.operation}"
        if action.operation is Operation.PREFETCH:
            needed = self.caches.in_use(action.host).intersection(action.evict)
            return f"it evicts {min(needed)}, which a VM there uses" if needed else None
        home, vm = self.homes.get(action.vm), self._guests[action.vm].vm
        if action.vm in self.job_of:
            return f"{self.job_of[action.vm].action} is under way"
        if action.operation is Operation.DEPLOY:
            if home is not None:
                return f"the VM is on {home} already"
            return self._why_not_arrive(vm, action.host) or self.checker.quota_violation(vm)
        if home != (action.source or action.host):
            return "the VM is not there"
        if action.operation is Operation.MIGRATE:
            return self._why_not_arrive(vm, action.host) if vm.movable else "it is not movable"
        if action.operation is Operation.POWEROFF and vm.id in self._off:
            return "the VM is off already"
        if action.operation is Operation.RESUME and vm.id not in self._off:
            return "the VM is running already"
        return None

    def _over_cap(self, action: Action) -> str | None:
        moment = now() + 10 * RESOLUTION
        for scope, cap in self._caps(action).items():
            if cap is not None and len(self._slots[scope]) >= cap:
                # An action past its deadline runs on, but counts against no cap.
                self._slots[scope] = {job for job in self._slots[scope] if not job.overdue(moment)}
                if len(self._slots[scope]) >= cap:
                    return f"{scope} is at its cap of {cap}"
        return None

    def _caps(self, action: Action) -> dict[str, int | None]:
        return caps_of(action, self.checker.hosts[action.host].cluster, self._limits)


def _result(job: FleetJob) -> Outcome:
    if job.error is not None:
        raise ActionFailed(job.error)
    return Outcome.DONE


def _duration_field(operation: str) -> str:
    """The field of `ScenarioVM` that says how long an operation takes, after any download."""
    match operation:
        case Operation.DEPLOY | Operation.RESUME:
            return "boot"
        case Operation.MIGRATE:
            return "migration"
        case Operation.TERMINATE | Operation.POWEROFF:
            return "shutdown"
        case _:
            raise AssertionError(f"no simulated guest does a {operation}")
