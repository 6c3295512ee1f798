"""A cluster as the rebalancing search sees it: loads, movable VMs, and steps that can be undone.

A step takes effect at once, as if its migrations had ended. `move` takes only steps that keep
capacity and hard rules, so the list of steps is always safe to run one after another.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Floats, Ints, Mask
from vmplan.cluster.record import VMRecord, VMState
from vmplan.cluster.resources import SCALE, Shape
from vmplan.cluster.rules.affinity_index import Route
from vmplan.cluster.rules.rule import Moment
from vmplan.cluster.rules.terms import bound_to
from vmplan.errors import InputError
from vmplan.planners.moves.groups import move_group
from vmplan.planners.policy import Veto, filtered
from vmplan.planners.rebalance.settings import Rebalancing
from vmplan.planners.scorer import HostScorer, preferring

Unit = tuple[int, ...]
"""VMs on one host that move together, by their positions in `Board.records`."""

_HARD = 10_000
"""How many soft rules a hard one outweighs."""


class Step(NamedTuple):
    unit: Unit
    source: int
    target: int
    reason: str


class RebalanceModel:
    """Tables have a row for each resource, and a column for each host or movable VM."""

    def __init__(
        self,
        scorer: HostScorer,
        cluster: str,
        settings: Rebalancing,
        usage: Mapping[str, Shape],
        *,
        independent: bool,
    ) -> None:
        snapshot, now = scorer.snapshot, scorer.now
        hosts = snapshot.hosts
        self.snapshot, self.steps = snapshot, list[Step]()
        self.independent = independent
        """Whether a VM moves once at most, and holds the host that it leaves against others."""
        self.budget = math.inf if settings.budget is None else settings.budget
        """The migrations that are left."""
        inside = hosts.in_cluster(cluster)
        self.rows: list[int] = np.flatnonzero(inside).tolist()
        self.open: Mask = inside & hosts.schedulable
        self._filters = scorer.feasibility.filters
        self._sound = self.open if scorer.healthy is None else self.open & scorer.healthy
        self._vms = snapshot.vms = dict(snapshot.vms)

        residents = [record for row in self.rows for record in snapshot.residents(hosts.ids[row])]
        residents.sort(key=lambda record: record.vm.id)
        self.records = [
            record
            for record in residents
            if record.may_rebalance
            and not scorer.feasibility.immobile(record)
            and not _cooling(record, settings.cooldown, now)
        ]
        self._leaders = {v for record in residents for v in record.vm.beside if v in snapshot.vms}
        self.positions = {record.vm.id: index for index, record in enumerate(self.records)}
        self.where = self._rows_of(self.records)
        self._homes: list[int] = self.where.tolist()
        self.plain = np.array([snapshot.plain(record) for record in self.records], dtype=np.bool_)
        self.tied = np.array(
            [any(bound_to(r.vm, snapshot.affinity)) for r in self.records], dtype=bool
        )
        """Whether a rule keeps each with others. Admission judges that by where a plan ends."""
        self.aims: dict[int, int] = {}
        """VMs that may go to one host only."""

        # Every resource that a VM asks for, so that one which no host has keeps it in place.
        names = sorted({*hosts.free, *(name for r in self.records for name, _ in r.shape)})
        self._names = names
        self.need = _table(names, [record.shape for record in self.records])
        self.free = self._columns(hosts.free, names)
        self.held = np.zeros_like(self.free)
        """The part of what `free` lacks that is only reserved."""
        self.capacity = self._columns(hosts.capacity, names)
        self._usable = self._columns(hosts.usable, names)

        self.used = self.capacity - self.free
        self.draw, self._full = self.need, self.capacity
        self._by_usage = settings.load == "usage"
        if self._by_usage:
            extra = _drawn(names, residents, usage) - _table(names, [r.shape for r in residents])
            np.add.at(self.used.T, self._rows_of(residents), extra.T)
            self.draw = _drawn(names, self.records, usage)
            # Overcommit promises more than there is; usage is a share of what there is.
            sizes = [[host.resources.get(name, 0) for host in hosts.hosts] for name in names]
            self._full = np.array(sizes, dtype=np.float64).reshape(self.free.shape) * SCALE
        self.per_unit = self._weighed(settings.weights, cluster)
        """What a thousandth of each resource adds to each host's load."""
        self.load: Floats = (self.used * self.per_unit).sum(axis=0)

    @contextlib.contextmanager
    def reservations_held(self) -> Iterator[None]:
        with self.snapshot.reservations_held():
            free = self._columns(self.snapshot.hosts.free, self._names)
            self.held, self.free = self.free - free, free
            yield

    def in_use(self) -> Mask:
        """The hosts that have a VM, a claim or a gang's placeholder."""
        return np.asarray((self.free + self.held < self._usable).any(axis=0))

    def can_be_emptied(self, row: int) -> bool:
        """Whether all its VMs may move, and it has no placeholder or reservation."""
        here = self.where == row
        left = self._usable[:, row] - self.free[:, row] - self.need[:, here].sum(axis=1)
        return bool(np.count_nonzero(here) == self.snapshot.hosts.vms[row] and (left <= 0).all())

    def units(self, row: int) -> list[Unit]:
        """What can leave a host."""
        here = np.flatnonzero(self.where == row)
        if not self.tied[here].any():
            return list(zip(here.tolist()))
        found: list[Unit] = []
        taken: set[int] = set()
        for index in here.tolist():
            if index not in taken:
                found.append(unit := self.move_group(index))
                taken.update(unit)
        return found

    def move_group(self, index: int) -> Unit:
        """A VM, and the movable VMs on its host that rules keep with it."""
        if not self.tied[index]:
            return (index,)
        record = self.records[index]
        members = move_group(self.snapshot, record, self._leaders, soft=True)
        here = (member.vm.id for member in members if member.host == record.host)
        return tuple(sorted(self.positions[vm] for vm in here if vm in self.positions))

    def total(self, table: Floats, units: Sequence[Unit]) -> Floats:
        """A column for each unit."""
        firsts = np.array([unit[0] for unit in units], dtype=np.int64)
        sums = table.take(firsts, axis=1)
        for column, unit in enumerate(units) if self.tied[firsts].any() else ():
            if len(unit) > 1:
                sums[:, column] = table[:, unit].sum(axis=1)
        return sums

    def fits(self, unit: Unit) -> Mask:
        mask = self._sound.copy()
        for free, units in zip(self.free, _amounts(self.need, unit), strict=True):
            if units:
                mask &= free >= units
        for name, units in enumerate(_amounts(self.draw, unit)) if self._by_usage else ():
            if units:
                mask &= (self.used[name] + units <= self._full[name]) | (self.per_unit[name] == 0)
        return mask

    def faults(self, unit: Unit) -> Floats:
        """The weight of the rules that a unit would break on each host."""
        faults = np.zeros(len(self.load))
        with self._lifted(unit) as ruled:
            for record in ruled:
                for check in self.snapshot.checks(record, Moment.STAY):
                    faults += ~check.allows * (_HARD if check.hard else 1)
        return faults

    def lawful(self, unit: Unit, *, soft: bool = True) -> Mask:
        """The other hosts that the rules allow a unit, where it breaks no more soft ones."""
        home = self.where[unit[0]]
        mask = self._sound.copy()
        mask[home] = False
        if self.independent and any(self._homes[index] != home for index in unit):
            return np.zeros_like(mask)
        for index in self.aims.keys() & unit if self.aims else ():
            mask &= np.arange(len(mask)) == self.aims[index]
        if not all(self.plain[index] for index in unit):
            with self._lifted(unit) as ruled:
                checks = [check for record in ruled for check in self.snapshot.checks(record)]
            for check in checks:
                # A leader's soft followers show only here, and not among its faults.
                if check.hard or (soft and check.rule.kind == "beside" and check.allows[home]):
                    mask &= check.allows
            if soft and not all(check.hard for check in checks):
                faults = self.faults(unit)
                mask &= faults <= faults[home]
        for record in (self.records[index] for index in unit):
            if record.vm.cluster is not None:
                mask &= self.snapshot.hosts.in_cluster(record.vm.cluster)
            try:
                mask = filtered(self._filters, record.vm, self.snapshot.hosts, mask)
            except Veto:
                return np.zeros_like(mask)
        return mask

    def options(self, unit: Unit, among: Mask | None = None, *, soft: bool = True) -> Mask:
        """Where a unit can go now. It avoids hosts that have failed it while it has a choice."""
        mask = self.fits(unit)
        if among is not None:
            mask &= among
        if mask.any():
            mask &= self.lawful(unit, soft=soft)
        if soft and (failed := [host for i in unit for host in self.records[i].failed_on]):
            return preferring(mask, ~self.snapshot.hosts.only(failed))
        return mask

    def move(self, unit: Unit, target: int, reason: str) -> bool:
        """Take a unit to one of its `options`, unless the budget or its own members forbid it."""
        if len(unit) > self.budget:
            return False
        if len(unit) > 1:
            # Members that are each welcome may be too many for a group's limit together.
            snapshot = self.snapshot
            with self._lifted(unit) as ruled:
                for record in ruled:
                    if snapshot.forbids(record, snapshot.hosts.ids[target], Moment.PLAN):
                        return False
                    snapshot.arrive(record, target)
        self.apply(Step(unit, self.where.item(unit[0]), target, reason))
        return True

    def send(self, unit: Unit, target: int, reason: str) -> bool:
        """Take a unit to a host, if that is one of its options."""
        return bool(self.options(unit)[target]) and self.move(unit, target, reason)

    def apply(self, step: Step) -> None:
        self._shift(step.unit, step.source, step.target)
        self.steps.append(step)
        self.budget -= len(step.unit)

    def outcome(self, steps: Sequence[Step]) -> tuple[Ints, Floats, Ints]:
        """After some steps: where each VM is, each host's load, and how many VMs it has."""
        where, used, vms = self.where.copy(), self.used.copy(), self.snapshot.hosts.vms.copy()
        for step in steps:
            where[list(step.unit)] = step.target
        for rows, sign in (self.where, -1), (where, +1):
            np.add.at(used.T, rows, sign * self.draw.T)
            np.add.at(vms, rows, sign)
        return where, (used * self.per_unit).sum(axis=0), vms

    def rewind(self, count: int) -> None:
        """Undo all steps but the first `count`."""
        while len(self.steps) > count:
            step = self.steps.pop()
            self._shift(step.unit, step.target, step.source)
            self.budget += len(step.unit)

    def _shift(self, unit: Unit, source: int, target: int) -> None:
        hosts, affinity = self.snapshot.hosts, self.snapshot.affinity
        host = hosts.ids[target]
        for index in unit:
            record = self.records[index]._replace(host=host)
            self.records[index] = self._vms[record.vm.id] = record
            self.where[index] = target
            amounts = zip(self.need[:, index].tolist(), self.draw[:, index].tolist(), strict=True)
            for name, (need, draw) in enumerate(amounts):
                self.free[name, source] += need
                self.free[name, target] -= need
                self.used[name, source] -= draw
                self.used[name, target] += draw
            hosts.take(source, record.shape, -1)
            hosts.take(target, record.shape)
            home, route = self._homes[index], Route((host,), (host,), (host,))
            if self.independent:
                kept = self.need[:, index] * (1 if source == home else -1)
                self.free[:, home] -= kept
                self.held[:, home] += kept
                if source == home:
                    route = route._replace(planned=(hosts.ids[home], host))
            if record.vm.id in affinity.terms:
                affinity.move(record.vm.id, route)
        # From the exact amounts, so that a load does not depend on the steps that led to it.
        for row in source, target:
            load = 0.0
            for part in (self.used[:, row] * self.per_unit[:, row]).tolist():
                load += part
            self.load[row] = load

    def _lifted(self, unit: Unit) -> contextlib.AbstractContextManager[list[VMRecord]]:
        """Those of a unit's VMs that have rules, while they do not hold each other back."""
        ruled = [self.records[index] for index in unit if not self.plain[index]]
        return self._lifting(ruled) if len(unit) > 1 else contextlib.nullcontext(ruled)

    @contextlib.contextmanager
    def _lifting(self, records: list[VMRecord]) -> Iterator[list[VMRecord]]:
        with self.snapshot.trial():
            self.snapshot.lift(records)
            yield records

    def _weighed(self, weights: Mapping[str, float] | None, cluster: str) -> Floats:
        present = self._full > 0
        given = {"cpu": 1, "memory": 1} if weights is None else weights
        table = present * np.array([given.get(name, 0.0) for name in self._names])[:, None]
        if weights is None:
            table = np.where(table.any(axis=0), table, present)
        elif not table[:, self.rows].any():
            named = ", ".join(name for name, weight in weights.items() if weight)
            raise InputError(f"no host of cluster {cluster} has a resource of the weights: {named}")
        totals = table.sum(axis=0)
        return np.asarray(table / np.where(totals, totals, 1) / np.maximum(self._full, 1))

    def _columns(self, columns: Mapping[str, Floats], names: list[str]) -> Floats:
        table = np.zeros((len(names), len(self.open)))
        for row, name in enumerate(names):
            table[row] = columns.get(name, 0)
        return table

    def _rows_of(self, records: Iterable[VMRecord]) -> Ints:
        rows = self.snapshot.hosts.rows
        return np.array([rows[record.host or ""] for record in records], dtype=np.int64)


def _amounts(table: Floats, unit: Unit) -> list[float]:
    column = table[:, unit[0]] if len(unit) == 1 else table[:, unit].sum(axis=1)
    return list(column.tolist())


def _cooling(record: VMRecord, cooldown: float | None, now: float) -> bool:
    return bool(cooldown and record.moved_at is not None and now < record.moved_at + cooldown)


def _table(names: list[str], shapes: Sequence[Shape]) -> Floats:
    amounts = [dict(shape) for shape in shapes]
    cells = [[each.get(name, 0) for each in amounts] for name in names]
    return np.array(cells, dtype=np.float64).reshape(len(names), len(shapes))


def _drawn(names: list[str], records: Sequence[VMRecord], usage: Mapping[str, Shape]) -> Floats:
    """What VMs use. A running VM is taken to use all that it has of a resource not reported."""
    shapes = [() if r.state is VMState.OFF else r.shape + usage.get(r.vm.id, ()) for r in records]
    return _table(names, shapes)
