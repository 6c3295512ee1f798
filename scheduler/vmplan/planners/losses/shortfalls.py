"""Losses that are not absorbed as it is: the VMs that could still restart are looked after.

The others are *written off*: the N+1 check goes on as if they would stay down. Each cycle decides
that anew, so room that has come free goes to them first.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Mask
from vmplan.cluster.record import VMRecord
from vmplan.planners.losses.rehoming import Rehoming, RestartPlacement
from vmplan.planners.losses.roster import HostedVM, Kind
from vmplan.planners.snapshot import Snapshot
from vmplan.planners.survival import Survival


class _Shortfall(NamedTuple):
    written_off: Mapping[str, HostedVM]
    later: Set[str] | None
    """The VMs that could not restart even once the `leaving` have left, if there are any."""


class Shortfalls:
    """The VMs that are written off, by host. Undoing a snapshot's trial counts them again."""

    def __init__(self, snapshot: Snapshot, survival: Survival) -> None:
        released = (vm for vm in snapshot.busy if snapshot.vms[vm].released)
        self.leaving = {*released, *(vm for vm, _ in snapshot.inbound)}
        """The VMs that are to give up their room on their record's host: they move or end."""
        self._snapshot = snapshot
        self._survival = survival
        self._by_row: Mapping[int, _Shortfall] = {}

    def __contains__(self, row: int) -> bool:
        return row in self._by_row

    def write_off(self, row: int) -> None:
        """Stop counting the VMs that could not restart, for a host that is not protected."""
        survival, later = self._survival, None
        if leavers := self._leavers():
            with self._settled(leavers) as rehoming:
                later = self._left_out(rehoming, self._staying(row), row)
        guests, placement = survival.guests(row), survival.placement(row)
        names = self._left_out(survival.rehoming, list(guests.values()), row, placement)
        written_off = {**self._written_off(row), **{vm: guests[vm] for vm in sorted(names)}}
        survival.count_as(row, {vm: HostedVM(guests[vm].record, None) for vm in sorted(names)})
        self._set({**self._by_row, row: _Shortfall(written_off, later)})

    def write_back(self) -> None:
        """Count every VM again."""
        for row in self._by_row:
            self._survival.count_as(row, self._written_off(row))
        self._set({})

    def worse_later(self, among: Mask) -> tuple[int, RestartPlacement] | None:
        """A host that would be worse off once the `leaving` have left.

        A move takes room on both its hosts, so a loss may be short of room only until it ends.
        """
        due = {r: s.later for r, s in self._by_row.items() if s.later is not None and among[r]}
        if due:
            with self._settled(self._leavers()) as rehoming:
                for row, later in due.items():
                    placement = rehoming.find(_without(self._staying(row), later), row)
                    if not placement.found:
                        return row, placement
        return None

    def _set(self, by_row: Mapping[int, _Shortfall]) -> None:
        self._snapshot.on_undo(setattr, self, "_by_row", self._by_row)
        self._by_row = by_row

    def _written_off(self, row: int) -> dict[str, HostedVM]:
        """A host's written-off VMs, less those that have left it since."""
        known, guests = self._by_row.get(row), self._survival.guests(row)
        return {vm: g for vm, g in known.written_off.items() if vm in guests} if known else {}

    def _leavers(self) -> list[VMRecord]:
        rows, guests = self._snapshot.hosts.rows, self._survival.guests
        records = (self._snapshot.vms[vm] for vm in sorted(self.leaving))
        return [r for r in records if r.host is not None and r.vm.id in guests(rows[r.host])]

    def _staying(self, row: int) -> list[HostedVM]:
        host, vms = self._snapshot.hosts.ids[row], self._snapshot.vms
        guests = {**self._survival.guests(row), **self._written_off(row)}
        return [g for vm, g in guests.items() if not (vm in self.leaving and vms[vm].host == host)]

    @contextlib.contextmanager
    def _settled(self, leavers: Sequence[VMRecord]) -> Iterator[Rehoming]:
        with self._snapshot.trial():
            for record in leavers:
                self._snapshot.depart(record)
            yield Rehoming(self._snapshot)

    def _left_out(
        self,
        rehoming: Rehoming,
        guests: Sequence[HostedVM],
        row: int,
        placement: RestartPlacement | None = None,
    ) -> set[str]:
        """VMs without which the rest can restart. The most urgent and the largest are kept."""
        placement, out = placement or rehoming.find(guests, row), set[str]()
        while placement.homeless:
            out.update(placement.homeless)
            placement = rehoming.find(_without(guests, out), row)
        if placement.found:
            return out
        terms, full = self._snapshot.affinity.terms, set[Kind]()
        whole = np.maximum(self._snapshot.hosts.capacity_table.sum(1), 1)
        hard = sorted(placement.hard, key=lambda e: (-e[0].vm.priority, -max(e[1].size / whole)))
        out.update(record.vm.id for record, _ in hard)
        halves = [hard[len(hard) // 2 :], hard[: len(hard) // 2]]
        while halves:
            if not (some := [each for each in halves.pop() if each[1] not in full]):
                continue
            rest = out.difference(record.vm.id for record, _ in some)
            if rehoming.find(_without(guests, rest), row).found:
                out = rest
            elif len(some) > 1:
                halves += some[len(some) // 2 :], some[: len(some) // 2]
            elif some[0][0].vm.id not in terms:
                full.add(some[0][1])
        return out


def _without(guests: Sequence[HostedVM], names: Set[str]) -> list[HostedVM]:
    return [HostedVM(g.record, None) if g.record.vm.id in names else g for g in guests]
