"""A snapshot as the rebalancer sees it: the hosts' loads, the movable VMs, and the steps so far.

A step takes effect at once, as if its migrations had ended. Make it inside a trial of the snapshot,
which undoes it. The steps keep capacity, cells, devices and hard rules, so they are always safe to
run one after another.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from vmplan.cluster.columns import Floats, Ints, Mask, preferring
from vmplan.cluster.record import VMRecord, VMState
from vmplan.cluster.resources import SCALE, Shape
from vmplan.cluster.rules.affinity_index import Route
from vmplan.cluster.rules.penalties import penalties
from vmplan.cluster.rules.rule import Moment
from vmplan.cluster.rules.terms import bound_to
from vmplan.errors import InputError
from vmplan.planners.moves.groups import move_group
from vmplan.planners.policy import Veto
from vmplan.planners.rebalance.protection import Protection
from vmplan.planners.rebalance.settings import Rebalancing
from vmplan.planners.scorer import HostScorer

Members = tuple[int, ...]
"""A move group: VMs on one host that move together, by their indexes in `RebalanceModel.vms`."""
_TARGETS_TRIED = 4


class Step(NamedTuple):
    group: Members
    source: int
    target: int
    reason: str
    parts: tuple[Shape, ...]
    """Each member's cells and devices on the target."""
    forced: bool = False
    """Whether the step is made although it leaves a host unprotected."""


class RebalanceModel:
    """Tables are indexed by `[resource, host]`, or by `[resource, movable VM]`."""

    def __init__(
        self,
        scorer: HostScorer,
        cluster: str,
        settings: Rebalancing,
        usage: Mapping[str, Shape],
        *,
        independent: bool,
    ) -> None:
        self.scorer, self.settings = scorer, settings
        self.snapshot = snapshot = scorer.snapshot
        self.hosts = hosts = snapshot.hosts
        self.steps: list[Step] = []
        self.independent = independent
        """If true, a VM moves at most once, and still counts on the host that it leaves."""
        self.budget = math.inf if settings.budget is None else settings.budget
        """How many more migrations are allowed."""
        self.fixed_targets: dict[int, int] = {}
        """VMs that may go to one host only."""
        self.protection: Protection | None = None
        """If set, every step must keep N+1."""
        self.rows: list[int] = np.flatnonzero(hosts.in_cluster(cluster)).tolist()
        self.schedulable: Mask = hosts.in_cluster(cluster) & hosts.schedulable
        self._eligible = self.schedulable & (True if scorer.healthy is None else scorer.healthy)

        residents = [record for row in self.rows for record in snapshot.residents(hosts.ids[row])]
        residents.sort(key=lambda record: record.vm.id)
        movable = [record for record in residents if _may_move(record, scorer, settings.cooldown)]
        self.vms = [record.vm.id for record in movable]
        self._indexes = {vm: index for index, vm in enumerate(self.vms)}
        self._leaders = {v for record in residents for v in record.vm.beside if v in snapshot.vms}
        self.host_of = np.array([hosts.rows[record.host or ""] for record in movable], dtype=int)
        self._origins: list[int] = self.host_of.tolist()
        self.plain = [snapshot.plain(r) and r.vm.cluster in (None, cluster) for r in movable]
        """For each VM, whether the rules allow it on every schedulable host of the cluster."""
        self.tied = np.array([any(bound_to(r.vm, snapshot.affinity)) for r in movable], dtype=bool)
        """For each VM, whether a rule ties it to others. Admission judges ties at a plan's end."""
        self.bound = [hosts.binds(record) for record in movable]
        """For each VM, whether it needs cells or devices."""

        hosts.include({name for record in movable for name, _ in record.shape})
        self._vacated = np.zeros_like(hosts.free_table)
        """The room that independent moves have left behind, which stays out of `free`."""
        self._reserved = hosts.free_table.copy()
        """The room for waiting VMs, which `Snapshot.reservations_held` takes out of `free`."""
        with snapshot.reservations_held():
            self._reserved -= hosts.free_table
        self.size = hosts.tabulate([dict(record.shape) for record in movable])
        self.memory: Floats = np.array([dict(r.shape).get("memory", 0) for r in movable], float)
        """What a migration of each VM has to copy."""
        totals = hosts.capacity_table[:, self.schedulable].sum(axis=1, keepdims=True)
        self.scale = 1 / np.maximum(totals, 1)
        """Makes resources comparable, as shares of the cluster's capacity."""

        self.demand = self.size
        """What counts towards a host's load: each VM's size, or its usage."""
        self.used, self._full = hosts.capacity_table - hosts.free_table, hosts.capacity_table
        if settings.load == "usage":
            self.demand = hosts.tabulate([_usage_of(record, usage) for record in movable])
            extra = hosts.tabulate([_usage_of(record, usage) for record in residents])
            extra -= hosts.tabulate([dict(record.shape) for record in residents])
            np.add.at(self.used.T, [hosts.rows[r.host or ""] for r in residents], extra.T)
            # Usage is a share of the physical resources, without overcommit.
            self._full = hosts.tabulate([host.resources for host in hosts.hosts]) * SCALE
        weights = self._weights(settings.weights, cluster)
        self.share_per_unit: Floats = (weights > 0) / np.maximum(self._full, 1)
        """What a thousandth of a resource adds to a host's load of it. Zero if it has no weight."""
        self.scaled_per_unit = (
            self.share_per_unit * weights / (weights[:, self.rows].max(initial=0) or 1)
        )
        """The same, times the resource's weight as a part of the largest."""
        self.load_per_unit = self.share_per_unit * weights / np.maximum(weights.sum(axis=0), 1e-300)
        """The same, towards the weighted mean of a host's loads."""
        self.load: Floats = (self.used * self.load_per_unit).sum(axis=0)

    @property
    def free(self) -> Floats:
        """The room that a move may count on. An independent move cannot await a departure."""
        return self.hosts.free_table

    @property
    def unallocated(self) -> Floats:
        """The room that no VM has once the steps are done, whether or not it is reserved."""
        return self.hosts.free_table + self._reserved + self._vacated

    def record(self, index: int) -> VMRecord:
        return self.snapshot.vms[self.vms[index]]

    def groups_on(self, row: int) -> list[Members]:
        here = np.flatnonzero(self.host_of == row)
        if not self.tied[here].any():
            return list(zip(here.tolist()))
        groups: list[Members] = []
        seen: set[int] = set()
        for index in here.tolist():
            if index not in seen:
                groups.append(self.move_group(index))
                seen.update(groups[-1])
        return groups

    def move_group(self, index: int) -> Members:
        """A VM, and the movable VMs on its host that hard or soft rules keep with it."""
        if not self.tied[index]:
            return (index,)
        record = self.record(index)
        members = move_group(self.snapshot, record, self._leaders, soft=True)
        here = (member.vm.id for member in members if member.host == record.host)
        return tuple(sorted(self._indexes[vm] for vm in here if vm in self._indexes))

    def total(self, table: Floats, groups: Sequence[Members]) -> Floats:
        """Sum `size` or `demand` over each group, into a table indexed by `[resource, group]`."""
        sums = table.take([group[0] for group in groups], axis=1)
        for column, group in enumerate(groups):
            if len(group) > 1:
                sums[:, column] = table[:, group].sum(axis=1)
        return sums

    def penalties(self, group: Members) -> Floats:
        """For each host, how badly a group would break its rules there."""
        with self._lifted(group) as ruled:
            records = _sharing_limits(ruled) if len(ruled) > 1 else ruled
            checks = (c for record in records for c in self.snapshot.checks(record, Moment.STAY))
            return penalties(checks, self.hosts)

    def feasible(self, group: Members, *, soft: bool = True) -> Mask:
        """The other hosts that the rules and filters allow a group to go to, full or not.

        With `soft`, only those on which the group breaks its soft rules no worse than where it is.
        """
        home, mask = self.host_of.item(group[0]), self._eligible.copy()
        with self._lifted(group) as ruled:
            checks = {record.vm.id: list(self.snapshot.checks(record)) for record in ruled}
        if soft and not all(check.hard for each in checks.values() for check in each):
            penalty = self.penalties(group)
            mask &= penalty <= penalty[home]
        for index in group:
            if self.independent and self._origins[index] != home:
                return np.zeros_like(mask)
            if index in self.fixed_targets:
                mask &= np.arange(len(mask)) == self.fixed_targets[index]
            record = self.record(index)
            if self.bound[index]:
                mask &= self.hosts.takes(record, self.hosts.capacity)
            try:
                mask = self.scorer.feasibility.feasible(record, mask, checks.get(record.vm.id, ()))
            except Veto:
                return np.zeros_like(mask)
        return mask

    def targets(self, group: Members, among: Mask | None = None, *, soft: bool = True) -> Mask:
        """The feasible hosts that have room. `soft` also avoids hosts that failed a member."""
        mask = self._eligible.copy() if among is None else self._eligible & among
        free = self.free
        size = self.size[:, group[0]] if len(group) == 1 else self.size[:, group].sum(axis=1)
        for resource, units in enumerate(size.tolist()):
            if units:
                mask &= free[resource] >= units
        for index in group:
            if self.bound[index]:
                mask &= self.hosts.takes(self.record(index))
        if self.settings.load == "usage":
            demand = self.total(self.demand, [group])
            overloaded = (self.used + demand > self._full) & (demand * self.load_per_unit > 0)
            mask &= ~overloaded.any(axis=0)
        if mask.any():
            mask &= self.feasible(group, soft=soft)
        if soft and (failed := [host for i in group for host in self.record(i).failed_on]):
            return preferring(mask, ~self.hosts.only(failed))
        return mask

    def try_move(self, group: Members, target: int, reason: str) -> bool:
        """Move a group to a host, if that is one of its `targets`."""
        return bool(self.targets(group)[target]) and self.move(group, target, reason)

    def move_to_best(self, group: Members, targets: Mask, scores: Floats, reason: str) -> bool:
        """Move a group to the highest-scoring of some of its `targets` that `move` accepts."""
        scores = np.where(targets, scores, -np.inf)
        for _ in range(_TARGETS_TRIED):
            if scores[best := int(scores.argmax())] == -np.inf:
                break
            if self.move(group, best, reason):
                return True
            scores[best] = -np.inf
        return False

    def move(
        self, group: Members, target: int, reason: str, parts: Sequence[Shape] | None = None
    ) -> bool:
        """Move a group to one of its `targets`, with given cells and devices or else the best.

        The budget may forbid it, or N+1, or that the members are too much for the host together.
        """
        snapshot, source, mark = self.snapshot, self.host_of.item(group[0]), self.snapshot.mark()
        if len(group) > self.budget or (len(group) > 1 and not self._admits_all(group, target)):
            return False
        booked = []
        for position, index in enumerate(group):
            record = self.record(index)
            chosen: Shape = ()
            if self.bound[index]:
                chosen = self.hosts.choose(target, record) if parts is None else parts[position]
                if not self.hosts.fits_on(target, chosen):
                    snapshot.rewind(mark)
                    return False
            self._transfer(index, record, target, chosen)
            booked.append(chosen)
        forced = False
        if (protection := self.protection) is not None:
            forced = not protection.holds()
            if forced:
                if not protection.waived:
                    protection.refuse()
                    snapshot.rewind(mark)
                    return False
                protection.give_up_lost()
            protection.note_step()
        self.steps.append(Step(group, source, target, reason, tuple(booked), forced))
        self.budget -= len(group)
        self._shift_load(group, source, target)
        snapshot.on_undo(self._undo_step)
        return True

    @property
    def refusals(self) -> int:
        """How many moves N+1 has forbidden so far."""
        return 0 if self.protection is None else self.protection.refusals

    @contextlib.contextmanager
    def forcing(self, force: bool = True) -> Iterator[None]:
        """Let moves go ahead although they leave a host unprotected."""
        if self.protection is not None:
            self.protection.waived = force
        try:
            yield
        finally:
            if self.protection is not None:
                self.protection.waived = False

    def used_with(self, host_of: Ints) -> tuple[Floats, Ints]:
        """`used` and each host's number of VMs, if the movable VMs were on the given hosts."""
        used, vms = self.used.copy(), self.hosts.vms.copy()
        for rows, sign in (self.host_of, -1), (host_of, +1):
            np.add.at(used.T, rows, sign * self.demand.T)
            np.add.at(vms, rows, sign)
        return used, vms

    def worse_with(self, host_of: Ints) -> bool:
        """Whether soft rules would be broken worse, if the movable VMs were on the given hosts."""
        change = 0.0
        with self.snapshot.trial():
            for index in np.flatnonzero(host_of != self.host_of).tolist():
                record, target = self.record(index), host_of.item(index)
                checks = self.snapshot.checks(record, Moment.STAY)
                penalty = penalties((check for check in checks if not check.hard), self.hosts)
                change += penalty[target] - penalty[self.host_of[index]]
                self.snapshot.transfer(record, target)
        return bool(change > 0)

    def _transfer(self, index: int, record: VMRecord, target: int, parts: Shape) -> None:
        snapshot, hosts, protection = self.snapshot, self.hosts, self.protection
        vm, source = record.vm.id, self.host_of.item(index)
        if protection is not None and self.independent:
            covered = not self.tied[index] and protection.may_return(record)
            protection.begin(record, target, covered=covered)
        snapshot.transfer(record, target, parts)
        if self.independent:
            hosts.hold(source, record.footprint)
            snapshot.on_undo(hosts.hold, source, record.footprint, -1)
            if vm in snapshot.affinity.terms:
                end = (hosts.ids[target],)
                snapshot.reroute(vm, Route((hosts.ids[source], *end), end, end))
        elif protection is not None:
            protection.survival.moved(vm, source, target)

    def _admits_all(self, group: Members, target: int) -> bool:
        """Members that are each allowed on a host may together exceed a limit on that host."""
        with self._lifted(group) as ruled:
            for record in ruled:
                if self.snapshot.forbids(record, self.hosts.ids[target], Moment.PLAN):
                    return False
                self.snapshot.arrive(record, target)
        return True

    def _undo_step(self) -> None:
        group, source, target, *_ = self.steps.pop()
        self.budget += len(group)
        self._shift_load(group, target, source)

    def _shift_load(self, group: Members, source: int, target: int) -> None:
        for index in group:
            self.host_of[index] = target
            for resource, units in enumerate(self.demand[:, index].tolist()):
                self.used[resource, source] -= units
                self.used[resource, target] += units
            if self.independent:
                origin = self._origins[index]
                self._vacated[:, origin] += self.size[:, index] * (1 if source == origin else -1)
        # Summed anew, so that rounding does not depend on the steps that led here.
        for row in source, target:
            load = 0.0
            for part in (self.used[:, row] * self.load_per_unit[:, row]).tolist():
                load += part
            self.load[row] = load

    def _lifted(self, group: Members) -> contextlib.AbstractContextManager[list[VMRecord]]:
        """The members that have rules, in a context where they do not hold each other back."""
        ruled = [self.record(index) for index in group if not self.plain[index]]
        return self._lifting(ruled) if len(group) > 1 else contextlib.nullcontext(ruled)

    @contextlib.contextmanager
    def _lifting(self, records: list[VMRecord]) -> Iterator[list[VMRecord]]:
        with self.snapshot.trial():
            self.snapshot.lift(records)
            yield records

    def _weights(self, weights: Mapping[str, float] | None, cluster: str) -> Floats:
        """Each resource's weight on each host. Zero where the host lacks it."""
        present = self._full > 0
        table = present * self.hosts.tabulate([weights or {"cpu": 1, "memory": 1}])
        if weights is None:
            table = np.where(table.any(axis=0), table, present)
        elif not table[:, self.rows].any():
            named = ", ".join(name for name, weight in weights.items() if weight)
            raise InputError(f"no host of cluster {cluster} has a resource of the weights: {named}")
        return np.asarray(table)


def _sharing_limits(records: list[VMRecord]) -> Iterator[VMRecord]:
    """VMs that move together, each with what those before it leave of its soft groups' limits."""
    taken: Counter[str] = Counter()
    for record in records:
        groups = [
            attrs.evolve(group, limit=max(1, group.limit - taken[group.name]))
            if group.limit > 1 and not group.hard
            else group
            for group in record.vm.groups
        ]
        taken.update(group.name for group in groups)
        same = groups == list(record.vm.groups)
        yield record if same else record._replace(vm=attrs.evolve(record.vm, groups=groups))


def _may_move(record: VMRecord, scorer: HostScorer, cooldown: float | None) -> bool:
    if cooldown and record.moved_at is not None and scorer.now < record.moved_at + cooldown:
        return False
    return record.may_rebalance and not scorer.feasibility.immobile(record)


def _usage_of(record: VMRecord, usage: Mapping[str, Shape]) -> dict[str, int]:
    """A running VM is taken to use its whole allocation of a resource that is not reported."""
    return {} if record.state is VMState.OFF else dict(record.shape + usage.get(record.vm.id, ()))
