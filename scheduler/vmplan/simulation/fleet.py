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
from vmplan.formats.scenario import Guest, Scenario
from vmplan.plan.action import Action, Operation, Outcome
from vmplan.simulation.checker import Checker, caps_of
from vmplan.simulation.clock import RESOLUTION, now
from vmplan.simulation.draws import Draws

_ARRIVALS = Operation.DEPLOY, Operation.MIGRATE


class SafetyViolation(VmplanError):
    """A scheduler did what it must never do. The bug is in vmplan, not in the scenario."""


@attrs.define(kw_only=True, eq=False)
class Job:
    """One action, as the fleet carried it out."""

    action: Action
    start: float
    end: float
    deadline: float | None
    """None if the action took no slot."""
    error: str | None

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
    """The time from the start of a tenant's VM's deploy until the VM was gone."""

    vm: VM
    start: float
    end: float | None = None


class SimulatedFleet:
    def __init__(self, scenario: Scenario) -> None:
        self.checker = Checker(
            scenario.hosts, scenario.applications, scenario.queues, scenario.quotas
        )
        self.unschedulable: set[str] = set()
        """The hosts that an operator has closed to new VMs."""
        self.usage: list[UsagePeriod] = []
        self.jobs: list[Job] = []
        self.violation: SafetyViolation | None = None
        self.attempts: Counter[str] = Counter()
        """How often each VM was deployed or migrated."""
        self.homes: dict[str, str] = {}
        """The host of each VM that is running or off."""
        self.in_flight: dict[str, Job] = {}
        self.vm_failure_rates = {guest.vm.id: guest.failure_rate for guest in scenario.guests}
        self.host_failure_rates = dict(scenario.failure_rates)
        self.on_start: list[Callable[[Job], None]] = []
        self.on_end: list[Callable[[Job], None]] = []
        self.on_loss: list[Callable[[str], None]] = []
        """Called for each VM that went down with its host."""
        self._limits = scenario.limits
        self._draws = Draws(scenario.seed)
        self._guests = {guest.vm.id: guest for guest in scenario.guests}
        self._off: set[str] = set()
        self._open_usage: dict[str, UsagePeriod] = {}
        self._slots: defaultdict[str, set[Job]] = defaultdict(set)
        self._ended: dict[Job, asyncio.Event] = {}
        self._images = {(host.id, image): 0.0 for host in scenario.hosts for image in host.images}
        """When each host has each image, or will have finished downloading it."""
        for guest in scenario.guests:
            if guest.host is not None:
                self.checker.add(guest.vm, guest.host)
                self._start_usage(guest.vm, 0)
                self._set_home(guest, guest.host)

    async def apply(self, action: Action, *, capped: bool = True) -> Outcome:
        """Carry out an action. With `capped=False` it bypasses the caps, and takes no slot."""
        if why := self._why_invalid(action) or (capped and self._over_cap(action)):
            self.violation = self.violation or SafetyViolation(
                f"at {now():g} s, {action} was sent, but {why}"
            )
            raise ActionFailed(why)
        job = self._begin(action, capped)
        ended = self._ended[job] = asyncio.Event()
        asyncio.get_running_loop().call_later(job.end - job.start, self._end, job)
        await ended.wait()
        if job.error is not None:
            raise ActionFailed(job.error)
        return Outcome.DONE

    def lose(self, host: str) -> None:
        """Take a host down, with its VMs and its actions in flight."""
        for job in [job for job in self.in_flight.values() if host in job.hosts]:
            job.end = now()
            job.error = None if job.action.operation is Operation.TERMINATE else f"{host} went down"
            self._end(job)
        for vm in list(self.checker.present[host]):
            self._remove(vm)
            for listener in self.on_loss:
                listener(vm)
        self._images = {k: at for k, at in self._images.items() if k[0] != host or at <= now()}

    def _begin(self, action: Action, capped: bool) -> Job:
        guest, start, error = self._guests[action.vm], now(), None
        if action.operation in _ARRIVALS:
            self.checker.add(guest.vm, action.host)
            self.attempts[action.vm] += 1
            error = self._failure(action, guest)
        if action.operation is Operation.DEPLOY:
            self._start_usage(guest.vm, start)
        deadline = start + self._limits.timeout_of(action.operation) if capped else None
        end = self._finish_time(action, guest)
        job = Job(action=action, start=start, end=end, deadline=deadline, error=error)
        self.jobs.append(job)
        self.in_flight[action.vm] = job
        if capped:
            for scope in self._caps(action):
                self._slots[scope].add(job)
        for listener in self.on_start:
            listener(job)
        return job

    def _failure(self, action: Action, guest: Guest) -> str | None:
        attempt = self.attempts[action.vm]
        on_host = self.host_failure_rates.get(action.host, 0)
        if self._draws.fails(guest, f"host failure {attempt}", on_host):
            return "the host could not start it"
        own = self.vm_failure_rates[action.vm] if action.operation is Operation.DEPLOY else 0
        return "the boot failed" if self._draws.fails(guest, f"failure {attempt}", own) else None

    def _finish_time(self, action: Action, guest: Guest) -> float:
        start, draws = now(), self._draws
        match action.operation:
            case Operation.DEPLOY:
                ready = start + draws.download(guest)
                if (image := guest.vm.image) is not None and ready > start:
                    # A second VM on this host waits for what is left of the first one's download.
                    ready = max(start, self._images.setdefault((action.host, image), ready))
                return ready + draws.seconds(guest, "boot")
            case Operation.RESUME:
                return start + draws.seconds(guest, "boot")
            case Operation.MIGRATE:
                return start + draws.seconds(guest, "migration")
            case Operation.TERMINATE | Operation.POWEROFF:
                return start + draws.seconds(guest, "shutdown")

    def _end(self, job: Job) -> None:
        if (ended := self._ended.pop(job, None)) is None:  # The job ended early, with its host.
            return
        action, guest = job.action, self._guests[job.action.vm]
        del self.in_flight[action.vm]
        for scope in self._caps(action):
            self._slots[scope].discard(job)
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
        else:
            self._off.remove(action.vm)
        for listener in self.on_end:
            listener(job)
        ended.set()

    def _set_home(self, guest: Guest, host: str) -> None:
        self.homes[guest.vm.id] = host
        if guest.vm.image is not None:
            self._images.setdefault((host, guest.vm.image), 0)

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
        home, vm = self.homes.get(action.vm), self._guests[action.vm].vm
        if action.vm in self.in_flight:
            return f"{self.in_flight[action.vm].action} is under way"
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
