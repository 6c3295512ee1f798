"""Every placed VM as numpy columns, to find in one pass those whose move could help another.

These are sieves. They pass every VM that could help, and a few that cannot.
"""

import functools
from collections.abc import Callable

import numpy as np

from vmplan.cluster.columns import Floats, Ints, Mask
from vmplan.cluster.part_columns import PartColumns
from vmplan.cluster.parts import Need, in_cell, on_device
from vmplan.cluster.record import RESIDENT
from vmplan.cluster.resources import SCALE, total
from vmplan.cluster.rules.affinity_index import Term
from vmplan.cluster.rules.rule import Rivalry
from vmplan.planners.moves.groups import MoveGroup
from vmplan.planners.snapshot import Snapshot


class Bystanders:
    """One column for each property of the placed VMs, in the order of `records`.

    The hosts' free room is not copied, but read from the snapshot at each call.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, hosts = snapshot, snapshot.hosts
        self.records = [record for record in snapshot.vms.values() if record.state in RESIDENT]
        self.rows: Ints = np.array([hosts.rows[r.host or ""] for r in self.records], np.int64)
        needs: dict[Need, int] = {}
        kinds = np.array([needs.setdefault(r.need, len(needs)) for r in self.records], np.int64)
        self._sizes = hosts.tabulate([dict(shape) for shape, _ in needs])[:, kinds]
        self._cells = np.array([cells or np.inf for _, cells in needs])[kinds]
        largest = np.maximum(hosts.capacity_table.max(axis=1, keepdims=True), 1)
        self.bulk: Floats = (self._sizes / largest).sum(axis=0)
        """Each VM's size as one number."""
        self._members: dict[Term, Ints] = {}

    def free_enough(self, members: MoveGroup) -> Mask:
        """The VMs without which their own host would have room for a group."""
        hosts, enough = self._snapshot.hosts, np.ones(len(self.records), np.bool_)
        for name, units in total(member.shape for member in members):
            sizes = self._sizes[hosts.resources.index(name)]
            enough &= hosts.free[name][self.rows] + sizes >= units
        for member in filter(hosts.binds, members):
            if enough.any():
                room = {name: self._left_by_each(name) for name in hosts.names_for(member)}
                enough &= self._layouts.fit(member.need, room)
        return enough

    def weights(self, rivalry: Rivalry) -> Floats:
        """By how much each VM's departure lowers the count of rivals in its place."""
        weights = np.zeros(len(self.records))
        for term in rivalry.terms:
            weights[self._having(term)] += 1
        if rivalry.exempt is not None:
            weights[self._having(rivalry.exempt)] -= 1
        return weights

    def without_room(self, which: Mask, among: Mask) -> Ints:
        """The VMs of `which` for which no host of `among` in their cluster has room.

        A host is skipped if one that was tried has as much of everything, so few are tried.
        """
        hosts, vms = self._snapshot.hosts, np.flatnonzero(which)
        clusters, left = hosts.clusters()[1], []
        asked, free = self._with_pieces(vms)
        for cluster in np.unique(clusters[self.rows[vms]]):
            here = clusters[self.rows[vms]] == cluster
            some, sizes, room = vms[here], asked[:, here], free[:, among & (clusters == cluster)]
            while room.size and some.size:
                most = room[:, [room.sum(axis=0).argmax()]]
                larger = (sizes > most).any(axis=0)
                some, sizes = some[larger], sizes[:, larger]
                room = room[:, (room > most).any(axis=0)]
            left += some.tolist()
        # One whose description names another cluster goes there.
        homes = [hosts.hosts[row].cluster for row in self.rows[left].tolist()]
        stay = [self.records[vm].vm.cluster in (None, c) for vm, c in zip(left, homes, strict=True)]
        return np.array(left, np.int64)[np.array(stay, np.bool_)]

    def _with_pieces(self, vms: Ints) -> tuple[Floats, Floats]:
        """Some VMs' sizes and the hosts' room, with rows for the most in one cell or device."""
        hosts, parts = self._snapshot.hosts, self._snapshot.hosts.parts
        sizes = dict(zip(hosts.resources, self._sizes[:, vms], strict=True))
        asked, free = list(sizes.values()), list(hosts.free_table)

        def add(name: str, piece: Floats, counts: Ints, part: Callable[[str, int], str]) -> None:
            most = np.max([hosts.free[part(name, slot)] for slot in range(counts.max())], axis=0)
            asked.append(piece)
            free.append(np.where(counts > 0, most, hosts.free[name]))

        for name in sorted(parts.in_cells.keys() & sizes.keys()):
            add(name, sizes[name] / self._cells[vms], parts.cells * parts.in_cells[name], in_cell)
        for name, counts in parts.devices.items():
            add(name, np.minimum(sizes[name], SCALE), counts, on_device)
        return np.array(asked), np.maximum(free, 0)

    def _left_by_each(self, name: str) -> Floats:
        """For each VM, what its host would have free of a part without it."""
        room = self._snapshot.hosts.free[name][self.rows]
        if name in self._holders:
            vms, units = self._holders[name]
            room[vms] += units
        return room

    @functools.cached_property
    def _holders(self) -> dict[str, Ints]:
        """By part, the VMs that have some of it, and how much."""
        found: dict[str, list[tuple[int, int]]] = {}
        for position, record in enumerate(self.records):
            for name, units in record.parts:
                found.setdefault(name, []).append((position, units))
        return {name: np.array(each, np.int64).T for name, each in found.items()}

    @functools.cached_property
    def _layouts(self) -> PartColumns:
        """The cells and devices of each VM's host."""
        layouts = self._snapshot.hosts.parts.layouts
        return PartColumns([layouts[row] for row in self.rows.tolist()])

    def _having(self, term: Term) -> Ints:
        if term not in self._members:
            members, positions = self._snapshot.affinity.members(term), self._positions
            found = [positions[vm] for vm in members if vm in positions]
            self._members[term] = np.array(found, np.int64)
        return self._members[term]

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {record.vm.id: position for position, record in enumerate(self.records)}
