"""A drain's pass over every host: one other VM moves, and then the evacuee can.

The other VM, a *bystander*, may be in the way by its size, by a rule, or both. The pass finds such
a way whenever there is one, and spends none of the deep search's effort. It stays cheap because
`Bystanders` sifts all VMs at once, and only those that pass are put to the rules.
"""

import functools
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Floats, Mask
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape, total
from vmplan.cluster.rules.penalties import penalties
from vmplan.cluster.rules.rule import Check, EasedBy, Rivalry
from vmplan.cluster.rules.ruleset import allowed
from vmplan.cluster.rules.terms import ties
from vmplan.planners.moves.bystanders import Bystanders
from vmplan.planners.moves.groups import MoveGroup, move_group, moved_by_a_drain
from vmplan.planners.moves.search import MigrationSearch
from vmplan.planners.proposal import Migration
from vmplan.planners.scorer import HostScorer


class _GroupNeed(NamedTuple):
    """What a move group asks of the one host that it goes to."""

    members: MoveGroup
    shape: Shape
    prospects: Mask
    """The hosts that it may go to once other VMs have left."""
    checks: list[Check]

    @property
    def rivalries(self) -> list[Rivalry]:
        return [check.rivalry for check in self.checks if check.hard and check.rivalry]


class ShallowSearch:
    """Remembers the searches that failed, so call `forget` after room has come free."""

    def __init__(self, scorer: HostScorer) -> None:
        self._snapshot, self._feasibility = scorer.snapshot, scorer.feasibility
        self._search = MigrationSearch(scorer, effort=0)
        self.vetoes = self._search.vetoes
        self._failed: set[Hashable] = set()
        """The kinds of evacuee that have no way."""
        self._bound: set[Hashable] = set()
        """The kinds of bystander whose rules allow no other host."""
        self._too_large: set[Hashable] = set()
        """The needs that no host has room for."""
        self._stuck: Mask | None = None
        """The bystanders that can go nowhere."""

    def forget(self) -> None:
        self._failed, self._bound, self._too_large, self._stuck = set(), set(), set(), None

    def move(self, record: VMRecord, wanted: Collection[str] = ()) -> list[Migration] | None:
        """Move a VM of a drained host with its group, after at most one other VM, and book that."""
        snapshot, search = self._snapshot, self._search
        if not search.movable([record]):
            return None
        if moves := search.move(record, wanted, tight=True):
            return moves
        members = move_group(snapshot, record)
        kind = self._kind(record, anywhere=record.vm.id not in snapshot.affinity.terms)
        if kind in self._failed or not search.movable(members):
            return None
        if moves := self._after_one_move(members) or self._with_a_tied_vm(members):
            search.book(moves)
        else:
            self._failed.add(kind)
        return moves

    def has_a_way(self, record: VMRecord, wanted: Collection[str] = ()) -> bool:
        """As `move`, but nothing is booked."""
        with self._snapshot.trial():
            return self.move(record, wanted) is not None

    @functools.cached_property
    def _bystanders(self) -> Bystanders:
        return Bystanders(self._snapshot)

    def _kind(self, record: VMRecord, *, anywhere: bool = False) -> Hashable:
        """Equal for VMs that are alike and on one host, or with `anywhere` in one cluster."""
        hosts = self._snapshot.hosts
        place = hosts.hosts[hosts.rows[record.host or ""]].cluster if anywhere else record.host
        return self._feasibility.kind_of(record), anywhere, place

    def _after_one_move(self, members: MoveGroup) -> list[Migration] | None:
        snapshot = self._snapshot
        with snapshot.trial():
            snapshot.lift(members)
            prospects = np.logical_and.reduce([self._search.prospects(m) for m in members])
            checks = [check for member in members for check in self._feasibility.checks(member)]
        shape = total(member.shape for member in members)
        prospects &= snapshot.hosts.fits(shape, snapshot.hosts.usable)
        if not prospects.any():
            return None
        need = _GroupNeed(members, shape, prospects, checks)
        # A group's own search may have given up before it came to a host that suits them all.
        if moves := self._arrive(need, allowed(checks, self._roomy(need))):
            return moves
        for vm in self._candidates(need):
            other = self._bystanders.records[vm]
            if (targets := self._targets(vm)) is None:
                continue
            with snapshot.trial():
                snapshot.depart(other)
                opened = self._opened(need)
            if moves := self._step_aside(other, targets, need, opened):
                return moves
        return None

    def _candidates(self, need: _GroupNeed) -> Iterator[int]:
        """The VMs whose move may open a host: the best host by the soft rules, the smallest VM."""
        table, hosts = self._bystanders, self._snapshot.hosts
        rivalries = [(rivalry, table.weights(rivalry)) for rivalry in need.rivalries]
        useful = need.prospects[table.rows] & table.free_enough(need.members)
        for rivalry, weights in rivalries:
            useful &= rivalry.counts[table.rows] - weights < rivalry.limit
        useful |= self._rivals_nearby(need, rivalries)
        self._drop_confined(useful, need, rivalries)
        if self._stuck is None:
            self._stuck = np.zeros(len(table.records), np.bool_)
        self._stuck[table.without_room(useful & ~self._stuck, hosts.schedulable)] = True
        vms = np.flatnonzero(useful & ~self._stuck)
        dislike = penalties((check for check in need.checks if not check.hard), hosts)
        own = {member.vm.id for member in need.members}
        again = np.array([moved_by_a_drain(table.records[vm]) for vm in vms.tolist()], np.bool_)
        for vm in vms[np.lexsort((table.bulk[vms], again, dislike[table.rows[vms]]))].tolist():
            if table.records[vm].vm.id not in own:
                yield vm

    def _rivals_nearby(self, need: _GroupNeed, rivalries: list[tuple[Rivalry, Floats]]) -> Mask:
        """The VMs that may be all that keeps a group off a host with room in their rack."""
        table, hosts = self._bystanders, self._snapshot.hosts
        nearly = self._roomy(need)
        for rivalry, _ in rivalries:
            nearly &= rivalry.counts < rivalry.limit + (rivalry.by is not None)
        found = np.zeros(len(table.records), np.bool_)
        for rivalry, weights in rivalries:
            if rivalry.by is not None:
                places = hosts.places(rivalry.by)
                full = places[nearly & (rivalry.counts == rivalry.limit)]
                found |= (weights > 0) & np.isin(places, full)[table.rows]
        return found

    def _drop_confined(
        self, useful: Mask, need: _GroupNeed, rivalries: list[tuple[Rivalry, Floats]]
    ) -> None:
        """Drop from `useful` the rivals in a full rack that have no other rack to go to."""
        table, hosts = self._bystanders, self._snapshot.hosts
        if len({rivalry.by for rivalry, _ in rivalries} - {None}) > 1:
            return  # It might help by another label, and stay in this one's place.
        for rivalry, weights in rivalries:
            if rivalry.by is not None and rivalry.exempt is None:
                places = hosts.places(rivalry.by)
                counts = rivalry.counts + (places == places[hosts.rows[need.members[0].host or ""]])
                rivals = useful & (weights > 0) & (rivalry.counts[table.rows] >= rivalry.limit)
                vacant = hosts.schedulable & (counts < rivalry.limit)
                useful[table.without_room(rivals, vacant)] = False

    def _targets(self, vm: int) -> Mask | None:
        """The hosts that a bystander may move to. None, and remembered, if there are none."""
        other, hosts = self._bystanders.records[vm], self._snapshot.hosts
        if not _is_bound_to_its_host(other) and self._search.movable([other]):
            kind = other.host, self._snapshot.rule_key(other)
            if kind not in self._bound and other.need not in self._too_large:
                targets, checks = self._search.targets(other)
                if targets.any():
                    return targets
                if not allowed(checks, ~hosts.only([other.host or ""])).any():
                    self._bound.add(kind)
                elif not (hosts.takes(other) & hosts.schedulable).any():
                    self._too_large.add(other.need)
        assert self._stuck is not None
        self._stuck[vm] = True
        return None

    def _opened(self, need: _GroupNeed) -> Mask:
        """The prospects that have room for a group, and no rival of it."""
        checks = (check for member in need.members for check in self._feasibility.checks(member))
        rivalries = (check for check in checks if check.eased_by is EasedBy.DEPARTURE)
        return allowed(rivalries, self._roomy(need))

    def _roomy(self, need: _GroupNeed) -> Mask:
        hosts = self._snapshot.hosts
        mask = need.prospects & hosts.fits(need.shape)
        for member in filter(hosts.binds, need.members):
            mask &= hosts.takes(member)
        return mask

    def _step_aside(
        self, other: VMRecord, targets: Mask, need: _GroupNeed, opened: Mask
    ) -> list[Migration] | None:
        """Move a bystander to where it does not close again all the hosts that it opens."""
        snapshot, hosts = self._snapshot, self._snapshot.hosts
        while opened.any() and targets.any():
            with snapshot.trial():
                found = self._search.relocate([[other]], tight=True, among=targets)
            if not found:
                return None
            row = hosts.rows[host := found[0][0].host]
            for parts in hosts.ways(row, other):
                with snapshot.trial():
                    snapshot.arrive(other, row, parts)
                    snapshot.depart(other)
                    moves = self._arrive(need, opened)
                if moves:
                    moves[0] = moves[0]._replace(after=(other.vm.id,))
                    return [Migration(other, host, (), parts), *moves]
            # Any host in the same places would fail too, unless it was this host's room.
            same = hosts.only([host]) if opened[row] else ~opened
            for by in {rivalry.by for rivalry in need.rivalries if rivalry.by}:
                same &= hosts.places(by) == hosts.places(by)[row]
            targets = targets & ~same
        return None

    def _arrive(self, need: _GroupNeed, among: Mask) -> list[Migration] | None:
        """A group's moves to one of some hosts. Nothing is booked."""
        if not among.any():
            return None
        with self._snapshot.trial():
            found = self._search.relocate([need.members], tight=True, among=among)
        return found[0] if found else None

    def _with_a_tied_vm(self, members: MoveGroup) -> list[Migration] | None:
        """Move a group together with a VM on another host that a rule ties it to."""
        snapshot, hosts = self._snapshot, self._snapshot.hosts
        home, seen = hosts.rows[members[0].host or ""], {member.vm.id for member in members}
        for name, by in ties(members[0].vm, snapshot.affinity):
            mate = snapshot.vms[name]
            if name in seen or mate.home is None or not self._search.movable([mate]):
                continue
            if hosts.places(by)[hosts.rows[mate.home]] != hosts.places(by)[home]:
                seen.add(name)
                with snapshot.trial():
                    if found := self._search.relocate([[mate, *members]], tight=True):
                        return found[0]
        return None


def _is_bound_to_its_host(record: VMRecord) -> bool:
    """Whether a pin or its facts bind a VM to its host. This only saves asking the rules."""
    if record.facts is not None and record.facts.hosts in ((), (record.host,)):
        return True
    return record.hard_pin == record.host
