"""An independent check of capacity, hard rules, quotas and caps: the simulators' test oracle.

It is told only which VM is on which host, and uses plain loops. It shares nothing with the
scheduler but the descriptions and the glob matcher, so that one bug cannot hide in both.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

import attrs

from vmplan.cluster.group import Group
from vmplan.cluster.host import Host
from vmplan.cluster.rules.globs import glob
from vmplan.cluster.vm import VM
from vmplan.plan.action import Action
from vmplan.plan.limits import Limits
from vmplan.tenants.application import Application
from vmplan.tenants.queues import Queue, Quota

Resources = Mapping[str, float]


def capacity_violation(host: Host, size: Resources, others: Sequence[Resources]) -> str | None:
    """Why a VM of some size does not fit on a host, beside VMs of the sizes in `others`."""
    for name, amount in size.items():
        capacity = host.resources.get(name, 0) * host.overcommit.get(name, 1)
        used = sum(_thousandths(each.get(name, 0)) for each in (size, host.occupied, *others))
        if amount and used > _thousandths(capacity):
            return f"the host has too little {name}"
    return None


def caps_of(action: Action, cluster: str, limits: Limits) -> dict[str, int | None]:
    """Each scope in which an action holds a slot, with that scope's cap."""
    own_slots = action.operation in limits.operations
    pool = f"{action.operation} on " if own_slots else ""
    caps = {
        f"{pool}host {host}": limits.operations[action.operation]
        if own_slots
        else limits.hosts.get(host, limits.per_host)
        for host in (action.host, action.source)
        if host is not None
    }
    caps[f"{pool}cluster {cluster}"] = limits.clusters.get(cluster, limits.per_cluster)
    if (source := action.source) is not None:
        caps[f"migration into {action.host}"] = limits.migrations_in
        caps[f"migration out of {source}"] = limits.migrations_out
    return caps


@attrs.define
class _TenantLimit:
    """The limit of one queue, user or group, and what counts against it."""

    name: str
    resources: Resources
    applications: int
    used: Counter[str] = attrs.Factory(Counter)
    vms: Counter[str] = attrs.Factory(Counter)
    """How many VMs each application has. An application with none is left out."""


class Checker:
    """Tracks which VMs are on which hosts, and says why one more may not arrive.

    Add a VM when its arrival starts, and remove it when its departure ends. A migrating VM is then
    on both hosts, and counts once against its tenant's limits.
    """

    def __init__(
        self,
        hosts: Iterable[Host],
        applications: Iterable[Application] = (),
        queues: Iterable[Queue] = (),
        quotas: Iterable[Quota] = (),
    ) -> None:
        self.hosts = {host.id: host for host in hosts}
        self.present: defaultdict[str, dict[str, VM]] = defaultdict(dict)
        """The VMs on each host."""
        self._copies: Counter[str] = Counter()
        self._hosts_by_label: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        for host in list(self.hosts.values()):
            self.update_host(host)
        self._queues = {queue.name: queue for queue in queues}
        self._quotas = {(quota.queue, quota.user, quota.group): quota for quota in quotas}
        shared: dict[str, _TenantLimit] = {}
        self._limits = {
            app.id: [shared.setdefault(limit.name, limit) for limit in self._limits_on(app)]
            for app in applications
        }

    def update_host(self, host: Host) -> None:
        for label in self.hosts[host.id].labels.items():
            self._hosts_by_label[label].discard(host.id)
        for label in host.labels.items():
            self._hosts_by_label[label].add(host.id)
        self.hosts[host.id] = host

    def add(self, vm: VM, host: str) -> None:
        if vm.id not in self.present[host]:
            self.present[host][vm.id] = vm
            self._copies[vm.id] += 1
            if self._copies[vm.id] == 1:
                self._charge(vm, +1)

    def remove(self, vm: VM, host: str) -> None:
        del self.present[host][vm.id]
        self._copies[vm.id] -= 1
        if not self._copies[vm.id]:
            self._charge(vm, -1)

    def placement_violation(self, vm: VM, host: str) -> str | None:
        """Why a host's capacity or a hard rule forbids a VM's arrival."""
        others = [other.resources for other in self._neighbours(vm, host)]
        no_room = capacity_violation(self.hosts[host], vm.resources, others)
        return no_room or self.rule_violation(vm, host)

    def rule_violation(self, vm: VM, host_id: str) -> str | None:
        """Why a hard rule forbids a VM's arrival: one about hosts, or one of anti-affinity."""
        host = self.hosts[host_id]
        if vm.cluster not in (None, host.cluster):
            return f"the VM belongs in cluster {vm.cluster}"
        required = (vm.requires or {}).items()
        holds = {
            "pin": vm.pin in (None, host.id),
            "hosts": vm.hosts is None or host.id in vm.hosts,
            "requires": all(host.labels.get(label) in wanted for label, wanted in required),
        }
        for rule in holds:
            if not holds[rule] and rule not in vm.soft:
                return f"its {rule} rules the host out"
        for other in self._neighbours(vm, host.id):
            if _excludes(vm, other) or _excludes(other, vm):
                return f"it may not share a host with {other.id}"
        for group in vm.groups:
            if group.hard and group.keep == "apart" and self._group_is_full(vm, group, host):
                return str(group)
        return None

    def quota_violation(self, vm: VM, uncounted: Set[str | None] = frozenset()) -> str | None:
        """Why a queue's, user's or group's limit forbids a VM's deploy.

        The applications in `uncounted` do not count against a limit on the number of applications.
        """
        if vm.application is None:
            return None
        for limit in self._limits[vm.application]:
            is_new = vm.application not in limit.vms and vm.application not in uncounted
            if is_new and 0 < limit.applications <= len(limit.vms.keys() - uncounted):
                return f"{limit.name} is at its limit of applications"
            for name, most in limit.resources.items():
                need = _thousandths(vm.resources.get(name, 0))
                if need and limit.used[name] + need > _thousandths(most):
                    return f"{limit.name} would pass its limit of {name}"
        return None

    def _neighbours(self, vm: VM, host: str) -> list[VM]:
        return [other for other in self.present[host].values() if other.id != vm.id]

    def _group_is_full(self, vm: VM, group: Group, host: Host) -> bool:
        """Whether a host, or its rack or the like, may take no further member of a group."""
        if group.by is None:
            place = {host.id}
        elif group.by in host.labels:
            place = self._hosts_by_label[group.by, host.labels[group.by]]
        else:
            return True
        members = {
            other.id
            for each in place
            for other in self.present[each].values()
            for theirs in other.groups
            if theirs.name == group.name and (group.domain is None or theirs.domain != group.domain)
        }
        return len(members - {vm.id}) >= group.limit

    def _charge(self, vm: VM, sign: int) -> None:
        if vm.application is None:
            return
        for limit in self._limits[vm.application]:
            for name in limit.resources:
                limit.used[name] += sign * _thousandths(vm.resources.get(name, 0))
            limit.vms[vm.application] += sign
            if not limit.vms[vm.application]:
                del limit.vms[vm.application]

    def _limits_on(self, application: Application) -> Iterator[_TenantLimit]:
        parts = application.queue.split(".")
        path = [".".join(parts[:depth]) for depth in range(len(parts), 0, -1)] + ["root"]
        quotas, user, group = self._quotas, application.user, self._charged_group(application, path)
        for at in path:
            if queue := self._queues.get(at):
                yield _TenantLimit(f"queue {at}", queue.maximum, queue.applications)
            if user and (quota := quotas.get((at, user, None), quotas.get((at, "*", None)))):
                yield _TenantLimit(f"user {user!r} in {at}", quota.resources, quota.applications)
            if group and (quota := quotas.get((at, None, group))):
                yield _TenantLimit(f"group {group!r} in {at}", quota.resources, quota.applications)

    def _charged_group(self, application: Application, path: list[str]) -> str | None:
        """The application's first group that has a quota, or else "*", from the leaf queue up."""
        for at in path:
            limited = [group for queue, _, group in self._quotas if queue == at and group]
            own = [group for group in limited if group in application.groups]
            if own or "*" in limited:
                return own[0] if own else "*"
        return None


def _thousandths(amount: float) -> int:
    return round(amount * 1000)


def _excludes(vm: VM, other: VM) -> bool:
    patterns = vm.replaces if "conflicts" in vm.soft else (*vm.conflicts, *vm.replaces)
    return any(glob(pattern).matches(other.id) for pattern in patterns)
