"""From steps that are safe one after another to moves that are safe in any order they allow.

An arrival is judged as if every earlier arrival had begun and no departure had ended but those that
it follows. Whatever has happened when it is sent, failures included, is no worse than that.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules import Moment
from vmplan.planners.rebalance_board import Board, Step
from vmplan.planners.rebalance_preview import Move


def shorten(board: Board) -> list[Step]:
    """The board's steps, or fewer with the same end. The board is left as it began."""
    found = list(board.steps)
    last = {index: step for step in found for index in step.unit}
    board.rewind(0)
    count = sum(len(step.unit) for step in found)
    if len(last) == count:
        return found
    admissible = _admissible(board, found)
    # A VM leaves its own host for the reason of its first step.
    reasons = {index: step.reason for step in reversed(found) for index in step.unit}
    pending = {
        index: step._replace(reason=reasons[index])
        for index, step in last.items()
        if step.target != board.where[index]
    }
    with _bound_for(board, pending):
        shorter = _straight(board, pending)
        steps = list(board.steps)
        board.rewind(0)
    if shorter and (admissible != found or sum(len(step.unit) for step in steps) < count):
        return steps
    return admissible


def ordered(board: Board, steps: list[Step]) -> tuple[list[Step], list[Move]]:
    """The steps that can be admitted, and their moves, each after those that it needs."""
    ends = {index: step for step in steps for index in step.unit}
    order = _Order(board, ends)
    with _bound_for(board, ends):
        kept = [step for step in steps if order.add(step)]
    return kept, order.moves


@contextlib.contextmanager
def _bound_for(board: Board, ends: dict[int, Step]) -> Iterator[None]:
    """A trial that judges ties by where the plan leaves the VMs, as admission does."""
    with board.view.trial():
        for index, step in ends.items():
            _bind(board, index, step.target)
        yield


def _bind(board: Board, index: int, end: int) -> None:
    if board.tied[index]:
        view = board.view
        route = view.census.routes[vm := board.records[index].vm.id]
        view.reroute(vm, route._replace(final=(view.hosts.ids[end],)))


def _admissible(board: Board, steps: list[Step]) -> list[Step]:
    """All the steps, or if admission would refuse one, those before a tied VM moves again."""
    moved: set[int] = set()
    for count, step in enumerate(steps):
        if any(index in moved and board.tied[index] for index in step.unit):
            return steps if ordered(board, steps)[0] == steps else steps[:count]
        moved.update(step.unit)
    return steps


def _straight(board: Board, pending: dict[int, Step]) -> bool:
    """Take each VM straight to its last host, with one detour for each ring that blocks itself."""
    detoured: set[int] = set()
    while pending:
        count = len(pending)
        for index in list(pending):
            if step := pending.get(index):
                peers = (i for i in board.convoy(index) if i in pending)
                unit = tuple(i for i in peers if pending[i].target == step.target)
                possible = board.options(unit, soft=False)[step.target]
                if possible and board.move(unit, step.target, step.reason):
                    for member in unit:
                        del pending[member]
        if len(pending) == count and not _detour(board, pending, detoured):
            return False
    return True


def _detour(board: Board, pending: dict[int, Step], detoured: set[int]) -> bool:
    awaited = {step.target: index for index, step in pending.items()}
    for index in pending:
        if index not in detoured and board.where[index] in awaited and not board.tied[index]:
            refuges = board.options((index,), soft=False)
            third = int(np.where(refuges, board.load, np.inf).argmin())
            heir = board.records[awaited[board.where.item(index)]].vm.id
            if refuges[third] and board.move((index,), third, f"makes room for {heir}"):
                detoured.add(index)
                return True
    return False


class _Order:
    """Books each step's arrivals, and none of its departures."""

    def __init__(self, board: Board, ends: dict[int, Step]) -> None:
        self.moves: list[Move] = []
        self._ends = {index: step.target for index, step in ends.items()}
        """Each VM's last host, until it first gets there."""
        self._board = board
        self._free = board.free.copy()
        self._where = board.where.copy()
        self._movers: list[int] = []
        self._last: dict[int, int] = {}
        self._departures: dict[int, list[int]] = defaultdict(list)
        self._members: dict[str, list[int]] = defaultdict(list)
        """The moves of each group's members."""

    def add(self, step: Step) -> bool:
        """False if it cannot be admitted, as when a requirement reads what claims change."""
        board, view = self._board, self._board.view
        if any(self._where[index] != step.source for index in step.unit):
            return False
        if (after := self._for_room(step)) is None:
            return False
        source, host = view.hosts.ids[step.source], view.hosts.ids[step.target]
        records = [board.records[index] for index in step.unit]
        with view.trial() as keep:
            for index, record in zip(step.unit, records, strict=True):
                if (rivals := self._for_rules(record, step.target)) is None:
                    return False
                after.update(rivals)
                view.arrive(record, step.target)
                _bind(board, index, self._ends.get(index, step.target))
            if after and board.independent:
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
            self._free[:, step.target] -= board.need[:, index]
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
        sizes = self._board.need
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
        view = self._board.view

        def allowed(after: list[int]) -> bool:
            with view.trial():
                for move in (self.moves[position] for position in after):
                    view.reroute(move.vm, view.census.routes[move.vm].past(move.source))
                return not view.forbids(record, view.hosts.ids[target], Moment.PLAN)

        if view.plain(record) or allowed([]):
            return []
        near = set(self._departures[target]).union(
            *(self._members[g.name] for g in record.vm.groups)
        )
        after = [p for p in sorted(near) if self.moves[p].vm in view.census.tags]
        if not allowed(after):
            return None
        for position in reversed(after):
            if allowed(rest := [other for other in after if other != position]):
                after = rest
        return after
