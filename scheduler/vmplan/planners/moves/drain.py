"""Moves for the VMs on drained hosts.

Four strategies are tried, from the cheapest to the dearest, until one moves every VM. Otherwise the
one that moves the most is taken. A VM that cannot move stays, and runs on.
"""

from collections.abc import Callable, Iterator

from vmplan.plan.action import Cause
from vmplan.planners.moves.groups import MoveGroup, move_group
from vmplan.planners.moves.reshuffle import reshuffle
from vmplan.planners.moves.search import MigrationSearch
from vmplan.planners.proposal import Migration, Proposal, Unmoved, migrate
from vmplan.planners.snapshot import Snapshot
from vmplan.values import some

_DEPTH = 2
"""How many levels of bystanders may make way for one VM."""

_Moves = list[list[Migration]]
"""Each inner list becomes one atomic proposal."""


def drains(snapshot: Snapshot, search: MigrationSearch) -> Iterator[Proposal | Unmoved]:
    drain = _Drain(snapshot, search)
    for moves in drain.best():
        for move in moves:
            snapshot.arrive(move.record, snapshot.hosts.rows[move.host])
        yield migrate(Cause.DRAIN, moves)
    for record in drain.evacuees:
        if record.vm.id not in snapshot.busy:
            why = _why_unmoved(search, move_group(snapshot, record, drain.wanted))
            if why != record.veto:
                yield Unmoved(record, why)


class _Drain:
    def __init__(self, snapshot: Snapshot, search: MigrationSearch) -> None:
        self._snapshot, self._search = snapshot, search
        residents = (record for host in snapshot.draining for record in snapshot.residents(host))
        largest = {r: max(1, column.max(initial=0)) for r, column in snapshot.hosts.usable.items()}
        self.evacuees = sorted(
            (record for record in residents if search.movable([record])),
            key=lambda r: (-max(units / largest.get(name, 1) for name, units in r.shape), r.order),
        )
        """Largest first."""
        self.wanted = {record.vm.id for record in self.evacuees}
        self._most_moved = 0

    def best(self) -> _Moves:
        strategies: list[Callable[[], _Moves]] = [
            lambda: self._one_by_one(tight=False, depth=0),
            self._all_at_once,
            lambda: self._one_by_one(tight=True, depth=_DEPTH),
            self._after_a_reshuffle,
        ]
        best: _Moves = []
        for strategy in strategies:
            with self._snapshot.trial():
                found = strategy()
                moved = len(self.wanted & self._snapshot.busy)
            if moved > self._most_moved:
                best, self._most_moved = found, moved
            if self._most_moved == len(self.wanted) or self._search.effort <= 0:
                break
        return best

    def _one_by_one(self, *, tight: bool, depth: int) -> _Moves:
        left = (record for record in self.evacuees if record.vm.id not in self._snapshot.busy)
        found = (self._search.move(r, self.wanted, tight=tight, depth=depth) for r in left)
        return [moves for moves in found if moves]

    def _all_at_once(self) -> _Moves:
        """Search for hosts for all the groups together, with half of the effort that is left."""
        search = self._search
        groups = self._groups(lambda members: search.relocate([members]))
        saved = search.effort // 2
        search.effort -= saved
        found = search.relocate(groups, tight=True) or []
        search.effort += saved
        return found + self._one_by_one(tight=False, depth=_DEPTH)

    def _after_a_reshuffle(self) -> _Moves:
        groups = self._groups(lambda members: all(self._search.prospects(m).any() for m in members))
        if sum(m.vm.id in self.wanted for members in groups for m in members) <= self._most_moved:
            return []
        moves = reshuffle(self._snapshot, self._search, groups)
        return [moves] if moves else []

    def _groups(self, has_a_chance: Callable[[MoveGroup], object]) -> list[MoveGroup]:
        """The evacuees' move groups that pass a test, with no VM in two of them."""
        snapshot, seen = self._snapshot, set[str]()
        found: list[MoveGroup] = []
        for record in self.evacuees:
            if record.vm.id in seen:
                continue
            members = move_group(snapshot, record, self.wanted)
            with snapshot.trial():
                snapshot.lift(members)
                fresh = seen.isdisjoint(member.vm.id for member in members)
                if fresh and self._search.movable(members) and has_a_chance(members):
                    found.append(members)
                    seen.update(member.vm.id for member in members)
        return found


def _why_unmoved(search: MigrationSearch, members: MoveGroup) -> str:
    """Why a VM stays, for when no single rule says so. It also shows that a cycle has tried."""
    names = [member.vm.id for member in members]
    for name in names:
        if name in search.vetoes:
            return search.vetoes[name]
    if len(names) > 1:
        return f"no way was found for it and for {some(names[1:])}, which must move with it"
    return "no way was found for it"
