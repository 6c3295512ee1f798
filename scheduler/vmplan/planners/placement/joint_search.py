"""Hosts for several waiting VMs at once: the members of a gang, or VMs that rules tie together.

The search first follows the policy. If that leads nowhere, it fills hosts tightly and backtracks,
and so finds a way whenever there is one, for as long as its effort lasts. It tries no choice that
differs from a failed one only by an exchange of like VMs or of like hosts.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Columns, Floats, Mask, preferring
from vmplan.cluster.group import Group
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape, total
from vmplan.cluster.rules.rule import EasedBy
from vmplan.planners.backtracking import Way, backtrack
from vmplan.planners.placement.ties import (
    Room,
    leaders_first,
    narrowed,
    places_needed,
    shared_hosts,
)
from vmplan.planners.policy import Veto
from vmplan.planners.scorer import HostScorer

EFFORT = 3_000
"""How many choices one search may take back."""
_EFFORT_PER_CYCLE = 12_000
_LEAST_EFFORT = 50
_NEVER_EASED = EasedBy.DESCRIPTION, EasedBy.DEPARTURE
"""A host that such a check refuses stays refused, whichever seats are taken."""


class Seat(NamedTuple):
    """One VM, or one placeholder, to find a host for."""

    record: VMRecord
    hint: int | None = None
    """The row to try first."""
    among: Mask | None = None
    """The hosts that it may use, besides what its rules say."""
    group: str = ""
    per_host: int | None = None
    """How many seats of its group may share a host."""
    kind: Hashable = None
    """Its record's `kind_of`, for seats that are searched more than once."""
    parts: Shape = ()
    """The cells and devices to try first on the row of its `hint`."""


class JointSearch:
    def __init__(self, scorer: HostScorer, effort: int = _EFFORT_PER_CYCLE) -> None:
        self.gave_up = False
        """Whether a search has run out of effort."""
        self.scorer = scorer
        self._effort = effort if scorer.snapshot.work.may_search else 0

    def find(self, seats: Sequence[Seat], more: Room | None = None) -> Way | None:
        """A place for each seat, with `more` room than is free. The snapshot stays as it is."""
        problem = _Problem(self.scorer, seats, more or {})
        if not problem.may_fit():
            return None
        if rows := problem.as_hinted():
            return Way(rows, [()] * len(rows))
        if way := problem.solve(0, tight=False):
            return way
        effort = max(_LEAST_EFFORT, min(EFFORT, self._effort))
        way = problem.solve(effort, tight=True)
        self._effort -= problem.retreats
        self.gave_up |= problem.retreats > effort > _LEAST_EFFORT
        return way

    def intend(self, records: Sequence[VMRecord], way: Way) -> None:
        """Have some VMs get the cells and devices of a way, as they arrive one by one."""
        for record, row, parts in zip(records, *way, strict=True):
            if parts:
                self.scorer.snapshot.intended[record.vm.id, row] = parts

    def room_for(self, seats: Sequence[Seat], more: Room) -> int:
        """At most how many of some seats have room."""
        return _Problem(self.scorer, seats, more).room_for()


def times_fitting(shape: Shape, room: Room) -> Floats:
    """How often a size fits into each host's room. The hosts must have all its resources."""
    return np.asarray(np.floor(np.min([room[name] / units for name, units in shape], axis=0)))


def times_taken(hosts: Columns, record: VMRecord, room: Room) -> Floats:
    """At most how many VMs like this one fit into each host's room."""
    times = times_fitting(record.shape, room)
    return np.minimum(times, hosts.parts.times(record.need, room)) if hosts.binds(record) else times


class _Problem:
    def __init__(self, scorer: HostScorer, seats: Sequence[Seat], more: Room) -> None:
        self.retreats = 0
        self._scorer = scorer
        self._snapshot = snapshot = scorer.snapshot
        self._hosts = snapshot.hosts
        self._more = more
        self._seats = seats
        kind_of, firsts = scorer.feasibility.kind_of, dict[Hashable, int]()
        self._kinds = [
            firsts.setdefault((seat.kind or kind_of(seat.record), seat.group), index)
            for index, seat in enumerate(seats)
        ]
        """For each seat, the position of the first that is like it."""
        self._counts = Counter(self._kinds)
        self._records = [seat.record for seat in seats]
        self._masks = narrowed(self._hosts, self._records, self._allowed(), self._room())
        self._failed_rows: dict[int, Mask] = {}
        """By depth, the rows that have failed for that seat, or for a like one just before it."""
        self._tight = False

    def may_fit(self) -> bool:
        """False if counting alone shows that there is no way."""
        masks = [self._masks[kind] for kind in self._counts]
        if not all(mask.any() for mask in masks) or self.room_for() < len(self._seats):
            return False
        room, anywhere = self._room(), functools.reduce(np.logical_or, masks)
        for name, units in total(record.shape for record in self._records):
            if np.maximum(room[name], 0)[anywhere].sum() < units:
                return False
        return all(
            np.count_nonzero(np.bincount(self._hosts.places(by), anywhere)) >= needed
            for by, needed in places_needed(self._records).items()
        )

    def room_for(self) -> int:
        """How many seats there is room for, if each kind had the hosts to itself."""
        room, found = self._room(), 0
        for kind, count in self._counts.items():
            seat, mask = self._seats[kind], self._masks[kind]
            if count == 1 or not mask.any():
                found += int(mask.any())
                continue
            each = (
                times_taken(self._hosts, seat.record, room).clip(0, seat.per_host or count) * mask
            )
            for group in seat.record.vm.groups:
                if group.keep == "apart" and group.hard and group.domain is None:
                    by_place = np.bincount(self._hosts.places(group.by), each)
                    count = min(count, int(by_place.clip(0, group.limit).sum()))
            found += min(count, int(each.sum()))
        return found

    def as_hinted(self) -> list[int] | None:
        """The seats' hints, if counting shows that they all fit. Otherwise a search is needed."""
        rows = [seat.hint for seat in self._seats if seat.hint is not None]
        may_veto = self._scorer.feasibility.filters or not isinstance(self._scorer.policy, str)
        if len(rows) < len(self._seats) or may_veto or any(map(self._hosts.binds, self._records)):
            return None
        hosts, room = self._hosts, dict(self._room())
        # For each group and its limit, how many of its seats each place has.
        sharing: dict[tuple[Group | str, int], Floats] = defaultdict(
            lambda: np.zeros(len(hosts.ids))
        )
        kinds, hints = np.array(self._kinds), np.array(rows)
        for kind in self._counts:
            seat, own = self._seats[kind], hints[kinds == kind]
            if not (self._masks[kind][own].all() and self._has_only_simple_rules(seat.record)):
                return None
            on_host = np.bincount(own, minlength=len(hosts.ids)).astype(float)
            room |= {name: room[name] - on_host * units for name, units in seat.record.shape}
            if any(room[name][own].min() < 0 for name, _ in seat.record.shape):
                return None
            if seat.per_host:
                sharing[seat.group, seat.per_host] += on_host
            for group in seat.record.vm.groups:
                sharing[group, 1] += np.bincount(hosts.places(group.by), on_host, len(on_host))
        return rows if all(n.max() <= most for (_, most), n in sharing.items()) else None

    def _has_only_simple_rules(self, record: VMRecord) -> bool:
        """Whether a VM's rules are only about hosts, or give each member of a group a place."""
        if self._snapshot.affinity.has_pairwise_terms(record.vm.id):
            return False
        if any(c.hard and c.eased_by not in _NEVER_EASED for c in self._snapshot.checks(record)):
            return False
        return all(g.keep == "apart" and g.limit == 1 and not g.domain for g in record.vm.groups)

    def solve(self, effort: int, *, tight: bool) -> Way | None:
        def may_retreat() -> bool:
            self.retreats += 1
            return self.retreats <= effort

        self._tight, self.retreats = tight, 0
        records = [self._records[index] for index in self._order]
        with self._snapshot.trial():
            way = backtrack(self._snapshot, records, self._options, may_retreat, self._ways)
        if way is None:
            return None
        found = sorted(zip(self._order, *way, strict=True))
        return Way([row for _, row, _ in found], [parts for _, _, parts in found])

    def _ways(self, depth: int, row: int) -> Iterator[Shape]:
        seat = self._seats[self._order[depth]]
        if not self._hosts.binds(seat.record):
            return iter([()])
        like = seat.parts if row == seat.hint else ()
        return self._hosts.ways(row, seat.record, self._room(), self._hosts.free, like=like)

    def _room(self) -> Mapping[str, Floats]:
        free = self._hosts.free
        return {name: free[name] + self._more.get(name, 0) for name in free} if self._more else free

    def _allowed(self) -> list[Mask]:
        """Each seat's hosts, before any seat is taken. Like seats share one mask."""
        feasibility, room = self._scorer.feasibility, self._room()
        masks: dict[int, Mask] = {}
        for kind in self._counts:
            seat = self._seats[kind]
            masks[kind] = mask = self._hosts.takes(seat.record, room)
            if seat.among is not None:
                mask &= seat.among
            for check in feasibility.checks(seat.record):
                if check.hard and check.eased_by in _NEVER_EASED:
                    mask &= check.allows
        return [masks[kind] for kind in self._kinds]

    @functools.cached_property
    def _independent(self) -> bool:
        """Whether no seat's rules depend on where the others are."""
        seats = (self._seats[kind] for kind in self._counts)
        return not self._scorer.feasibility.filters and all(
            not seat.per_host and self._snapshot.only_by_host(seat.record) for seat in seats
        )

    @functools.cached_property
    def _order(self) -> list[int]:
        """The seats with the fewest hosts first, then the largest. Like seats are neighbours."""
        whole = {name: max(column.sum(), 1) for name, column in self._hosts.usable.items()}
        hosts = {kind: int(np.count_nonzero(self._masks[kind])) for kind in self._counts}
        keys: dict[int, tuple[int, float, int, int]] = {}
        for bundle in shared_hosts(self._records):
            choices = min(hosts[self._kinds[index]] for index in bundle)
            shape = total(self._records[index].shape for index in bundle)
            size = max(units / whole.get(name, 1) for name, units in shape)
            for index in bundle:
                keys[index] = choices, -size, self._kinds[bundle[0]], self._kinds[index]
        return leaders_first(self._records, sorted(keys, key=lambda index: keys[index]))

    def _options(self, rows: Sequence[int]) -> Iterator[int]:
        depth, feasibility = len(rows), self._scorer.feasibility
        seat = self._seats[index := self._order[depth]]
        like_last = depth > 0 and self._kinds[self._order[depth - 1]] == self._kinds[index]
        failed = self._failed_rows[depth - 1].copy() if like_last else self._hosts.only(())
        self._failed_rows[depth] = failed
        mask = self._masks[index] & self._hosts.takes(seat.record, self._room()) & ~failed
        if seat.per_host is not None:
            taken = zip(self._order, rows, strict=False)
            counts = Counter(row for i, row in taken if self._seats[i].group == seat.group)
            mask[[row for row, count in counts.items() if count >= seat.per_host]] = False
        checks = feasibility.checks(seat.record)
        try:
            mask = feasibility.feasible(seat.record, mask, checks)
            while mask.any():
                liked = self._liked(seat, mask, depth)
                yield (row := self._scorer.best(seat.record, liked, checks))
                failed |= self._like_hosts(row)
                mask = mask & ~failed
        except Veto:
            return

    def _liked(self, seat: Seat, mask: Mask, depth: int) -> Mask:
        hosts, record = self._hosts, seat.record
        if seat.hint is not None and mask[seat.hint]:
            return hosts.only([hosts.ids[seat.hint]])
        if self._more:
            shortfall = hosts.shortfall(record.shape)
            mask = mask & (shortfall == shortfall[mask].min())
        if self._tight:
            room = self._room()
            spare = sum(room[name] / units for name, units in record.shape)
            return preferring(mask, np.asarray(spare == np.min(spare, where=mask, initial=np.inf)))
        for group in record.vm.groups:
            if group.keep == "together" and not group.hard:
                rest = (self._records[index] for index in self._order[depth:])
                mates = [other for other in rest if group in other.vm.groups]
                if not self._snapshot.affinity.has_a_host(group.name, but=record.vm.id):
                    mask = self._scorer.roomiest_places(mask, mates, group.by)
        return mask

    def _like_hosts(self, row: int) -> Mask:
        """The hosts that no seat can tell from this one."""
        if not self._independent:
            return self._hosts.only([self._hosts.ids[row]])
        columns = *self._room().values(), *(self._masks[kind] for kind in self._counts)
        return np.asarray(np.all([column == column[row] for column in columns], axis=0))
