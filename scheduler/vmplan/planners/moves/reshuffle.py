"""A drain's last resort: try every short sequence of moves among the hosts with the most room.

The VMs that make way are *bystanders*. A VM that leaves a drained host frees no room that another
may use, so those VMs move last, and only the bystanders' order is searched. No VM moves twice.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape, total
from vmplan.cluster.rules.terms import ties
from vmplan.planners.moves.groups import MoveGroup
from vmplan.planners.moves.search import MigrationSearch
from vmplan.planners.proposal import Migration
from vmplan.planners.snapshot import Snapshot

_MAX_HOSTS = 6
_MAX_BYSTANDERS = 4


def reshuffle(
    snapshot: Snapshot, search: MigrationSearch, groups: Sequence[MoveGroup]
) -> list[Migration] | None:
    """Move all the groups, after as few moves of other VMs as possible. Call it within a trial."""
    hosts = snapshot.hosts
    need = total(member.shape for members in groups for member in members)
    if not need or any(np.maximum(hosts.free[n], 0)[hosts.schedulable].sum() < u for n, u in need):
        return None
    return _Reshuffle(snapshot, search, groups).shortest()


class _Reshuffle:
    def __init__(
        self, snapshot: Snapshot, search: MigrationSearch, groups: Sequence[MoveGroup]
    ) -> None:
        self._snapshot, self._search, self._groups = snapshot, search, groups
        hosts, first = snapshot.hosts, groups[0][0]
        cluster = hosts.hosts[hosts.rows[first.host or ""]].cluster
        rows = np.flatnonzero(hosts.schedulable & hosts.in_cluster(cluster))
        nearest = rows[np.argsort(hosts.shortfall(first.shape)[rows], kind="stable")][:_MAX_HOSTS]
        self._among = hosts.only(hosts.ids[row] for row in nearest)
        self._bystanders = [
            record
            for row in nearest
            for record in snapshot.residents(hosts.ids[row])
            if search.movable([record]) and not any(ties(record.vm, snapshot.affinity))
        ]
        self._seen: set[frozenset[tuple[str, str, Shape]]] = set()

    def shortest(self) -> list[Migration] | None:
        for length in range(1, _MAX_BYSTANDERS + 1):
            self._seen.clear()
            if moves := self._extend([], length):
                return moves
        return None

    def _extend(self, path: list[Migration], length: int) -> list[Migration] | None:
        """Extend `path` to `length` moves of bystanders, and then try to move the groups."""
        snapshot, last = self._snapshot, tuple(move.record.vm.id for move in path[-1:])
        if len(path) == length:
            found = self._search.relocate(self._groups, tight=True)
            moves = [m._replace(after=m.after or last) for group in found or () for m in group]
            return path + moves if moves else None
        for record, row, parts in self._steps():
            longer = [*path, Migration(record, snapshot.hosts.ids[row], last, parts)]
            if (key := frozenset((m.record.vm.id, m.host, m.parts) for m in longer)) in self._seen:
                continue
            self._seen.add(key)
            self._search.effort -= 1
            with snapshot.trial() as keep:
                snapshot.arrive(record, row, parts)
                snapshot.depart(record)
                if self._search.effort > 0 and (whole := self._extend(longer, length)):
                    keep()
                    return whole
        return None

    def _steps(self) -> Iterator[tuple[VMRecord, int, Shape]]:
        """Each legal move of a bystander. Of a host's interchangeable VMs, only one is tried."""
        snapshot, kinds = self._snapshot, set()
        for record in self._bystanders:
            alike = snapshot.plain(record) and not self._search.filtered
            place = record.host, record.parts, record.vm.cluster
            kind = (record.need, place) if alike else record.vm.id
            if self._search.effort <= 0 or record.vm.id in snapshot.busy or kind in kinds:
                continue
            kinds.add(kind)
            if (snapshot.hosts.fits(record.shape) & self._among).any():
                rows = np.flatnonzero(self._search.targets(record)[0] & self._among)
                for row in rows.tolist():
                    yield from ((record, row, parts) for parts in snapshot.hosts.ways(row, record))
