"""The simulated hosts: a driver that takes time, and keeps books of its own.

It trusts no scheduler. An action that exceeds a cap, that does not suit its VM, or that the referee
or an allowance objects to is a breach, and ends the run in an error.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable

import attrs

from vmplan.errors import ActionFailed, VmplanError
from vmplan.formats.scenario import Guest, Scenario
from vmplan.plan.action import Action, Operation, Outcome
from vmplan.simulation.allowances import Allowances
from vmplan.simulation.clock import RESOLUTION, now
from vmplan.simulation.draws import Draws
from vmplan.simulation.referee import Referee

_ARRIVALS = Operation.DEPLOY, Operation.MIGRATE


class Breach(VmplanError):
    """A scheduler did what it must never do. The fault is in vmplan, not in the scenario."""


@attrs.define(kw_only=True, eq=False)
class Job:
    """One action as its host saw it."""

    action: Action
    start: float
    end: float
    deadline: float | None
    """None if it took no slot."""
    error: str | None

    @property
    def failed(self) -> bool:
        return self.error is not None

    @property
    def hosts(self) -> list[str]:
        return [host for host in (self.action.host, self.action.source) if host is not None]

    @property
    def slot_end(self) -> float:
        """When it gave back its slot."""
        return self.start if self.deadline is None else min(self.end, self.deadline)

    def overdue(self, moment: float) -> bool:
        return self.deadline is not None and self.deadline < moment


class Fleet:
    def __init__(self, scenario: Scenario) -> None:
        self.referee = Referee(scenario)
        self.allowances = Allowances(scenario)
        self.jobs: list[Job] = []
        self.breach: Breach | None = None
        self.attempts: Counter[str] = Counter()
        """How often each VM was deployed or migrated."""
        self.homes: dict[str, str] = {}
        """Where each VM runs, or is off."""
        self.under_way: dict[str, Job] = {}
        self.vm_failure_rates = {guest.vm.id: guest.failure_rate for guest in scenario.guests}
        self.host_failure_rates = dict(scenario.failure_rates)
        self.on_start: list[Callable[[Job], None]] = []
        self.on_end: list[Callable[[Job], None]] = []
        self.on_loss: list[Callable[[str], None]] = []
        """Hear of each VM that went down with its host."""
        self._limits = scenario.limits
        self._draws = Draws(scenario.seed)
        self._guests = {guest.vm.id: guest for guest in scenario.guests}
        self._off: set[str] = set()
        self._slots: defaultdict[str, set[Job]] = defaultdict(set)
        self._endings: dict[Job, asyncio.Event] = {}
        self._images = {(host.id, image): 0.0 for host in scenario.hosts for image in host.images}
        for guest in scenario.guests:
            if guest.host is not None:
                self.referee.enter(guest.vm, guest.host)
                self.allowances.take(guest.vm, 0)
                self._settle(guest, guest.host)

    async def apply(self, action: Action, *, capped: bool = True) -> Outcome:
        """Do an action. One that is not `capped` comes from outside any plan, and takes no slot."""
        if why := self._unfit(action) or (capped and self._over_cap(action)):
            self.breach = self.breach or Breach(f"at {now():g} s, {action} was sent, but {why}")
            raise ActionFailed(why)
        job = self._begin(action, capped)
        ended = self._endings[job] = asyncio.Event()
        asyncio.get_running_loop().call_later(job.end - job.start, self._end, job)
        await ended.wait()
        if job.error is not None:
            raise ActionFailed(job.error)
        return Outcome.DONE

    def lose(self, host: str) -> None:
        """A host goes down, and with it its VMs and whatever it was doing."""
        for job in [job for job in self.under_way.values() if host in job.hosts]:
            job.end = now()
            job.error = None if job.action.operation is Operation.TERMINATE else f"{host} went down"
            self._end(job)
        for vm in list(self.referee.present[host]):
            self._evict(vm)
            for listener in self.on_loss:
                listener(vm)
        self._images = {k: at for k, at in self._images.items() if k[0] != host or at <= now()}

    def _begin(self, action: Action, capped: bool) -> Job:
        guest, start, error = self._guests[action.vm], now(), None
        if action.operation in _ARRIVALS:
            self.referee.enter(guest.vm, action.host)
            self.attempts[action.vm] += 1
            error = self._failure(action, guest)
        if action.operation is Operation.DEPLOY:
            self.allowances.take(guest.vm, start)
        deadline = start + self._limits.timeout_of(action.operation) if capped else None
        end = self._finish_time(action, guest)
        job = Job(action=action, start=start, end=end, deadline=deadline, error=error)
        self.jobs.append(job)
        self.under_way[action.vm] = job
        for scope in self._caps(action) if capped else ():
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
                return ready + draws.boot(guest)
            case Operation.RESUME:
                return start + draws.boot(guest)
            case Operation.MIGRATE:
                return start + draws.migration(guest)
            case Operation.TERMINATE | Operation.POWEROFF:
                return start + draws.shutdown(guest)

    def _end(self, job: Job) -> None:
        if (ended := self._endings.pop(job, None)) is None:  # It ended early, with its host.
            return
        action, guest = job.action, self._guests[job.action.vm]
        del self.under_way[action.vm]
        for scope in self._caps(action):
            self._slots[scope].discard(job)
        if job.failed:
            if action.operation in _ARRIVALS:
                self.referee.leave(guest.vm, action.host)
            if action.operation is Operation.DEPLOY:
                self.allowances.give_back(guest.vm)
        elif action.operation in _ARRIVALS:
            if action.source is not None:
                self.referee.leave(guest.vm, action.source)
            self._settle(guest, action.host)
        elif action.operation is Operation.TERMINATE:
            self._evict(action.vm)
        else:
            self._off ^= {action.vm}
        for listener in self.on_end:
            listener(job)
        ended.set()

    def _settle(self, guest: Guest, host: str) -> None:
        self.homes[guest.vm.id] = host
        if guest.vm.image is not None:
            self._images.setdefault((host, guest.vm.image), 0)

    def _evict(self, vm: str) -> None:
        self.referee.leave(self._guests[vm].vm, self.homes.pop(vm))
        self.allowances.give_back(self._guests[vm].vm)
        self._off.discard(vm)

    def _unfit(self, action: Action) -> str | None:
        home, vm = self.homes.get(action.vm), self._guests[action.vm].vm
        if action.vm in self.under_way:
            return f"{self.under_way[action.vm].action} is under way"
        if action.operation is Operation.DEPLOY:
            if home is not None:
                return f"the VM is on {home} already"
            return self.referee.objection(vm, action.host) or self.allowances.objection(vm)
        if home != (action.source or action.host):
            return "the VM is not there"
        if action.operation is Operation.MIGRATE:
            return self.referee.objection(vm, action.host) if vm.movable else "it is not movable"
        if action.operation is (Operation.POWEROFF if vm.id in self._off else Operation.RESUME):
            return f"the VM is {'off' if vm.id in self._off else 'running'} already"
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
        limits, cluster = self._limits, self.referee.hosts[action.host].cluster
        caps = {
            f"host {action.host}": limits.hosts.get(action.host, limits.per_host),
            f"cluster {cluster}": limits.clusters.get(cluster, limits.per_cluster),
        }
        if (source := action.source) is not None:
            caps[f"host {source}"] = limits.hosts.get(source, limits.per_host)
            caps[f"migration into {action.host}"] = limits.migrations_in
            caps[f"migration out of {source}"] = limits.migrations_out
        return caps
