"""From steps that are safe one after another to moves that are safe in any order they allow.

An arrival is judged as if every earlier arrival had begun and no departure had ended but those that
it follows. Whatever has happened when it is sent, failures included, is no worse than that.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.rule import Moment
from vmplan.planners.rebalance.model import RebalanceModel, Step
from vmplan.planners.rebalance.preview import Move


def shorten(model: RebalanceModel) -> list[Step]:
    """The board's steps, or fewer with the same end. The board is left as it began."""
    found = list(model.steps)
    last = {index: step for step in found for index in step.unit}
    model.rewind(0)
    count = sum(len(step.unit) for step in found)
    if len(last) == count:
        return found
    admissible = _admissible(model, found)
    # A VM leaves its own host for the reason of its first step.
    reasons = {index: step.reason for step in reversed(found) for index in step.unit}
    pending = {
        index: step._replace(reason=reasons[index])
        for index, step in last.items()
        if step.target != model.where[index]
    }
    with _bound_for(model, pending):
        shorter = _straight(model, pending)
        steps = list(model.steps)
        model.rewind(0)
    if shorter and (admissible != found or sum(len(step.unit) for step in steps) < count):
        return steps
    return admissible


def ordered(model: RebalanceModel, steps: list[Step]) -> tuple[list[Step], list[Move]]:
    """The steps that can be admitted, and their moves, each after those that it needs."""
    ends = {index: step for step in steps for index in step.unit}
    order = _Order(model, ends)
    with _bound_for(model, ends):
        kept = [step for step in steps if order.add(step)]
    return kept, order.moves


@contextlib.contextmanager
def _bound_for(model: RebalanceModel, ends: dict[int, Step]) -> Iterator[None]:
    """A trial that judges ties by where the plan leaves the VMs, as admission does."""
    with model.snapshot.trial():
        for index, step in ends.items():
            _bind(model, index, step.target)
        yield


def _bind(model: RebalanceModel, index: int, end: int) -> None:
    if model.tied[index]:
        snapshot = model.snapshot
        route = snapshot.affinity.routes[vm := model.records[index].vm.id]
        snapshot.reroute(vm, route._replace(final=(snapshot.hosts.ids[end],)))


def _admissible(model: RebalanceModel, steps: list[Step]) -> list[Step]:
    """All the steps, or if admission would refuse one, those before a tied VM moves again."""
    moved: set[int] = set()
    for count, step in enumerate(steps):
        if any(index in moved and model.tied[index] for index in step.unit):
            return steps if ordered(model, steps)[0] == steps else steps[:count]
        moved.update(step.unit)
    return steps


def _straight(model: RebalanceModel, pending: dict[int, Step]) -> bool:
    """Take each VM straight to its last host, with one detour for each ring that blocks itself."""
    detoured: set[int] = set()
    while pending:
        count = len(pending)
        for index in list(pending):
            if step := pending.get(index):
                peers = (i for i in model.move_group(index) if i in pending)
                unit = tuple(i for i in peers if pending[i].target == step.target)
                possible = model.options(unit, soft=False)[step.target]
                if possible and model.move(unit, step.target, step.reason):
                    for member in unit:
                        del pending[member]
        if len(pending) == count and not _detour(model, pending, detoured):
            return False
    return True


def _detour(model: RebalanceModel, pending: dict[int, Step], detoured: set[int]) -> bool:
    awaited = {step.target: index for index, step in pending.items()}
    for index in pending:
        if index not in detoured and model.where[index] in awaited and not model.tied[index]:
            refuges = model.options((index,), soft=False)
            third = int(np.where(refuges, model.load, np.inf).argmin())
            heir = model.records[awaited[model.where.item(index)]].vm.id
            if refuges[third] and model.move((index,), third, f"makes room for {heir}"):
                detoured.add(index)
                return True
    return False


class _Order:
    """Books each step's arrivals, and none of its departures."""

    def __init__(self, model: RebalanceModel, ends: dict[int, Step]) -> None:
        self.moves: list[Move] = []
        self._ends = {index: step.target for index, step in ends.items()}
        """Each VM's last host, until it first gets there."""
        self._model = model
        self._free = model.free.copy()
        self._where = model.where.copy()
        self._movers: list[int] = []
        self._last: dict[int, int] = {}
        self._departures: dict[int, list[int]] = defaultdict(list)
        self._members: dict[str, list[int]] = defaultdict(list)
        """The moves of each group's members."""

    def add(self, step: Step) -> bool:
        """False if it cannot be admitted, as when a requirement reads what claims change."""
        model, snapshot = self._model, self._model.snapshot
        if any(self._where[index] != step.source for index in step.unit):
            return False
        if (after := self._for_room(step)) is None:
            return False
        source, host = snapshot.hosts.ids[step.source], snapshot.hosts.ids[step.target]
        records = [model.records[index] for index in step.unit]
        with snapshot.trial() as keep:
            for index, record in zip(step.unit, records, strict=True):
                if (rivals := self._for_rules(record, step.target)) is None:
                    return False
                after.update(rivals)
                snapshot.arrive(record, step.target)
                _bind(model, index, self._ends.get(index, step.target))
            if after and model.independent:
                return False
            keep()
        # Each member waits for all that any needs, so that a failure before them parts none.
        after.update(self._last[index] for index in step.unit if index in self._last)
        for index, record in zip(step.unit, records, strict=True):
            self._last[index] = position = len(self.moves)
            self._movers.append(index)
            self._where[index] = step.target
            if self._ends.get(index) == step.target:
                del self._ends[index]
            self._free[:, step.target] -= model.need[:, index]
            self._departures[step.source].append(position)
            for group in record.vm.groups:
                self._members[group.name].append(position)
            follows = tuple(sorted(after))
            self.moves.append(
                Move(vm=record.vm.id, source=source, host=host, reason=step.reason, after=follows)
            )
        return True

    def _for_room(self, step: Step) -> set[int] | None:
        """Departures from the target that are enough, none of which can be spared."""
        sizes = self._model.need
        need = sizes[:, step.unit].sum(axis=1)
        spare = np.where(need > 0, self._free[:, step.target] - need, np.inf)
        after = set()
        for position in self._departures[step.target]:
            if (spare >= 0).all():
                break
            after.add(position)
            spare += sizes[:, self._movers[position]]
        if (spare < 0).any():
            return None
        for position in sorted(after, reverse=True):
            if ((rest := spare - sizes[:, self._movers[position]]) >= 0).all():
                spare = rest
                after.remove(position)
        return after

    def _for_rules(self, record: VMRecord, target: int) -> list[int] | None:
        """Departures of rivals that are enough, none of which can be spared."""
        snapshot = self._model.snapshot

        def allowed(after: list[int]) -> bool:
            with snapshot.trial():
                for move in (self.moves[position] for position in after):
                    snapshot.reroute(move.vm, snapshot.affinity.routes[move.vm].past(move.source))
                return not snapshot.forbids(record, snapshot.hosts.ids[target], Moment.PLAN)

        if snapshot.plain(record) or allowed([]):
            return []
        near = set(self._departures[target]).union(
            *(self._members[g.name] for g in record.vm.groups)
        )
        after = [p for p in sorted(near) if self.moves[p].vm in snapshot.affinity.terms]
        if not allowed(after):
            return None
        for position in reversed(after):
            if allowed(rest := [other for other in after if other != position]):
                after = rest
        return after
