"""What must hold at every step, judged from the fleet and from the rows on disk.

Nothing here calls the scheduler's rules or reads its books: only what users described, and what is
really on each host. Only the start of a job takes up room, so that is when room is checked.
What only an inventory can tell is left to `beliefs` and `sending`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from fnmatch import fnmatchcase

from tests.faults.cloud import TIMEOUT, Cloud
from tests.faults.fleet import Fleet
from tests.faults.injector import Fault, FaultInjector
from tests.faults.store import Database
from vmplan.cluster.host import Host
from vmplan.cluster.vm import VM
from vmplan.plan.action import Action, Operation
from vmplan.state.persistence.tables import ACTIONS, VMS

Presence = Sequence[tuple[str, str]]


class SafetyChecker:
    def __init__(self, cloud: Cloud, db: Database, fleet: Fleet, injector: FaultInjector) -> None:
        self.promises: dict[str, tuple[str, Callable[[], object]]] = {}
        """By subject: the last thing that was acknowledged, and whether the disk still has it."""
        self._cloud = cloud
        self._db = db
        self._fleet = fleet
        self._injector = injector
        self._identities: dict[int, tuple[object, ...]] = {}
        db.after_commit.append(self._committed)
        fleet.misfires = self._misfires
        fleet.on_call = lambda action: self._judge(action, self._not_committed(action))
        fleet.on_start = lambda action: self._judge(action, self._violations(action))

    def promise(self, subject: str, what: str, kept: Callable[[], object]) -> None:
        self.promises[subject] = what, kept
        if not kept():
            self._injector.fail(f"acknowledged but lost: {what}")

    def _judge(self, action: Action, faults: Iterator[str]) -> None:
        for fault in faults:
            self._injector.fail(f"{action}: {fault}")

    def _committed(self) -> None:
        for what, kept in self.promises.values():
            if not kept():
                self._injector.fail(f"acknowledged but lost: {what}")
        for row in self._db.rows(ACTIONS):
            identity = row["operation"], row["vm"], row["host"], row["source"]
            if self._identities.setdefault(row["id"], identity) != identity:
                self._injector.fail(f"the ID #{row['id']} is used again for something else")

    def _not_committed(self, action: Action) -> Iterator[str]:
        identity = action.operation, action.vm, action.host, action.source
        if self._db.row(ACTIONS, action.id).get("state") not in ("applying", "timeout"):
            yield "it is not on disk as sent"
        elif self._identities[action.id] != identity:
            yield "its ID is used again for something else"

    def _misfires(self, action: Action) -> bool:
        """Whether a guest that has changed by itself is not where and as the action expects it."""
        hosts = self._fleet.hosts_of(action.vm)
        origin, booked = action.source or action.host, self._db.row(VMS, action.vm).get("state")
        if action.vm not in self._fleet.drifted:
            return hosts.get(origin, booked) != booked
        if action.operation is Operation.DEPLOY:
            return bool(hosts)
        return hosts.get(origin) != booked or (action.source is not None and action.host in hosts)

    def _violations(self, action: Action) -> Iterator[str]:
        fleet, cloud, vm = self._fleet, self._cloud, self._cloud.vms[action.vm]
        yield from self._not_committed(action)
        if action.id in fleet.jobs:
            yield "it is sent again, although it took effect"
        for other in fleet.busy.values():
            if other.vm == vm.id:
                yield f"its VM is still busy with {other}"
        deploys = action.operation is Operation.DEPLOY
        home, expected = fleet.homes.get(vm.id), None if deploys else action.source or action.host
        if home != expected and vm.id not in fleet.drifted:
            yield f"its VM is on {home or 'no host'}"
        if action.operation is Operation.TERMINATE and vm.id not in cloud.released:
            self._injector.counts["preemption"] += 1
            if vm.application is None:
                yield "its VM is wanted, and no queue can preempt it"
        present = [place for place in fleet.presence() if place[0] not in fleet.drifted]
        if deploys or action.source:
            others = [other for other, at in present if at == action.host and other != vm.id]
            yield from crowding(cloud.hosts[action.host], list(map(cloud.size, [vm.id, *others])))
            yield from objections(cloud, vm, action.host, present)
        if deploys:
            found = {cloud.vms[name].application for name in fleet.drifted}
            yield from over_limits(cloud, vm, present, found)
        yield from self._over_caps(action)

    def _over_caps(self, action: Action) -> Iterator[str]:
        limits, hosts = self._cloud.limits, self._cloud.hosts
        held = [action, *(a for a in self._fleet.busy.values() if not self._timed_out(a))]
        cluster = hosts[action.host].cluster
        uses = [(cluster, limits.per_cluster, sum(hosts[a.host].cluster == cluster for a in held))]
        for host in filter(None, (action.host, action.source)):
            moves = [a for a in held if a.source]
            uses += [
                (host, limits.per_host, sum(host in (a.host, a.source) for a in held)),
                (f"moves to {host}", limits.migrations_in, sum(a.host == host for a in moves)),
                (f"moves off {host}", limits.migrations_out, sum(a.source == host for a in moves)),
            ]
        # One that timed out in a hung driver holds no slot when at last it starts.
        for what, cap, used in () if self._timed_out(action) else uses:
            if cap is not None and used > cap:
                yield f"{used} actions run at once, over the cap of {cap} on {what}"

    def _timed_out(self, action: Action) -> bool:
        row = self._db.row(ACTIONS, action.id)
        if row.get("state") != "timeout":
            return False
        overdue: bool = row["changed_at"] >= row["sent_at"] + TIMEOUT
        return overdue or Fault.CLOCK_BACK in self._injector.counts


def crowding(host: Host, sizes: Sequence[Mapping[str, float]]) -> Iterator[str]:
    for resource, capacity in host.resources.items():
        if (used := sum(size.get(resource, 0) for size in sizes)) > capacity:
            yield f"{host.id} is over capacity, with {used:g} of {capacity:g} {resource}"


def objections(cloud: Cloud, vm: VM, name: str, present: Presence) -> Iterator[str]:
    """Why a VM may not join those on a host: its rules about hosts, and keeping apart."""
    host = cloud.hosts[name]
    others = [(cloud.vms[other], cloud.hosts[at]) for other, at in present if other != vm.id]
    neighbours = [other for other, at in others if at is host]
    if (
        vm.pin not in (None, name)
        or vm.cluster not in (None, host.cluster)
        or (vm.hosts is not None and name not in vm.hosts)
        or any(host.labels[label] not in wanted for label, wanted in (vm.requires or {}).items())
    ):
        yield f"a hard rule keeps {vm.id} off {name}"
    for other in neighbours:
        if _shuns(vm, other) or _shuns(other, vm):
            yield f"a hard rule keeps {vm.id} apart from {other.id}"
    for group in vm.groups:
        near = (
            (o for o, at in others if at.labels[group.by] == host.labels[group.by])
            if group.by
            else neighbours
        )
        if len({other.id for other in near if group in other.groups}) >= group.limit:
            yield f"a hard rule keeps {vm.id} apart from the group {group.name}"


def over_limits(
    cloud: Cloud, vm: VM, present: Presence, found: Set[str | None] = frozenset()
) -> Iterator[str]:
    """The quotas and the queues' maxima that one more VM would exceed.

    The applications in `found` may run because an inventory found a VM, which no limit can refuse.
    """
    if vm.application is None:
        return
    own = cloud.applications[vm.application]
    vms = [cloud.vms[name] for name in sorted({vm.id, *(name for name, _ in present)})]
    owned = [(each, cloud.applications[each.application]) for each in vms if each.application]
    limits = [
        (f"user {q.user}", q.resources, q.applications, [v for v, a in owned if a.user == q.user])
        for q in cloud.quotas
        if q.user == own.user
    ] + [
        (f"queue {q.name}", q.maximum, q.applications, [v for v, a in owned if a.queue == q.name])
        for q in cloud.queues
        if q.name == own.queue
    ]
    for whose, resources, applications, members in limits:
        for resource, most in resources.items():
            if (used := sum(each.resources[resource] for each in members)) > most:
                yield f"{whose} is over its quota, with {used:g} of {most:g} {resource}"
        if 0 < applications < len({each.application for each in members} - found):
            yield f"{whose} is over its quota of {applications} applications"


def _shuns(vm: VM, other: VM) -> bool:
    patterns = [*vm.replaces, *(() if "conflicts" in vm.soft else vm.conflicts)]
    return any(fnmatchcase(other.id, pattern) for pattern in patterns)
