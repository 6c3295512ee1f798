"""Hosts for several waiting VMs at once: the members of a gang, or VMs that rules tie together.

The search first follows the policy. If that leads nowhere, it fills hosts tightly and backtracks,
and so finds a way whenever there is one, for as long as its effort lasts. It tries no choice that
differs from a failed one only by an exchange of like VMs or of like hosts.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Floats, Mask, preferring
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import total
from vmplan.cluster.rules.rule import EasedBy
from vmplan.planners.backtracking import backtrack
from vmplan.planners.placement.ties import Room, leaders_first, narrowed, shared_hosts
from vmplan.planners.policy import Veto
from vmplan.planners.scorer import HostScorer

EFFORT = 3_000
"""How many choices one search may take back."""
_EFFORT_A_CYCLE = 12_000
_LEAST_EFFORT = 50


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


class JointSearch:
    def __init__(self, scorer: HostScorer, effort: int = _EFFORT_A_CYCLE) -> None:
        self.gave_up = False
        """Whether a search has run out of effort."""
        self.scorer = scorer
        self._effort = effort if scorer.snapshot.work.may_search else 0

    def find(self, seats: Sequence[Seat], more: Room | None = None) -> list[int] | None:
        """A row for each seat, with `more` room than is free. The snapshot stays as it is."""
        problem = _Problem(self.scorer, seats, more or {})
        if not problem.may_fit():
            return None
        if rows := problem.solve(0, tight=False):
            return rows
        effort = max(_LEAST_EFFORT, min(EFFORT, self._effort))
        rows = problem.solve(effort, tight=True)
        self._effort -= problem.retreats
        self.gave_up |= problem.retreats > effort > _LEAST_EFFORT
        return rows

    def room_for(self, seats: Sequence[Seat], more: Room) -> int:
        """At most how many of some seats have room."""
        return _Problem(self.scorer, seats, more).room_for()


class _Problem:
    def __init__(self, scorer: HostScorer, seats: Sequence[Seat], more: Room) -> None:
        self.retreats = 0
        self._scorer = scorer
        self._snapshot = snapshot = scorer.snapshot
        self._hosts = snapshot.hosts
        self._more = more
        self._given = seats
        self._kinds = [(scorer.feasibility.kind_of(s.record), s.group) for s in seats]
        self._records = [seat.record for seat in seats]
        self._masks = narrowed(self._hosts, self._records, self._allowed(), self._room())
        self._order = self._in_order()
        self._independent = not scorer.feasibility.filters and not any(
            seat.per_host or not snapshot.only_by_host(seat.record) for seat in seats
        )
        """Whether no seat's rules depend on where the others are."""
        self._in_vain: dict[int, Mask] = {}
        """By depth, the rows that have failed for that seat, or for a like one just before it."""
        self._tight = False

    def may_fit(self) -> bool:
        """False if counting alone shows that there is no way."""
        masks = {id(mask): mask for mask in self._masks}.values()
        if not all(mask.any() for mask in masks):
            return False
        room, anywhere = self._room(), np.any(list(masks), axis=0)
        for name, units in total(record.shape for record in self._records):
            if np.maximum(room[name], 0)[anywhere].sum() < units:
                return False
        return self.room_for() == len(self._given)

    def room_for(self) -> int:
        """How many seats there is room for, if each kind had the hosts to itself."""
        room, counts, found = self._room(), Counter(self._kinds), 0
        for kind, index in {kind: index for index, kind in enumerate(self._kinds)}.items():
            if not (mask := self._masks[index]).any():
                continue
            seat, count = self._given[index], counts[kind]
            each = np.min([room[name] // units for name, units in seat.record.shape], axis=0)
            each = each.clip(0, seat.per_host or count) * mask
            for group in seat.record.vm.groups:
                if group.keep == "apart" and group.hard and group.domain is None:
                    by_place = np.bincount(self._hosts.places(group.by), each)
                    count = min(count, int(by_place.clip(0, group.limit).sum()))
            found += min(count, int(each.sum()))
        return found

    def solve(self, effort: int, *, tight: bool) -> list[int] | None:
        def may_retreat() -> bool:
            self.retreats += 1
            return self.retreats <= effort

        self._tight, self.retreats = tight, 0
        records = [self._records[index] for index in self._order]
        with self._snapshot.trial():
            rows = backtrack(self._snapshot, records, self._options, may_retreat)
        return rows and [row for _, row in sorted(zip(self._order, rows, strict=True))]

    def _room(self) -> Mapping[str, Floats]:
        free = self._hosts.free
        return {name: free[name] + self._more.get(name, 0) for name in free} if self._more else free

    def _allowed(self) -> list[Mask]:
        """Each seat's hosts, before any seat is taken. Like seats share one mask."""
        feasibility, room = self._scorer.feasibility, self._room()
        masks: dict[Hashable, Mask] = {}
        for seat, kind in zip(self._given, self._kinds, strict=True):
            if kind not in masks:
                mask = self._hosts.fits(seat.record.shape, room)
                if seat.among is not None:
                    mask &= seat.among
                for check in feasibility.checks(seat.record):
                    if check.hard and check.eased_by in (EasedBy.DESCRIPTION, EasedBy.DEPARTURE):
                        mask &= check.allows
                masks[kind] = mask
        return [masks[kind] for kind in self._kinds]

    def _in_order(self) -> list[int]:
        """The seats with the fewest hosts first, then the largest. Like seats are neighbours."""
        hosts, first = self._hosts, dict[Hashable, int]()
        whole = {name: max(column.sum(), 1) for name, column in hosts.usable.items()}
        keys: dict[int, tuple[int, float, int, int]] = {}
        for bundle in shared_hosts(self._records):
            choices = min(np.count_nonzero(self._masks[index]) for index in bundle)
            shape = total(self._records[index].shape for index in bundle)
            size = max(units / whole.get(name, 1) for name, units in shape)
            lead = first.setdefault(self._kinds[bundle[0]], bundle[0])
            for index in bundle:
                keys[index] = int(choices), -size, lead, first.setdefault(self._kinds[index], index)
        return leaders_first(self._records, sorted(keys, key=lambda index: keys[index]))

    def _options(self, rows: Sequence[int]) -> Iterator[int]:
        depth, feasibility = len(rows), self._scorer.feasibility
        seat = self._given[index := self._order[depth]]
        like_last = depth > 0 and self._kinds[self._order[depth - 1]] == self._kinds[index]
        in_vain = self._in_vain[depth - 1].copy() if like_last else self._hosts.only(())
        self._in_vain[depth] = in_vain
        mask = self._masks[index] & self._hosts.fits(seat.record.shape, self._room()) & ~in_vain
        if seat.per_host is not None:
            taken = zip(self._order, rows, strict=False)
            counts = Counter(row for i, row in taken if self._given[i].group == seat.group)
            mask[[row for row, count in counts.items() if count >= seat.per_host]] = False
        checks = feasibility.checks(seat.record)
        try:
            mask = feasibility.feasible(seat.record, mask, checks)
            while mask.any():
                liked = self._liked(seat, mask, depth)
                yield (row := self._scorer.best(seat.record, liked, checks))
                in_vain |= self._like_hosts(row)
                mask = mask & ~in_vain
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
        masks = {id(mask): mask for mask in self._masks}.values()
        columns = *self._room().values(), *masks
        return np.asarray(np.all([column == column[row] for column in columns], axis=0))
