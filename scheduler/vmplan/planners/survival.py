"""N+1: could the VMs of each host all restart on the other hosts of their cluster?

A host's loss is *absorbed* if there is a placement of all the VMs that it would restart, within
their hard rules and the room that is free. Reservations do not count, since restarts go before
them. A VM that no other host could take even when empty, such as a pinned one, is *stranded*. It
is left out of the search, so the other VMs of its host are still looked after. A host is
*protected* if its loss is absorbed and strands no VM.

Each host's placement is kept until a change could have spoilt it, so it is cheap to ask again.
Changes of room are seen in the snapshot. Tell it of VMs that change hosts, with `transfer`, `add`
and `remove`, all of which a snapshot's trial undoes:

    survival = Survival(snapshot)
    before = survival.baseline(hosts.in_cluster(cluster))
    with snapshot.trial() as keep:
        survival.transfer(record, row)
        if survival.endangered(before) is None:
            keep()
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Columns, Floats, Mask
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape
from vmplan.planners.losses.rehoming import Rehoming, RestartPlacement
from vmplan.planners.losses.roster import HostedVM, Kind, Roster, in_transit
from vmplan.planners.losses.screen import fit_at_largest
from vmplan.planners.snapshot import Snapshot

_ABSORBED = RestartPlacement(found=True, stranded=[])
_STALE = -1.0


class Baseline(NamedTuple):
    """The protection that changes must not lessen."""

    absorbed: Mask
    stranded: Set[str]
    searches: int
    """`Survival.searches` when it was taken."""


class Seen(NamedTuple):
    """All that the searches depend on. While it stays the same, so do their results."""

    rows: Mapping[str, int]
    affinity: object
    guests: Sequence[Mapping[str, HostedVM]]
    room: Floats
    schedulable: Mask

    def is_like(self, other: "Seen") -> bool:
        return (
            self.rows is other.rows
            and np.array_equal(self.room, other.room)
            and np.array_equal(self.schedulable, other.schedulable)
            and (self.affinity, self.guests) == (other.affinity, other.guests)
        )


def room_of(hosts: Columns) -> Floats:
    """What is free of each resource and each part, by `[position in hosts.free, row]`."""
    columns = list(hosts.free.values())
    return np.array(columns, dtype=np.float64).reshape(len(columns), len(hosts.ids))


class Survival:
    def __init__(self, snapshot: Snapshot, roster: Roster | None = None) -> None:
        """Make it outside any trial. `roster` is one that earlier snapshots have filled."""
        roster = roster or Roster()
        roster.update(snapshot)
        self.rehoming = Rehoming(snapshot)
        self._snapshot = snapshot
        self._hosts = hosts = snapshot.hosts
        self._roster = roster.copy()
        self._free = room_of(hosts)
        self._positions = {name: index for index, name in enumerate(hosts.free)}
        self._placements: dict[int, RestartPlacement] = {}
        self._searches = 0
        self._searched_at = np.zeros(len(hosts.ids), dtype=np.int64)
        self._shrinks = 0
        """How often some host's room has shrunk."""
        self._good_until = np.full(len(hosts.ids), _STALE)
        """For each host, the count of `_shrinks` up to which its placement holds."""
        self._failed = hosts.only(())
        """The hosts for which no placement was found."""
        self._stranding = hosts.only(())
        self._stranded: Set[str] | None = None
        self._room_used_by: dict[int, dict[int, list[float]]] = {}
        """For each host, what the other hosts' placements take of its room."""
        self._hosts_by_rule: dict[str | None, set[int]] = {}
        """By pattern or group, the hosts whose placements depend on it. None stands for load."""
        self._endangered_at = np.zeros(len(hosts.ids), dtype=np.int64)
        """When each host was last endangered. The latest are likely again, so they go first."""
        self._with_terms = hosts.only(snapshot.vms[vm].host or "" for vm in snapshot.affinity.terms)
        for vm, host in in_transit(snapshot):
            self.add(snapshot.vms[vm], hosts.rows[host])

    @property
    def searches(self) -> int:
        """How many searches it has made."""
        return self._searches

    def seen(self) -> Seen:
        hosts, index = self._hosts, self._snapshot.affinity
        affinity, guests = (dict(index.terms), dict(index.routes)), self._roster.guests.copy()
        return Seen(hosts.rows, affinity, guests, room_of(hosts), hosts.schedulable.copy())

    def guests(self, row: int) -> Mapping[str, HostedVM]:
        return self._roster.guests[row]

    def add(self, record: VMRecord, row: int) -> None:
        """Count a VM among a host's. It books no room: `Snapshot.arrive` does."""
        self._set(row, record.vm.id, HostedVM(record, self.kind_of(record, row)))

    def kind_of(self, record: VMRecord, row: int) -> Kind | None:
        """What a VM would need if it were on a host that is lost. None if it would stay down."""
        resuming = record.vm.id in self._snapshot.busy and record.host == self._hosts.ids[row]
        return self._roster.kinds.on_host(self._snapshot, record, row, resuming=resuming)

    def remove(self, vm: str, row: int) -> None:
        self._set(row, vm, None)

    def count_as(self, row: int, guests: Mapping[str, HostedVM]) -> None:
        """Change whether some of a host's VMs would restart."""
        for vm, guest in guests.items():
            self._set(row, vm, guest)

    @contextlib.contextmanager
    def trial(self) -> Iterator[Callable[[], None]]:
        """A snapshot's trial that is always undone, and then leaves the placements as they were.

        If the changes are about to be made for good, call what it yields to keep the new ones.
        """
        arrays = self._good_until, self._failed, self._stranding, self._searched_at
        saved, placements, kept = [each.copy() for each in arrays], self._placements.copy(), []
        searches, rest = self._searches, (self._free, self._shrinks, self._stranded)
        with self._snapshot.trial():
            yield lambda: kept.append(True)
        if not kept:
            for row in np.flatnonzero(self._searched_at > searches).tolist():
                self._keep_placement(row, placements.get(row, _ABSORBED))
            for array, values in zip(arrays, saved, strict=True):
                array[:] = values
            self._free, self._shrinks, self._stranded = rest
            self.rehoming.room_changed()

    def transfer(self, record: VMRecord, row: int, parts: Shape | None = None) -> None:
        """`Snapshot.transfer`, and the same here."""
        self._snapshot.transfer(record, row, parts)
        self.moved(record.vm.id, self._hosts.rows[record.host or ""], row)

    def moved(self, vm: str, source: int, target: int) -> None:
        """Note that the snapshot has transferred a VM."""
        self.remove(vm, source)
        self.add(self._snapshot.vms[vm], target)

    def unprotected(self, among: Mask | None = None) -> Iterator[tuple[int, RestartPlacement]]:
        """The rows of the hosts that are not protected, each with what its loss would do."""
        among = ~self._hosts.only(()) if among is None else among
        self._refresh(among)
        for row in np.flatnonzero(among & (self._failed | self._stranding)).tolist():
            yield row, self._placements[row]

    def baseline(self, among: Mask) -> Baseline:
        self._refresh(among)
        if self._stranded is None:
            placements = (self._placements[row] for row in np.flatnonzero(self._stranding).tolist())
            self._stranded = frozenset(vm for placement in placements for vm in placement.stranded)
        return Baseline(among & ~self._failed, self._stranded, self._searches)

    def endangered(self, before: Baseline) -> int | None:
        """The row of a host whose loss is no longer absorbed, or strands one more VM."""
        stale = self._stale(before.absorbed)
        troubled = (self._failed | self._stranding) & (self._searched_at > before.searches)
        found = np.flatnonzero(stale | (troubled & before.absorbed))
        rows: list[int] = found[np.argsort(-self._endangered_at[found], kind="stable")].tolist()
        for row in rows:
            placement = self._placement(row)
            if not placement.found or not before.stranded >= set(placement.stranded):
                self._endangered_at[row] = self._searches
                return row
        return None

    def placement(self, row: int) -> RestartPlacement:
        """Where a host's VMs would restart if it were lost."""
        self._catch_up()
        return self._placement(row)

    def known_placement(self, row: int) -> RestartPlacement:
        """The cached `placement` of a host that has just been found not to be protected."""
        return self._placements[row]

    def _refresh(self, among: Mask) -> None:
        for row in np.flatnonzero(self._stale(among)).tolist():
            self._placement(row)

    def _stale(self, among: Mask) -> Mask:
        """The hosts that need a search. Those that counting shows to be protected are cleared."""
        self._catch_up()
        if (stale := among & (self._good_until < self._shrinks)).any():
            counts, largest = self._roster.counts, self._roster.largest
            plain = self._roster.plain & ~self._with_terms
            passed = fit_at_largest(self._hosts, plain, counts, largest)
            safe = stale & ((counts == 0) | passed)
            if (safe & self._stranding).any():
                self._stranded = None
            self._failed[safe] = self._stranding[safe] = stale[safe] = False
        return stale

    def _placement(self, row: int) -> RestartPlacement:
        if self._good_until[row] >= self._shrinks:
            return self._placements[row]
        old = self._placements.get(row, _ABSORBED)
        self._keep_placement(row, placement := self.rehoming.find(self.guests(row).values(), row))
        self._searches += 1
        self._searched_at[row] = self._searches
        self._good_until[row] = self._shrinks + placement.slack if placement.found else math.inf
        if placement.stranded != old.stranded or bool(placement.stranded) != self._stranding[row]:
            self._stranded = None
        self._failed[row], self._stranding[row] = not placement.found, bool(placement.stranded)
        if placement.ruled:
            terms = self._snapshot.affinity.terms
            for vm, guest in self.guests(row).items():
                if guest.kind is not None and guest.kind.load_dependent:
                    self._hosts_by_rule.setdefault(None, set()).add(row)
                for term in terms.get(vm, ()):
                    self._hosts_by_rule.setdefault(term[1], set()).add(row)
        return placement

    def _keep_placement(self, row: int, placement: RestartPlacement) -> None:
        for target in self._placements.get(row, _ABSORBED).rows:
            self._room_used_by[target].pop(row, None)
        self._placements[row] = placement
        taken: dict[int, list[float]] = {}
        placed = zip(placement.hard, placement.rows, placement.parts, strict=False)
        for (_, kind), target, parts in placed:
            amounts = taken.setdefault(target, [0.0] * len(self._free))
            for name, units in kind.sample.shape + parts:
                amounts[self._positions[name]] += units
        for target, size in taken.items():
            self._room_used_by.setdefault(target, {})[row] = size

    def _catch_up(self) -> None:
        """Drop the placements that changes of room may have spoilt, or may have made possible."""
        free = room_of(self._hosts)
        if not (changed := (free != self._free).any(axis=0)).any():
            return
        self.rehoming.room_changed()
        self._drop_by_rule(None)
        for row in np.flatnonzero(changed).tolist():
            before = self._free[:, row]
            if (free[:, row] > before).any():
                self._good_until[self._failed] = _STALE
            if (free[:, row] < before).any():
                self._shrinks += 1
                self._drop_overbooked(row, np.maximum(free[:, row], 0))
        self._free = free

    def _drop_overbooked(self, row: int, room: Floats) -> None:
        if used_by := self._room_used_by.get(row):
            too_much = (np.array(list(used_by.values())) > room).any(axis=1)
            self._good_until[np.array(list(used_by))[too_much]] = _STALE

    def _drop_by_rule(self, subject: str | None) -> None:
        if rows := self._hosts_by_rule.get(subject):
            self._good_until[list(rows)] = _STALE

    def _set(self, row: int, vm: str, guest: HostedVM | None) -> None:
        self._snapshot.on_undo(self._put, row, vm, self.guests(row))
        guests = dict(self.guests(row))
        if guest is None:
            guests.pop(vm, None)
        else:
            guests[vm] = guest
        self._put(row, vm, guests)

    def _put(self, row: int, vm: str, guests: Mapping[str, HostedVM]) -> None:
        self._roster.put(row, guests)
        self._good_until[row] = _STALE
        self._drop_by_rule(None)
        for term in self._snapshot.affinity.terms.get(vm, ()):
            self._with_terms[row] = True
            self._drop_by_rule(term[1])
        self._drop_by_rule(vm)  # Its followers name it.
