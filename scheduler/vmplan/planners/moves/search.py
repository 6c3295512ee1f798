"""The search for migrations behind drains, Replaces, repairs and preemption.

A call that finds a way books it in the snapshot. A call that finds none leaves the snapshot as it
was. The search backtracks only while its `effort` lasts, so a cycle's time is bounded.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Mask
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape, total
from vmplan.cluster.rules.affinity import Beside, KeepTogether
from vmplan.cluster.rules.anti_affinity import Replaces
from vmplan.cluster.rules.rule import Check, EasedBy, Moment
from vmplan.cluster.rules.terms import MATCHED
from vmplan.planners.backtracking import backtrack
from vmplan.planners.moves.groups import MoveGroup, move_group, moved_by_a_drain, tied_vms
from vmplan.planners.policy import Veto
from vmplan.planners.proposal import Migration
from vmplan.planners.scorer import HostScorer
from vmplan.values import remark

EFFORT = 5_000
"""How many steps one cycle's searches may take."""
_LEAST_BACKTRACKS = 50
"""How often one search may backtrack even after the effort is used up."""
_HOSTS_TO_CLEAR = 8
"""On how many hosts a search tries to make room for one VM."""
_MOST_BYSTANDERS = 16
"""How many VMs may be moved off one host to make room there."""
_MOST_UNITED = 32
"""The largest set of VMs that `unite` brings onto one host."""
_TIES_PER_STEP = 200
"""Checking a VM against this many VMs of its affinity terms costs one step."""


class _Obstacle(NamedTuple):
    """A rule and the rival that it blames, or else the room that is lacking."""

    check: Check | None
    rival: str | None
    lack: dict[str, float]
    parts: Shape
    """The cells and devices that are counted in `lack`."""


class MigrationSearch:
    def __init__(self, scorer: HostScorer, effort: int = EFFORT) -> None:
        self._scorer = scorer
        self._snapshot = scorer.snapshot
        self._feasibility = scorer.feasibility
        self.effort = effort if scorer.snapshot.work.may_search else 0
        """How many more steps the search for difficult moves may take in this cycle."""
        self.filtered = bool(scorer.feasibility.filters)
        """Whether the embedder's filters may treat VMs differently that the rules treat alike."""
        self.vetoes: dict[str, str] = {}
        """Why the embedder's code left some VMs no host."""
        self._seen_to_unite: set[str] = set()
        """The placed VMs whose set `unite` has looked at in this cycle."""

    def movable(self, members: MoveGroup) -> bool:
        return not any(map(self._feasibility.immobile, members))

    def book(self, moves: Iterable[Migration]) -> None:
        """Book moves that were found in a trial."""
        for move in moves:
            self._snapshot.arrive(move.record, self._snapshot.hosts.rows[move.host], move.parts)

    def targets(self, record: VMRecord) -> tuple[Mask, list[Check]]:
        """The hosts that a VM may move to now, and its rules."""
        self._spend_effort_on(record)
        checks = self._feasibility.checks(record)
        return self._feasible(record, self._snapshot.hosts.takes(record), checks), checks

    def prospects(self, record: VMRecord) -> Mask:
        """The hosts that a VM may move to once other VMs have left them."""
        hosts = self._snapshot.hosts
        firm = [c for c in self._feasibility.checks(record) if c.eased_by is not EasedBy.DEPARTURE]
        return self._feasible(record, hosts.takes(record, hosts.usable), firm)

    def move(
        self, record: VMRecord, wanted: Collection[str] = (), *, tight: bool = False, depth: int = 0
    ) -> list[Migration] | None:
        """Move a VM with its group. With `depth`, that many levels of bystanders may make way."""
        snapshot = self._snapshot
        if not self.movable([record]):  # Such as a VM that this cycle has only just placed.
            return None
        alone = move_group(snapshot, record)
        tried: list[MoveGroup] = []
        for members in (
            move_group(snapshot, record, wanted),
            move_group(snapshot, record, wanted, wide=True),
            alone,
        ):
            if members not in tried and self.movable(members):
                tried.append(members)
                if found := self.relocate([members], tight=tight):
                    return found[0]
        return self._displace(record, depth) if depth and len(alone) == 1 else None

    def unite(self, record: VMRecord) -> list[Migration] | None:
        """Move the VMs that must be with a VM to another host, which also has room for that one.

        A VM that waits is the last of the moves that are returned.
        """
        snapshot = self._snapshot
        if record.vm.id in self._seen_to_unite or self.effort <= 0:
            return None
        tied = tied_vms(snapshot, record, same_host=True)
        members = list(itertools.islice(tied, _MOST_UNITED + 1))
        if len(members) > _MOST_UNITED:
            return None
        if record.host is not None:
            self._seen_to_unite.update(member.vm.id for member in members if member.host)
        placed = [member for member in members if member.host is not None]
        if len(members) < 2 or not placed or not self.movable(placed):
            return None
        self.effort -= len(members)
        found = self.relocate([placed if record.host else [*placed, record]], one_host=True)
        return found[0] if found else None

    def relocate(
        self,
        groups: Sequence[MoveGroup],
        *,
        tight: bool = False,
        among: Mask | None = None,
        one_host: bool = False,
    ) -> list[list[Migration]] | None:
        """A host for every VM of some move groups, or None.

        `tight` takes the host with the least room to spare, in place of the policy's choice.
        `among` limits the hosts. `one_host` sends all to the same one, which the rules alone do
        not: they bind no leader to a follower that is elsewhere already.
        """
        snapshot = self._snapshot
        # A VM whose move has failed goes first. If it fails again, no other has moved in vain.
        groups = [sorted(each, key=lambda r: not (r.failed_on and r.host)) for each in groups]
        queue = [(member, members) for members in groups for member in members]
        alike = not self.filtered and all(snapshot.plain(member) for member, _ in queue)
        floor = min(0, self.effort - _LEAST_BACKTRACKS)

        def options(rows: Sequence[int]) -> Iterator[int]:
            hosts = snapshot.hosts
            allowed = hosts.only([hosts.ids[rows[0]]]) if one_host and rows else among
            return self._options(*queue[len(rows)], tight, alike, allowed)

        def may_retreat() -> bool:
            self.effort -= 1
            return self.effort >= floor

        with snapshot.trial() as keep:
            snapshot.lift(records := [member for member, _ in queue])
            if (way := backtrack(snapshot, records, options, may_retreat)) is None:
                return None
            keep()
        found: list[list[Migration]] = []
        for (member, members), row, parts in zip(queue, way.rows, way.parts, strict=True):
            host = snapshot.hosts.ids[row]
            if member is members[0]:
                found.append([Migration(member, host, (), parts)])
            else:  # It follows the first, so that a failure of that one leaves the group together.
                found[-1].append(Migration(member, host, (members[0].vm.id,), parts))
        return found

    def make_way(self, record: VMRecord, row: int, depth: int = 0) -> list[Migration] | None:
        """Claim a host for a VM, and move away the VMs there that it replaces.

        With `depth`, also move its other rivals, and then bystanders until there is room.
        """
        snapshot = self._snapshot
        moves: list[Migration] = []
        with snapshot.trial() as keep:
            # Which cells and devices it gets depends on who leaves, so they are chosen last.
            start = snapshot.mark()
            snapshot.arrive(record, row, ())
            while True:
                check, rival, lack, parts = self._obstacle(record, row, moves)
                if check is None and not lack:
                    snapshot.rewind(start)
                    snapshot.arrive(record, row, parts)
                    self.book(moves)
                    keep()
                    return moves
                replaced = check is not None and isinstance(check.rule, Replaces)
                if not replaced and (not depth or len(moves) >= _MOST_BYSTANDERS):
                    return None
                for other in [snapshot.vms[rival]] if rival else self._bystanders(row, lack):
                    if depth:
                        self.effort -= 1
                    if more := self._move_aside(other, record, row, depth):
                        moves += more
                        break
                else:
                    return None

    def _spend_effort_on(self, record: VMRecord) -> None:
        """Charge extra effort for a VM whose affinity terms match many VMs: it is slow to check."""
        affinity, vm = self._snapshot.affinity, record.vm
        named = [(MATCHED, pattern) for pattern in (*vm.conflicts, *vm.replaces)]
        terms = [term for term in affinity.terms.get(vm.id, ()) if term[0] != MATCHED] + named
        self.effort -= sum(len(affinity.members(term)) for term in terms) // _TIES_PER_STEP

    def _move_aside(
        self, other: VMRecord, record: VMRecord, row: int, depth: int
    ) -> list[Migration] | None:
        """Move `other` out of the way of `record`, unless `record` has to be with it."""
        snapshot = self._snapshot
        with snapshot.trial() as keep:
            moves = self.move(other, tight=bool(depth), depth=max(0, depth - 1))
            if not moves:
                return None
            for check, _ in snapshot.broken(record, snapshot.hosts.ids[row], Moment.PLAN):
                if check.hard and isinstance(check.rule, (Beside, KeepTogether)):
                    return None
            keep()
        return moves

    def _obstacle(self, record: VMRecord, row: int, moves: list[Migration]) -> _Obstacle:
        """What keeps a VM from the host that it has claimed, once some moves are done."""
        snapshot = self._snapshot
        self._spend_effort_on(record)
        with snapshot.trial():
            for move in moves:
                snapshot.depart(move.record)
            for check, blame in snapshot.broken(record, snapshot.hosts.ids[row], Moment.PLAN):
                if check.hard and check.eased_by is EasedBy.DEPARTURE:
                    return _Obstacle(check, blame.rival, {}, ())
            parts, free = self._parts_to_clear(record, row), snapshot.hosts.free
            lack = {name: -free[name].item(row) for name, _ in record.shape}
            lack |= {name: units - free[name].item(row) for name, units in parts}
        return _Obstacle(None, None, {name: n for name, n in lack.items() if n > 0}, parts)

    def _parts_to_clear(self, record: VMRecord, row: int) -> Shape:
        """The parts that are nearest to having room, of those whose VMs could move away."""
        snapshot, hosts = self._snapshot, self._snapshot.hosts
        if not hosts.binds(record):
            return ()
        residents = snapshot.residents(hosts.ids[row])
        held = dict(total(other.parts for other in residents if self.movable([other])))

        def free(part: str) -> float:
            return hosts.free[part].item(row)

        def cleared(part: str) -> float:
            return free(part) + held.get(part, 0)

        return hosts.parts.layouts[row].choose(record.need, cleared, free)

    def _bystanders(self, row: int, lack: dict[str, float]) -> Iterator[VMRecord]:
        """A host's VMs: first the smallest that frees enough, then those that free the most."""

        def order(record: VMRecord) -> tuple[float, bool, float]:
            shares = [dict(record.footprint).get(name, 0) / units for name, units in lack.items()]
            return -sum(min(1, share) for share in shares), moved_by_a_drain(record), sum(shares)

        snapshot = self._snapshot
        for record in sorted(snapshot.residents(snapshot.hosts.ids[row]), key=order):
            if self.effort > 0 and order(record)[0]:
                yield record

    def _displace(self, record: VMRecord, depth: int) -> list[Migration] | None:
        """Move a VM to one of the hosts nearest to having room, after moving others off it."""
        hosts = self._snapshot.hosts
        mask = self.prospects(record)
        if not mask.any() or any(
            np.maximum(hosts.free[name], 0)[hosts.schedulable].sum() < units
            for name, units in record.shape
        ):
            return None
        rows = np.flatnonzero(mask)
        nearest = rows[np.argsort(hosts.shortfall(record.shape)[rows], kind="stable")]
        for row in nearest[:_HOSTS_TO_CLEAR].tolist():
            if self.effort > 0 and (moves := self.make_way(record, row, depth)) is not None:
                host, after = hosts.ids[row], tuple(move.record.vm.id for move in moves)
                parts = self._snapshot.allocations.get((record.vm.id, host), ())
                return [*moves, Migration(record, host, after, parts)]
        return None

    def _feasible(self, record: VMRecord, among: Mask, checks: list[Check]) -> Mask:
        try:
            return self._feasibility.feasible(record, among, checks)
        except Veto as veto:
            self.vetoes[record.vm.id] = remark(veto)
            return self._snapshot.hosts.only(())

    def _options(
        self, record: VMRecord, members: MoveGroup, tight: bool, alike: bool, among: Mask | None
    ) -> Iterator[int]:
        """The hosts to try, best first. If `alike`, hosts with the same room are tried once."""
        scorer, hosts = self._scorer, self._snapshot.hosts
        mask, checks = self.targets(record)
        if among is not None:
            mask = mask & among
        while mask.any():
            liked = mask
            if len(members) > 1 and record is members[0]:
                by = next((g.by for g in record.vm.groups if g.keep == "together" and g.hard), None)
                liked = scorer.roomiest_places(mask, members, by)
            if tight:
                spare = sum(hosts.free[name] / units for name, units in record.shape)
                liked = liked & (spare == np.min(spare, where=liked, initial=np.inf))
            try:
                yield (row := scorer.best(record, liked, checks))
            except Veto as veto:
                self.vetoes[record.vm.id] = remark(veto)
                return
            mask[row] = False
            if alike:
                mask &= np.any([column != column[row] for column in hosts.free.values()], axis=0)
