"""Turns steps that are safe one after another into moves with dependencies, to run in parallel.

An arrival is judged as if every earlier arrival had begun, and no departure had ended except those
that it depends on. Whatever has happened when it is sent, failures included, is no worse than that.
"""

from collections import defaultdict

import numpy as np

from vmplan.cluster.columns import Ints
from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.rule import Moment
from vmplan.planners.rebalance.model import RebalanceModel, Step
from vmplan.planners.rebalance.preview import Move


def shorten(model: RebalanceModel, found: list[Step]) -> list[Step]:
    """The steps that the search found, or fewer that leave every VM on the same host."""
    last = {index: step for step in found for index in step.group}
    if len(last) == _migrations(found):
        return found
    admissible = _admissible(model, found)
    # A move that stands for several steps gives the reason of the first.
    reasons = {index: step.reason for step in reversed(found) for index in step.group}
    pending = {
        index: step._replace(reason=reasons[index])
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


def ordered(model: RebalanceModel, steps: list[Step]) -> tuple[Ints, list[Move]]:
    """Where the VMs end up after the steps that can be admitted, and those steps as moves."""
    ends = {index: step.target for step in steps for index in step.group}
    order = _Order(model, ends)
    with model.snapshot.trial():
        _set_final_hosts(model, ends)
        for step in steps:
            order.add(step)
    return order.host_of, order.moves


def admitted_prefix(model: RebalanceModel, steps: list[Step]) -> list[Step]:
    """The steps before the first that admission would refuse."""
    while True:
        admitted = [(move.vm, move.host) for move in ordered(model, steps)[1]]
        if len(admitted) == _migrations(steps):
            return steps
        moves = iter(admitted)
        for count, step in enumerate(steps):
            host = model.hosts.ids[step.target]
            if any(next(moves, None) != (model.vms[index], host) for index in step.group):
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
            return steps if len(ordered(model, steps)[1]) == _migrations(steps) else steps[:count]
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
                if model.try_move(group, step.target, step.reason, soft=False):
                    for member in group:
                        del pending[member]
        if len(pending) == count and not _detour(model, pending, detoured):
            return False
    return True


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
        self.moves: list[Move] = []
        self._ends = ends.copy()
        """Each VM's last host, until it first gets there."""
        self._model = model
        self.host_of = model.host_of.copy()
        self._last: dict[int, int] = {}
        """The position in `moves` of each VM's latest move."""
        self._departures: dict[int, dict[int, int]] = defaultdict(dict)
        """For each host, the positions of the moves that leave it, and their VMs."""
        self._members: dict[str, list[int]] = defaultdict(list)
        """For each name in `VM.groups`, the positions of its members' moves."""

    def add(self, step: Step) -> None:
        """Skips a step that admission would refuse, as when earlier claims lower `FREE_CPU`."""
        model, snapshot = self._model, self._model.snapshot
        after = self._await_room(step)
        if after is None or any(self.host_of[index] != step.source for index in step.group):
            return
        source, host = model.hosts.ids[step.source], model.hosts.ids[step.target]
        records = [model.record(index) for index in step.group]
        with snapshot.trial() as keep:
            for index, record in zip(step.group, records, strict=True):
                rivals = [] if model.plain[index] else self._await_rivals(record, step.target)
                if rivals is None:
                    return
                after.update(rivals)
                snapshot.arrive(record, step.target)
                _set_final_hosts(model, {index: self._ends.get(index, step.target)})
            if after and model.independent:
                return
            keep()
        # All members have the same dependencies, so that an earlier failure cannot split them.
        after.update(self._last[index] for index in step.group if index in self._last)
        for index, record in zip(step.group, records, strict=True):
            self._last[index] = position = len(self.moves)
            self.host_of[index] = step.target
            if self._ends.get(index) == step.target:
                del self._ends[index]
            self._departures[step.source][position] = index
            for group in record.vm.groups:
                self._members[group.name].append(position)
            follows = tuple(sorted(after))
            self.moves.append(
                Move(vm=record.vm.id, source=source, host=host, reason=step.reason, after=follows)
            )

    def _await_room(self, step: Step) -> set[int] | None:
        """A minimal set of departures that makes room on the target. None if there is none."""
        sizes, departures = self._model.size, self._departures[step.target]
        size = sizes[:, step.group].sum(axis=1)
        spare = np.where(size > 0, self._model.hosts.free_table[:, step.target] - size, np.inf)
        after = set()
        for position, index in departures.items():
            if (spare >= 0).all():
                break
            after.add(position)
            spare += sizes[:, index]
        if (spare < 0).any():
            return None
        for position in sorted(after, reverse=True):
            if ((rest := spare - sizes[:, departures[position]]) >= 0).all():
                spare = rest
                after.remove(position)
        return after

    def _await_rivals(self, record: VMRecord, target: int) -> list[int] | None:
        """A minimal set of rivals' departures that satisfies the rules. None if there is none."""
        snapshot = self._model.snapshot

        def allowed(after: list[int]) -> bool:
            with snapshot.trial():
                for move in (self.moves[position] for position in after):
                    snapshot.reroute(move.vm, snapshot.affinity.routes[move.vm].past(move.source))
                return not snapshot.forbids(record, snapshot.hosts.ids[target], Moment.PLAN)

        if allowed([]):
            return []
        near = set(self._departures[target])
        for group in record.vm.groups:
            near.update(self._members[group.name])
        after = [p for p in sorted(near) if self.moves[p].vm in snapshot.affinity.terms]
        if not allowed(after):
            return None
        for position in reversed(after):
            if allowed(rest := [other for other in after if other != position]):
                after = rest
        return after
