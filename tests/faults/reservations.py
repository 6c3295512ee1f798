"""Checks that reservations keep no more room idle than they may, and that a gang's holds."""

from collections import Counter
from collections.abc import Iterator

import attrs

from tests.faults.cloud import Cloud
from tests.faults.headroom import STALENESS
from tests.faults.injector import Fault, FaultInjector
from tests.faults.recent import RecentCommits
from tests.faults.store import Database, RowDict
from vmplan.cluster.vm import VM
from vmplan.simulation.checker import Resources, capacity_violation
from vmplan.state.persistence.tables import APPLICATIONS, VMS

_TIME_TO_REPLAN = 3.0
"""Cycles that only wake each other come a second apart."""


@attrs.define(eq=False)
class IdleRoomChecker:
    """Room that comes free may pass `reserve_share`, but only until a cycle has seen it."""

    _cloud: Cloud
    _db: Database
    _recent: RecentCommits
    _injector: FaultInjector
    _last_seen: object = None
    _unchanged_for: int = 0
    """For how many commits the same VMs have kept the same room idle, under one owner."""
    _since: float = 0

    def committed(self) -> None:
        db, injector = self._db, self._injector
        holders = [row for row in db.rows(VMS) if row["reserved"]]
        # Under `headroom` a VM may reserve room in which it would fit.
        if len(holders) < 2 or self._cloud.settings["headroom"]:
            self._last_seen = None
            return
        idle = {host: self._idle_on(host, holders) for host in self._judged_hosts(holders)}
        seen = idle, [(row["id"], row["reserved"]) for row in holders], db.loads
        if seen != self._last_seen:
            self._last_seen, self._unchanged_for, self._since = seen, 0, injector.now()
        self._unchanged_for += 1
        lasts = self._unchanged_for > STALENESS and injector.now() > self._since + _TIME_TO_REPLAN
        if lasts and Fault.CLOCK_BACK not in injector.counts:
            if sum(map(bool, idle.values())) > 1:
                injector.counts["seed in which VMs keep room idle on several hosts"] = 1
            for fault in self._violations(idle):
                injector.fail(fault)

    def _judged_hosts(self, holders: list[RowDict]) -> set[str]:
        """The reserved hosts whose free room is certain, and that no gang has a claim on."""
        db, now = self._db, self._recent.commits[-1]
        doubtful = {row[end] for row in now.actions for end in ("host", "source")}
        doubtful.update(row["host"] for row in now.vms if row["released"] or row["errand"])
        for gang in now.gangs():
            doubtful.update(each.host or each.reserved for each in db.placeholders(gang))
        return (now.plain_hosts() & {row["reserved"] for row in holders}) - doubtful

    def _idle_on(self, host: str, holders: list[RowDict]) -> Resources:
        """The free room that is kept for the VMs for which it is not enough."""
        db, free, kept = self._db, Counter(self._cloud.hosts[host].resources), Counter[str]()
        free.subtract(db.occupied(host))
        for row in db.rows(VMS):
            if row["host"] == host:
                free.subtract(db.peak(row["id"]))
        for size in (db.size(row["id"]) for row in holders if row["reserved"] == host):
            if any(amount > free[name] for name, amount in size.items()):
                kept.update(size)
        return kept & free

    def _violations(self, idle: dict[str, Resources]) -> Iterator[str]:
        cloud = self._cloud
        for cluster in cloud.clusters:
            hosts = [host for host in cloud.hosts.values() if host.cluster == cluster]
            for name in "cpu", "memory":
                sizes = [host.resources[name] for host in hosts]
                bound = max(*sizes, sum(sizes) * cloud.settings["tuning"].reserve_share)
                if (kept := sum(idle.get(host.id, {}).get(name, 0) for host in hosts)) > bound:
                    yield f"reservations keep {kept:g} {name} idle in {cluster}, over {bound:g}"


@attrs.define(eq=False)
class GatheringChecker:
    """A request with no right to go first stays out of the room that a gang is gathering."""

    _cloud: Cloud
    _db: Database
    _recent: RecentCommits
    _injector: FaultInjector

    def committed(self) -> None:
        recent = self._recent
        if not (recent.planned and self._db.keys(APPLICATIONS)) or self._cloud.settings["headroom"]:
            return
        for gang in self._gathering():
            for deploy in filter(recent.is_first_try, recent.planned):
                if self._yields_to(vm := self._cloud.vms[deploy["vm"]], gang):
                    self._injector.counts["request that starts while a gang gathers"] += 1
                    if self._takes_room_of(vm, deploy["host"], gang):
                        self._injector.fail(
                            f"{vm.id} takes the room that gang {gang} gathers on {deploy['host']}"
                        )

    def _gathering(self) -> Iterator[str]:
        """The gangs that have kept a reservation for each placeholder."""
        commits = self._recent.commits
        for gang, cell in commits[-1].gangs().items():
            if (
                all(each.reserved for each in self._db.placeholders(gang))
                and all(commit.gangs().get(gang) == cell for commit in commits)
                and not self._has_begun(gang)
                and not self._recent.may_hide_a_refusal()
            ):
                yield gang

    def _has_begun(self, gang: str) -> bool:
        placed = (row["id"] for c in self._recent.commits for row in c.vms if row["host"])
        return self._db.progress(gang)["started"] or gang in map(self._cloud.gang_of, placed)

    def _yields_to(self, vm: VM, gang: str) -> bool:
        """Whether a VM has no priority, `ttl`, long wait or guarantee that could put it first."""
        cloud, commits = self._cloud, self._recent.commits
        waited = max(commit.time for commit in commits) - self._db.row(VMS, vm.id)["requested_at"]
        if vm.priority or vm.ttl or waited >= cloud.settings["tuning"].reserve_for:
            return False
        if not self._recent.has_no_rules(vm.id):
            return False
        if vm.application is not None:
            queue = cloud.applications[vm.application].queue
            return not any(each.name == queue and each.guarantee for each in cloud.queues)
        # It is merged in by age, perhaps ahead of a tenant's request that goes before the gang.
        waiting = (row["id"] for c in commits for row in c.vms if row["state"] == "waiting")
        tenants = {cloud.vms[name].application for name in waiting}
        return tenants.union(*(commit.gangs() for commit in commits)) <= {None, gang}

    def _takes_room_of(self, vm: VM, host: str, gang: str) -> bool:
        seats = [each for each in self._db.placeholders(gang) if each.reserved == host]
        sizes = [self._cloud.gang(gang).resources] * len(seats)
        sizes += [each.resources for each in self._recent.staying_on(host)]
        return bool(seats and capacity_violation(self._cloud.hosts[host], vm.resources, sizes))
