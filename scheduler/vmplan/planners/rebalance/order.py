"""Turns steps that are safe one after another into moves with dependencies, to run in parallel.

An arrival is judged as if every earlier arrival had begun, and no departure had ended except those
that it depends on. Whatever has happened when it is sent, failures included, is no worse than that.
"""

from collections import defaultdict

import numpy as np

from vmplan.cluster.columns import Ints
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape, total
from vmplan.cluster.rules.rule import Moment
from vmplan.planners.rebalance.model import Members, RebalanceModel, Step
from vmplan.planners.rebalance.stages import Leg, staged


def shorten(model: RebalanceModel, found: list[Step]) -> list[Step]:
    """The steps that the search found, or fewer that leave every VM on the same host."""
    last = {index: step for step in found for index in step.group}
    if len(last) == _migrations(found):
        return found
    admissible = _admissible(model, found)
    # A move that stands for several steps gives the reason of the first.
    reasons = {index: step.reason for step in reversed(found) for index in step.group}
    forced = {index for step in found if step.forced for index in step.group}
    pending = {
        index: step._replace(reason=reasons[index], forced=index in forced)
        for index, step in last.items()
        if step.target != model.host_of[index]
    }
    with model.snapshot.trial():
        _set_final_hosts(model, {index: step.target for index, step in pending.items()})
        complete = _move_directly(model, pending)
        steps = model.steps.copy()
    if complete and (admissible != found or _migrations(steps) < _migrations(found)):
        return steps
    return admissible


def ordered(model: RebalanceModel, steps: list[Step]) -> list[Leg]:
    """The steps that can be admitted, as one leg for each migration."""
    ends = {index: step.target for step in steps for index in step.group}
    order = _Order(model, ends)
    with model.snapshot.trial():
        _set_final_hosts(model, ends)
        for step in steps:
            order.add(step)
    if model.protection is None or model.independent:
        return order.legs
    return staged(model, model.protection, order.legs)


def hosts_after(model: RebalanceModel, legs: list[Leg]) -> Ints:
    """Where the movable VMs end up."""
    host_of = model.host_of.copy()
    for leg in legs:
        host_of[leg.member] = leg.step.target
    return host_of


def admitted_prefix(model: RebalanceModel, steps: list[Step]) -> list[Step]:
    """The steps before the first that admission would refuse."""
    while True:
        admitted = [(leg.member, leg.step.target) for leg in ordered(model, steps)]
        if len(admitted) == _migrations(steps):
            return steps
        moves = iter(admitted)
        for count, step in enumerate(steps):
            if any(next(moves, None) != (index, step.target) for index in step.group):
                steps = steps[:count]
                break


def _set_final_hosts(model: RebalanceModel, ends: dict[int, int]) -> None:
    """Have the rules judge ties by where the plan leaves the VMs, as admission does."""
    for index, end in ends.items():
        if model.tied[index]:
            route = model.snapshot.affinity.routes[model.vms[index]]
            model.snapshot.reroute(model.vms[index], route._replace(final=(model.hosts.ids[end],)))


def _migrations(steps: list[Step]) -> int:
    return sum(len(step.group) for step in steps)


def _admissible(model: RebalanceModel, steps: list[Step]) -> list[Step]:
    """All the steps, or if admission would refuse one, those before a tied VM moves again."""
    moved: set[int] = set()
    for count, step in enumerate(steps):
        if any(index in moved and model.tied[index] for index in step.group):
            return steps if len(ordered(model, steps)) == _migrations(steps) else steps[:count]
        moved.update(step.group)
    return steps


def _move_directly(model: RebalanceModel, pending: dict[int, Step]) -> bool:
    """Take each VM straight to its last host, with one detour for each cycle of blocked moves."""
    detoured: set[int] = set()
    while pending:
        count = len(pending)
        for index in list(pending):
            if step := pending.get(index):
                peers = (i for i in model.move_group(index) if i in pending)
                group = tuple(i for i in peers if pending[i].target == step.target)
                if _move_pending(model, group, [pending[member] for member in group]):
                    for member in group:
                        del pending[member]
        if len(pending) == count and not _detour(model, pending, detoured):
            return False
    return True


def _move_pending(model: RebalanceModel, group: Members, steps: list[Step]) -> bool:
    """Move VMs to the host, the cells and the devices that each one's last step gave it."""
    parts = [step.parts[step.group.index(i)] for i, step in zip(group, steps, strict=True)]
    target, reason = steps[0].target, steps[0].reason
    with model.forcing(any(step.forced for step in steps)):
        if not model.targets(group, soft=False)[target]:
            return False
        return model.move(group, target, reason, parts)


def _detour(model: RebalanceModel, pending: dict[int, Step], detoured: set[int]) -> bool:
    """Move one VM off a host that another is waiting for, to the least loaded host with room."""
    awaited = {step.target: index for index, step in pending.items()}
    for index in pending:
        home = model.host_of.item(index)
        if index not in detoured and home in awaited and not model.tied[index]:
            why = f"makes room for {model.vms[awaited[home]]}"
            if model.move_to_best((index,), model.targets((index,), soft=False), -model.load, why):
                detoured.add(index)
                return True
    return False


class _Order:
    """Finds each step's dependencies. It books arrivals in the snapshot, but no departures."""

    def __init__(self, model: RebalanceModel, ends: dict[int, int]) -> None:
        self.legs: list[Leg] = []
        self._ends = ends.copy()
        """Each VM's last host, until it first gets there."""
        self._model = model
        self._parts: dict[tuple[int, int], Shape] = {}
        """By VM and host. A plan gives a VM only one allocation on each host."""
        self._last: dict[int, int] = {}
        """The position in `legs` of each VM's latest move."""
        self._departures: dict[int, list[int]] = defaultdict(list)
        """For each host, the positions of the moves that leave it."""
        self._members: dict[str, list[int]] = defaultdict(list)
        """For each name in `VM.groups`, the positions of its members' moves."""

    def add(self, step: Step) -> None:
        """Skips a step that admission would refuse, as when earlier claims lower `FREE_CPU`."""
        model, snapshot = self._model, self._model.snapshot
        records = [self._record(index) for index in step.group]
        members = list(zip(step.group, records, step.parts, strict=True))
        for index, record, parts in members:
            if record.host != model.hosts.ids[step.source]:
                return
            if self._parts.get((index, step.target), parts) != parts:
                return
        after = self._await_room(step.target, total(r.shape + parts for _, r, parts in members))
        if after is None:
            return
        with snapshot.trial() as keep:
            for index, _, parts in members:
                record = model.record(index)
                rivals = [] if model.plain[index] else self._await_rivals(record, step.target)
                if rivals is None:
                    return
                after.update(rivals)
                snapshot.arrive(record, step.target, parts)
                _set_final_hosts(model, {index: self._ends.get(index, step.target)})
            if after and model.independent:
                return
            keep()
        # All members have the same dependencies, so that an earlier failure cannot split them.
        after.update(self._last[index] for index in step.group if index in self._last)
        for index, record, parts in members:
            self._last[index] = position = len(self.legs)
            self._parts[index, step.target] = parts
            if self._ends.get(index) == step.target:
                del self._ends[index]
            self._departures[step.source].append(position)
            for group in record.vm.groups:
                self._members[group.name].append(position)
            self.legs.append(Leg(step, index, record, parts, frozenset(after)))

    def _record(self, index: int) -> VMRecord:
        """A VM as its moves so far leave it."""
        if index not in self._last:
            return self._model.record(index)
        leg = self.legs[self._last[index]]
        return leg.record._replace(host=self._model.hosts.ids[leg.step.target], parts=leg.parts)

    def _await_room(self, target: int, footprint: Shape) -> set[int] | None:
        """A minimal set of departures that makes room on the target. None if there is none."""
        free = self._model.hosts.free
        lack = {name: units - free[name].item(target) for name, units in footprint}
        if not (lack := {name: units for name, units in lack.items() if units > 0}):
            return set()
        spare, freed = -np.array(list(lack.values())), {}
        for position in self._departures[target]:
            if (spare >= 0).all():
                break
            held = dict(self.legs[position].record.footprint)
            freed[position] = [held.get(name, 0) for name in lack]
            spare += freed[position]
        if (spare < 0).any():
            return None
        for position in sorted(freed, reverse=True):
            if ((rest := spare - freed[position]) >= 0).all():
                spare = rest
                del freed[position]
        return set(freed)

    def _await_rivals(self, record: VMRecord, target: int) -> list[int] | None:
        """A minimal set of rivals' departures that satisfies the rules. None if there is none."""
        snapshot = self._model.snapshot

        def allowed(after: list[int]) -> bool:
            with snapshot.trial():
                for rival in (self.legs[position].record for position in after):
                    vm = rival.vm.id
                    snapshot.reroute(vm, snapshot.affinity.routes[vm].past(rival.host or ""))
                return not snapshot.forbids(record, snapshot.hosts.ids[target], Moment.PLAN)

        if allowed([]):
            return []
        near = set(self._departures[target])
        for group in record.vm.groups:
            near.update(self._members[group.name])
        after = [p for p in sorted(near) if self.legs[p].record.vm.id in snapshot.affinity.terms]
        if not allowed(after):
            return None
        for position in reversed(after):
            if allowed(rest := [other for other in after if other != position]):
                after = rest
        return after
