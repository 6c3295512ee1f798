"""New hosts for all the VMs that have lost one. The N+1 check and real restarts both search here.

A VM that fits on at least as many hosts as there are VMs to place is *easy*: wherever the others
go, one of its hosts is untouched. So the search leaves it out, which may make more VMs easy. In a
large cluster few are left, and only those are searched for.
"""

import functools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence, Set
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Columns, Ints, Mask
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape
from vmplan.cluster.rules.affinity_index import GROUP, NOWHERE, AffinityIndex, Layer
from vmplan.cluster.rules.rule import EasedBy
from vmplan.cluster.rules.ruleset import allowed
from vmplan.cluster.rules.terms import BESIDE, CONFLICTS, MATCHED, REPLACES
from vmplan.cluster.tuning import Tuning
from vmplan.planners.backtracking import Way
from vmplan.planners.feasibility import Feasibility
from vmplan.planners.losses.fitting import Lot, fit
from vmplan.planners.losses.roster import HostedVM, Kind, as_bits, as_lost
from vmplan.planners.placement.joint_search import JointSearch, Seat
from vmplan.planners.scorer import HostScorer
from vmplan.planners.snapshot import Snapshot

EFFORT = 4_000
"""How often the check of one host may look at another."""
_EFFORT_PER_BACKTRACK = 80
"""What one backtrack costs of that effort, where the VMs' rules must be asked again."""
_EFFORT_PER_SEAT = 150
"""What it costs to ask a VM's rules, or to give it a place in a joint search."""
_ALL_HOSTS = -1

_Lost = tuple[VMRecord, Kind]


class RestartPlacement(NamedTuple):
    """Where some VMs would restart if they lost their host."""

    found: bool
    """Whether all the VMs find a host, apart from the `stranded`."""
    stranded: Sequence[str] = ()
    """The VMs that no other host could take, however much room it had free."""
    hard: Sequence[_Lost] = ()
    """The VMs that are neither easy nor stranded, and so needed a search."""
    rows: Sequence[int] = ()
    """If `found`, a host for each of the `hard`."""
    parts: Sequence[Shape] = ()
    """For each of the `hard`, its cells and devices on that host."""
    tied: Set[str] = frozenset()
    """The `hard` VMs that must take exactly these hosts, since rules relate them."""
    homeless: Sequence[str] = ()
    """If none was found: those of the `hard` that fit nowhere even by themselves."""
    easy: Sequence[_Lost] = ()
    """The easy VMs, in an order in which each is sure of a host once the `hard` have theirs."""
    slack: float = math.inf
    """How many hosts may fill up before one of the `easy` needs a search."""
    ruled: bool = False
    """Whether it depends on where other VMs are, and not only on the room that they take."""
    depends_on: int = 0
    """As bits, the hosts whose room or VMs bear on anything but the `easy`."""
    hard_slack: int = -1
    """How many of those may fill up with all VMs still sure of a host. Negative if none is sure."""


def most_hosts_of_a_vm(affinity: AffinityIndex) -> int:
    """On how many hosts one VM may count. Any may come to be on two, by a migration."""
    return max((len(affinity.routes[vm].planned) for vm in affinity.migrating), default=2)


def _widest(hosts: Columns, by: str | None) -> int:
    """The most hosts that any one place has."""
    return hosts.memo(("widest", by), lambda: int(np.bincount(hosts.places(by)).max()))


class Rehoming:
    def __init__(
        self, snapshot: Snapshot, effort: int = EFFORT, scorer: HostScorer | None = None
    ) -> None:
        """`scorer` chooses among the hosts for VMs that are tied."""
        self.spent = 0
        """The effort of all searches so far, in the unit of `EFFORT`."""
        self._snapshot = snapshot
        self._hosts = snapshot.hosts
        self._effort = effort
        self._scorer = scorer or HostScorer(Feasibility(snapshot, Tuning(), 0), "spread")
        self._takes: dict[Hashable, Mask] = {}
        self._roomy: dict[Kind, Ints] = {}
        self._able: dict[Kind, Ints] = {}
        self._most_hosts: int | None = None

    def room_changed(self) -> None:
        self._takes.clear()
        self._roomy.clear()
        self._most_hosts = None

    def find(self, guests: Iterable[HostedVM], row: int | None = None) -> RestartPlacement:
        """Find hosts other than that of `row` for some VMs. The snapshot is not changed."""
        snapshot, terms, guests = self._snapshot, self._snapshot.affinity.terms, list(guests)
        stranded: list[str] = []
        ranked: list[tuple[float, str, _Lost]] = []
        for record, kind in guests:
            if kind is None:
                continue
            vm, choice = record.vm.id, len(self.roomy(kind)) - (row is not None)
            if choice < 1 and len(able := self.able(kind)) < 2 and able.tolist() in ([], [row]):
                stranded.append(vm)
                continue
            if kind.load_dependent:
                ruled_out = math.inf
            else:
                ruled_out = self._most_hosts_ruled_out(record) if vm in terms else 0
            ranked.append((choice - ruled_out, vm, (record, kind)))
        ranked.sort()
        easy, slack = [], math.inf
        while ranked and ranked[-1][0] >= len(ranked):
            slack = min(slack, ranked[-1][0] - len(ranked))
            easy.append(ranked.pop()[2])
        easy.reverse()
        hard, masks = [each[2] for each in ranked], dict[str, Mask]()
        if any(kind.load_dependent or record.vm.id in terms for record, kind in hard):
            with snapshot.trial():
                for record, _ in guests:
                    if record.vm.id in terms:
                        snapshot.reroute(record.vm.id, NOWHERE)
                placement = self._with_rules(hard, row, stranded, masks)._replace(ruled=True)
        else:
            placement = self._without_ties(hard, row, {})
        is_simple = placement.found and not (placement.tied or stranded)
        if is_simple and masks and ranked[-1][0] == -math.inf:
            fewest = min(len(self._targets(each, row, masks)) for each in hard)
            placement = placement._replace(hard_slack=fewest - len(hard))
        inputs = 0
        for margin, vm, (_, kind) in ranked:
            if kind.load_dependent:
                inputs = _ALL_HOSTS
            else:  # Unless a VM can never be easy, room on a host that it may not use counts too.
                inputs |= as_bits(masks[vm]) if margin == -math.inf else kind.row_bits
        return placement._replace(
            stranded=sorted(stranded), easy=easy, slack=slack, depends_on=inputs
        )

    def roomy(self, kind: Kind) -> Ints:
        """The rows of the hosts that could take a VM now, apart from the rules between VMs."""
        if (rows := self._roomy.get(kind)) is None:
            if (need := kind.sample.need) not in self._takes:
                self._takes[need] = self._hosts.takes(kind.sample) & self._hosts.schedulable
            rows = self._roomy[kind] = kind.rows[self._takes[need][kind.rows]]
        return rows

    def able(self, kind: Kind) -> Ints:
        """The rows of the schedulable hosts that could take a VM if they were empty."""
        if (rows := self._able.get(kind)) is None:
            rows = self.large_enough(kind)
            rows = self._able[kind] = rows[self._hosts.schedulable[rows]]
        return rows

    def large_enough(self, kind: Kind) -> Ints:
        """The rows of the hosts that could take a VM if they were empty, schedulable or not."""
        hosts, sample = self._hosts, kind.sample
        large = hosts.memo(("large", sample.need), lambda: hosts.takes(sample, hosts.capacity))
        return kind.rows[large[kind.rows]]

    def scarce(self, placement: RestartPlacement, row: int) -> str:
        """The resource whose lack made a search fail. Empty if rules or parts may be why."""
        if placement.found:
            return ""
        hosts, homeless = self._hosts, placement.homeless[:1]
        lost = [(record, kind) for record, kind in placement.hard if record.vm.id in homeless]
        kinds = [kind for _, kind in lost or placement.hard]
        rows = np.unique(np.concatenate([self.able(kind) for kind in set(kinds)]))
        if not len(rows := rows[rows != row]):
            return ""
        free, needed = hosts.free_table[:, rows].clip(0), np.sum([k.size for k in kinds], axis=0)
        if lost:
            shares = needed[:, None] / np.maximum(free, 1)
            share = shares[:, shares.max(axis=0).argmin()]  # On the host that is nearest to it.
        else:
            share = needed / np.maximum(free.sum(axis=1), 1)
        by_sums = not (placement.ruled or any(kind.bound for kind in kinds))
        return hosts.resources[int(share.argmax())] if by_sums or share.max() > 1 else ""

    def _seat(self, record: VMRecord, kind: Kind, row: int | None) -> Seat:
        among, able = self._hosts.only(()), self.able(kind)
        among[able[able != row]] = True
        for group in record.vm.groups:
            if group.hard and group.keep == "together":
                # Arrivals only join the members that are left, so they open no other place.
                mates = self._snapshot.affinity.count_others(
                    (GROUP, group.name), Layer.FINAL, record.vm.id, self._hosts, group.by
                )
                if (near := (mates > 0) & self._hosts.labelled(group.by)).any():
                    among &= near
        return Seat(as_lost(record, kind.sample.cluster), among=among)

    def _most_hosts_ruled_out(self, record: VMRecord) -> float:
        """The most hosts that other VMs could keep a VM off, wherever they are or go."""
        affinity, hosts, vm = self._snapshot.affinity, self._hosts, record.vm
        if affinity.members((BESIDE[True], vm.id)):
            return math.inf
        ruled_out = 0
        for term in affinity.terms[vm.id]:
            if term[0] == BESIDE[True]:
                return math.inf
            if term[0] == MATCHED:
                ruled_out += sum(
                    len(affinity.members((k, term[1]))) for k in (CONFLICTS[True], REPLACES)
                )
            elif term[0] in (CONFLICTS[True], REPLACES):
                ruled_out += len(affinity.members((MATCHED, term[1])))
        for group in vm.groups:
            if group.hard and group.keep == "together":
                return math.inf
            if group.hard:
                # The hosts without the label are one more place.
                places = len(affinity.members((GROUP, group.name))) - (group.by is None)
                ruled_out += places * _widest(hosts, group.by)
        if self._most_hosts is None:
            self._most_hosts = most_hosts_of_a_vm(affinity)
        return ruled_out * self._most_hosts

    def _targets(self, lost: _Lost, row: int | None, masks: dict[str, Mask]) -> Ints:
        """The rows of the other hosts that have room for a VM, within its mask if it has one."""
        vm, rows = lost[0].vm.id, self.roomy(lost[1])
        rows = rows[masks[vm][rows]] if vm in masks else rows
        return rows if row is None else rows[rows != row]

    def _by_size(
        self, lost: list[_Lost], row: int | None, masks: dict[str, Mask]
    ) -> RestartPlacement:
        """Fit VMs by size alone, ignoring rules between them. `masks` narrows some VMs' hosts."""
        alike: dict[tuple[Kind, str | None], list[_Lost]] = {}
        for record, kind in lost:
            own = record.vm.id if record.vm.id in masks else None
            alike.setdefault((kind, own), []).append((record, kind))
        lots, hard, homeless = [], [], list[str]()
        for (kind, _), members in alike.items():
            if not (targets := self._targets(members[0], row, masks).tolist()):
                homeless += [record.vm.id for record, _ in members]
            lots.append(Lot(kind.size, len(members), targets))
            hard += members
        if homeless or not lots:
            return RestartPlacement(not homeless, hard=hard, homeless=homeless)
        used = sorted({target for lot in lots for target in lot.rows})
        free = np.maximum(self._hosts.free_table[:, used], 0).T.tolist()
        rooms = dict(zip(used, map(tuple, free), strict=True))
        found = fit(lots, rooms, self._effort, self._spend)
        targets = [target for rows in found or () for target in rows]
        return RestartPlacement(
            found is not None, hard=hard, rows=targets, parts=[()] * len(targets)
        )

    def _without_ties(
        self, lost: list[_Lost], row: int | None, masks: dict[str, Mask]
    ) -> RestartPlacement:
        placement = self._by_size(lost, row, masks)
        if not placement.found or not any(kind.bound for _, kind in lost):
            return placement
        if (parts := self._parts_on_chosen_hosts(placement)) is not None:
            return placement._replace(parts=parts)
        return self._together(lost, row)

    def _parts_on_chosen_hosts(self, placement: RestartPlacement) -> list[Shape] | None:
        """Cells and devices on the hosts that were chosen by their sums alone, if they have any."""
        taken: Counter[tuple[int, str]] = Counter()
        hosts, found = self._hosts, list[Shape]([()] * len(placement.rows))

        def room(row: int, part: str) -> float:
            return hosts.free[part].item(row) - taken[row, part]

        kinds = [kind for _, kind in placement.hard]
        for index in sorted(range(len(found)), key=lambda i: kinds[i].size, reverse=True):
            kind, row = kinds[index], placement.rows[index]
            if kind.bound:
                ways = hosts.parts.layouts[row].ways(kind.sample.need, functools.partial(room, row))
                if (parts := next(ways, None)) is None:
                    return None
                found[index] = parts
                taken.update({(row, part): units for part, units in parts})
        return found

    def _together(self, lost: list[_Lost], row: int | None) -> RestartPlacement:
        way = self._joint([self._seat(record, kind, row) for record, kind in lost])
        if way is None:
            return RestartPlacement(False, hard=lost)
        return RestartPlacement(True, (), lost, *way)

    def _with_rules(
        self, lost: list[_Lost], row: int | None, stranded: list[str], masks: dict[str, Mask]
    ) -> RestartPlacement:
        """Fit VMs that have rules, which must have been taken off their host.

        Adds to `stranded`, and puts into `masks` the hosts that each VM's rules may allow.
        """
        tied = self._interdependent(lost)
        seats = {
            record.vm.id: self._seat(record, kind, row)
            for record, kind in lost
            if kind.load_dependent or record.vm.id in self._snapshot.affinity.terms
        }
        self._spend(_EFFORT_PER_SEAT * len(seats))
        masks.update((vm, self._hosts_for(seat, vm in tied)) for vm, seat in seats.items())
        hopeless = self._with_followers(seats, {vm for vm in masks if not masks[vm].any()})
        placement = self._with_ties(lost, row, masks, tied, hopeless)
        if not placement.found and (never := self._never_together(seats, tied - hopeless)):
            hopeless |= never
            placement = self._with_ties(lost, row, masks, tied, hopeless)
        stranded += hopeless
        return placement

    def _with_ties(
        self,
        lost: list[_Lost],
        row: int | None,
        masks: dict[str, Mask],
        tied: set[str],
        hopeless: set[str],
    ) -> RestartPlacement:
        lost = [each for each in lost if each[0].vm.id not in hopeless]
        if tied <= hopeless:
            return self._without_ties(lost, row, masks)
        # If they do not fit even without the rules among them, the costly search is spared.
        few_hosts = any(len(self._targets(each, row, masks)) < len(lost) for each in lost)
        if few_hosts and not (placement := self._by_size(lost, row, masks)).found:
            return placement
        return self._together(lost, row)._replace(tied=tied - hopeless)

    def _hosts_for(self, seat: Seat, is_tied: bool) -> Mask:
        assert seat.among is not None
        checks = self._snapshot.checks(seat.record)
        if is_tied:  # The others' arrivals may yet satisfy the rest.
            checks = (c for c in checks if c.eased_by in (EasedBy.DESCRIPTION, EasedBy.DEPARTURE))
        return allowed(checks, seat.among)

    def _interdependent(self, lost: list[_Lost]) -> set[str]:
        """The VMs whose hosts may depend on where the others go."""
        affinity = self._snapshot.affinity
        tied = {record.vm.id for record, kind in lost if kind.load_dependent}
        by_subject: dict[str, dict[str, None]] = {}
        declared: set[str] = set()
        for record, _ in lost:
            for term in affinity.terms.get(record.vm.id, ()):
                by_subject.setdefault(term[1], {})[record.vm.id] = None
                if term[0] == BESIDE[True]:
                    tied.update((record.vm.id, term[1]))
                elif term[0] in (CONFLICTS[True], REPLACES):
                    declared.add(term[1])
            declared.update(group.name for group in record.vm.groups if group.hard)
        tied.update(vm for name in declared if len(by_subject[name]) > 1 for vm in by_subject[name])
        return tied.intersection(record.vm.id for record, _ in lost)

    def _with_followers(self, seats: dict[str, Seat], hopeless: set[str]) -> set[str]:
        """Some VMs that find no host, and those that must be beside a VM that will have none."""
        routes, count = self._snapshot.affinity.routes, -1
        while count != len(hopeless):
            count = len(hopeless)
            for vm, seat in seats.items():
                if "beside" in seat.record.vm.soft:
                    continue
                for leader in seat.record.vm.beside:
                    placed = leader in seats or routes.get(leader, NOWHERE).planned
                    if leader in hopeless or not placed:
                        hopeless.add(vm)
        return hopeless

    def _never_together(self, seats: dict[str, Seat], tied: set[str]) -> set[str]:
        """The sets of tied VMs that would find no hosts even if the others were empty."""
        terms, sets = self._snapshot.affinity.terms, list[tuple[set[str], set[str]]]()
        for vm in sorted(tied):
            members, subjects = {vm}, {vm, *(term[1] for term in terms.get(vm, ()))}
            for other in [each for each in sets if not subjects.isdisjoint(each[1])]:
                sets.remove(other)
                members, subjects = members | other[0], subjects | other[1]
            sets.append((members, subjects))
        never: set[str] = set()
        for members, _ in sets:
            together = [seats[vm] for vm in sorted(members)]
            is_load_dependent = len(members) == 1 and members.isdisjoint(terms)
            if not is_load_dependent and self._joint(together, emptied=True) is None:
                never |= members
        return never

    def _joint(self, seats: list[Seat], *, emptied: bool = False) -> Way | None:
        search = JointSearch(self._scorer, self._effort // _EFFORT_PER_BACKTRACK)
        found = search.find(seats, self._hosts.in_use() if emptied else None)
        self._spend(_EFFORT_PER_SEAT * len(seats) + (self._effort if found is None else 0))
        return found

    def _spend(self, effort: int) -> None:
        self.spent += effort
