"""Moves for the VMs on drained hosts.

The VMs of all drained hosts are planned together. Four strategies are tried, from the cheapest to
the dearest, until one moves every VM. Otherwise the one that moves the most is taken. A VM that
cannot move stays, and runs on.
"""

from collections.abc import Callable, Iterator

import attrs

from vmplan.cluster.record import VMRecord
from vmplan.plan.action import Cause
from vmplan.planners.moves.groups import MoveGroup, move_group
from vmplan.planners.moves.reshuffle import reshuffle
from vmplan.planners.moves.search import MigrationSearch
from vmplan.planners.moves.shallow import ShallowSearch
from vmplan.planners.proposal import Migration, Proposal, Unmoved, migrate
from vmplan.planners.scorer import HostScorer
from vmplan.values import some

_DEPTH = 2
"""How many levels of bystanders may make way for one VM."""

NO_WAY = "no way was found for it"
"""How the reason begins when a VM stays for the rules alone, and not for the embedder's code."""

_Moves = list[list[Migration]]
"""Each inner list becomes one atomic proposal."""


def drains(scorer: HostScorer, search: MigrationSearch) -> Iterator[Proposal | Unmoved]:
    drain = _Drain(scorer, search)
    for moves in drain.best():
        search.book(moves)
        yield migrate(Cause.DRAIN, moves)
    for record in drain.evacuees:
        if record.vm.id not in scorer.snapshot.busy:
            why = drain.why_unmoved(record)
            if why != record.veto:
                yield Unmoved(record, why)


class _Drain:
    def __init__(self, scorer: HostScorer, search: MigrationSearch) -> None:
        self._snapshot = snapshot = scorer.snapshot
        self._search, self._shallow = search, ShallowSearch(scorer)
        self._by_rules: ShallowSearch | None = None
        """The same pass without the embedder's scorer and filters, if there are any."""
        if search.filtered or not isinstance(scorer.policy, str):
            unfiltered = attrs.evolve(scorer.feasibility, filters=())
            self._by_rules = ShallowSearch(HostScorer(unfiltered, "spread"))
        rows = (snapshot.hosts.rows[host] for host in snapshot.draining)
        residents = (record for row in rows for record in snapshot.on_host(row))
        largest = {r: max(1, column.max(initial=0)) for r, column in snapshot.hosts.usable.items()}
        self.evacuees = sorted(
            (record for record in residents if search.movable([record])),
            key=lambda r: (-max(units / largest.get(name, 1) for name, units in r.shape), r.order),
        )
        """The movable VMs of the drained hosts, largest first."""
        self.wanted = {record.vm.id for record in self.evacuees}
        self._most_moved = 0

    def best(self) -> _Moves:
        strategies: list[Callable[[], _Moves]] = [
            lambda: self._one_by_one(self._by_policy),
            self._all_at_once,
            lambda: self._one_by_one(self._by_any_means),
            self._after_a_reshuffle,
        ]
        best: _Moves = []
        for strategy in strategies:
            self._shallow.forget()
            with self._snapshot.trial():
                found = strategy()
                moved = len(self.wanted & self._snapshot.busy)
            if moved > self._most_moved:
                best, self._most_moved = found, moved
            if self._most_moved == len(self.wanted):
                break
        return best

    def why_unmoved(self, record: VMRecord) -> str:
        """Why a VM stays, for when no single rule says so. It also shows that a cycle has tried."""
        names = [member.vm.id for member in move_group(self._snapshot, record, self.wanted)]
        for name in names:
            if veto := self._search.vetoes.get(name) or self._shallow.vetoes.get(name):
                return veto
        if self._by_rules is not None and self._by_rules.has_a_way(record, self.wanted):
            return "the filters or the scorer reject each way that the rules leave it"
        if len(names) > 1:
            return f"{NO_WAY} and for {some(names[1:])}, which must move with it"
        return NO_WAY

    def _one_by_one(self, move: Callable[[VMRecord], list[Migration] | None]) -> _Moves:
        left = (record for record in self.evacuees if record.vm.id not in self._snapshot.busy)
        return [moves for moves in map(move, left) if moves]

    def _by_policy(self, record: VMRecord) -> list[Migration] | None:
        return self._search.move(record, self.wanted)

    def _by_any_means(self, record: VMRecord) -> list[Migration] | None:
        """Try the shallow search first, since it moves fewer VMs and uses none of the effort."""
        moves = self._shallow.move(record, self.wanted)
        if moves or self._search.effort <= 0:
            return moves
        return self._search.move(record, self.wanted, tight=True, depth=_DEPTH)

    def _all_at_once(self) -> _Moves:
        """Search for hosts for all the groups together, with half of the effort that is left."""
        search = self._search
        if search.effort <= 0:
            return []
        groups = self._groups(lambda members: search.relocate([members]))
        saved = search.effort // 2
        search.effort -= saved
        found = search.relocate(groups, tight=True) or []
        search.effort += saved
        return found + self._one_by_one(lambda r: self._by_policy(r) or self._by_any_means(r))

    def _after_a_reshuffle(self) -> _Moves:
        if self._search.effort <= 0:
            return []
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
