"""The simulated hosts: a driver that takes time, and keeps books of its own.

It trusts no scheduler. An action that exceeds a cap or a host's capacity, or that does not suit its
VM, is a breach, and ends the run in an error.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable

import attrs

from vmplan.cluster.resources import SCALE
from vmplan.errors import ActionFailed, VmplanError
from vmplan.formats.scenario import Scenario
from vmplan.plan.action import Action, Operation, Outcome
from vmplan.simulation.clock import RESOLUTION, now
from vmplan.simulation.draws import Draws


class Breach(VmplanError):
    """A scheduler did what it must never do. The fault is in vmplan, not in the scenario."""


@attrs.frozen(kw_only=True, eq=False)
class Job:
    """One action as its host saw it."""

    action: Action
    start: float
    end: float
    deadline: float | None
    """None if it took no slot."""
    failed: bool

    @property
    def slot_end(self) -> float:
        """When it gave back its slot."""
        return self.start if self.deadline is None else min(self.end, self.deadline)

    def overdue(self, moment: float) -> bool:
        return self.deadline is not None and self.deadline < moment


class Fleet:
    def __init__(self, scenario: Scenario) -> None:
        self.jobs: list[Job] = []
        self.breach: Breach | None = None
        self.attempts: Counter[str] = Counter()
        self.under_way: dict[str, Job] = {}
        self.on_start: list[Callable[[Job], None]] = []
        self.on_end: list[Callable[[Job], None]] = []
        self._limits = scenario.limits
        self._draws = Draws(scenario.seed)
        self._hosts = {host.id: host for host in scenario.hosts}
        self._guests = {guest.vm.id: guest for guest in scenario.guests}
        self._homes: dict[str, str] = {}
        self._used: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._slots: defaultdict[str, set[Job]] = defaultdict(set)
        self._images: dict[tuple[str, str], float] = {}
        for guest in scenario.guests:
            if guest.host is not None:
                self._house(guest.vm.id, guest.host)
                if guest.image is not None:
                    self._images[guest.host, guest.image] = 0

    async def apply(self, action: Action, *, capped: bool = True) -> Outcome:
        """Do an action. One that is not `capped` comes from outside any plan, and takes no slot."""
        if why := self._unfit(action) or (capped and self._over_cap(action)):
            self.breach = self.breach or Breach(f"at {now():g} s, {action} was sent, but {why}")
            raise ActionFailed(why)
        job = self._begin(action, capped)
        await asyncio.sleep(job.end - job.start)
        del self.under_way[action.vm]
        for scope in self._caps(action.host):
            self._slots[scope].discard(job)
        if job.failed or action.operation is Operation.TERMINATE:
            self._count(action.vm, self._homes.pop(action.vm), -1)
        for listener in self.on_end:
            listener(job)
        if job.failed:
            raise ActionFailed("the boot failed")
        return Outcome.DONE

    def _begin(self, action: Action, capped: bool) -> Job:
        guest, start, failed = self._guests[action.vm], now(), False
        if action.operation is Operation.DEPLOY:
            self._house(action.vm, action.host)
            self.attempts[action.vm] += 1
            failed = self._draws.fails(guest, self.attempts[action.vm])
            ready = start + self._draws.download(guest)
            if guest.image is not None and ready > start:
                # A second VM on this host waits for what is left of the first one's download.
                ready = max(start, self._images.setdefault((action.host, guest.image), ready))
            end = ready + self._draws.boot(guest)
        else:
            end = start + self._draws.shutdown(guest)
        deadline = start + self._limits.timeout_of(action.operation) if capped else None
        job = Job(action=action, start=start, end=end, deadline=deadline, failed=failed)
        self.jobs.append(job)
        self.under_way[action.vm] = job
        for scope in self._caps(action.host) if capped else ():
            self._slots[scope].add(job)
        for listener in self.on_start:
            listener(job)
        return job

    def _unfit(self, action: Action) -> str | None:
        home, host = self._homes.get(action.vm), self._hosts[action.host]
        vm = self._guests[action.vm].vm
        if action.vm in self.under_way:
            return f"{self.under_way[action.vm].action} is under way"
        if action.operation is Operation.TERMINATE:
            return None if home == action.host else "the VM is not there"
        if action.operation is not Operation.DEPLOY:
            return "nothing in a scenario asks for that"
        if home is not None:
            return f"the VM is on {home} already"
        if vm.cluster not in (None, host.cluster):
            return f"the VM belongs in cluster {vm.cluster}"
        for name, amount in vm.resources.items():
            room = round(host.resources.get(name, 0) * host.overcommit.get(name, 1) * SCALE)
            if amount and self._used[host.id][name] + round(amount * SCALE) > room:
                return f"the host has too little {name}"
        return None

    def _over_cap(self, action: Action) -> str | None:
        moment = now() + 10 * RESOLUTION
        for scope, cap in self._caps(action.host).items():
            if cap is not None and len(self._slots[scope]) >= cap:
                # An action past its deadline runs on, but counts against no cap.
                self._slots[scope] = {job for job in self._slots[scope] if not job.overdue(moment)}
                if len(self._slots[scope]) >= cap:
                    return f"{scope} is at its cap of {cap}"
        return None

    def _caps(self, host: str) -> dict[str, int | None]:
        limits, cluster = self._limits, self._hosts[host].cluster
        return {
            f"host {host}": limits.hosts.get(host, limits.per_host),
            f"cluster {cluster}": limits.clusters.get(cluster, limits.per_cluster),
        }

    def _house(self, vm: str, host: str) -> None:
        self._homes[vm] = host
        self._count(vm, host, +1)

    def _count(self, vm: str, host: str, sign: int) -> None:
        for name, amount in self._guests[vm].vm.resources.items():
            self._used[host][name] += sign * round(amount * SCALE)
