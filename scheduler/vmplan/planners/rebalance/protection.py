"""Holds a rebalancing to N+1: the loss of a host that could be absorbed before it still can be."""

import contextlib
from collections.abc import Iterator

from vmplan.cluster.columns import Mask
from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.rule import Moment
from vmplan.planners.losses.rehoming import RestartPlacement
from vmplan.planners.snapshot import Snapshot
from vmplan.planners.survival import Survival


class Protection:
    """The N+1 check of a rebalancing.

    Create it while reservations are held, outside any trial, and before anything has moved.
    """

    def __init__(self, snapshot: Snapshot, cluster: Mask, *, regains: bool = False) -> None:
        self._snapshot, self._cluster = snapshot, cluster
        self.regains = regains
        """Whether an unprotected host is to be repaired."""
        with self._without_reservations():
            self.survival = Survival(snapshot)
            self._baseline = self.survival.baseline(cluster)
        self.refusals = 0
        """How many steps it has refused."""
        self.in_the_way = False
        """Whether it has refused a step since the last one that was kept."""
        self.waived = False
        """Whether steps go ahead regardless, as they repair a hard rule or an overfull host."""

    def holds(self) -> bool:
        with self._without_reservations():
            return self.survival.endangered(self._baseline) is None

    def placement(self, row: int) -> RestartPlacement:
        with self._without_reservations():
            return self.survival.placement(row)

    def absorbs(self, row: int) -> bool:
        """Whether a host's loss is absorbed, and not because one more VM is stranded."""
        placement = self.placement(row)
        return placement.found and self._baseline.stranded >= set(placement.stranded)

    def unabsorbed(self) -> list[tuple[int, RestartPlacement]]:
        """The hosts that are unprotected for another reason than stranded VMs."""
        with self._without_reservations():
            placements = self.survival.unprotected(self._cluster)
            return [(row, placement) for row, placement in placements if not placement.found]

    def refuse(self) -> None:
        self.refusals += 1
        self.in_the_way = True

    def note_step(self) -> None:
        self._snapshot.on_undo(self._undo_step, self.in_the_way)
        self.in_the_way = False

    def give_up_lost(self) -> None:
        """From here on, keep only the protection that is left."""
        self._keep(self._baseline.absorbed)

    def keep_gained(self) -> None:
        """From here on, keep all the protection that there is now."""
        self._keep(self._cluster)

    def may_return(self, record: VMRecord) -> bool:
        """Whether a VM could restart in its present room, if that were kept for it after a move."""
        snapshot, hosts, host = self._snapshot, self._snapshot.hosts, record.host or ""
        row = hosts.rows[host]
        kind = self.survival.guests(row)[record.vm.id].kind
        if kind is None or kind.load_dependent or not hosts.schedulable[row]:
            return False
        if not hosts.fits_on(row, tuple((name, 0) for name, _ in record.footprint)):
            return False
        if hosts.binds(record) and hosts.parts.layouts[row].why_unsuited(record.need):
            return False
        return snapshot.plain(record) or not snapshot.forbids(record, host, Moment.PLAN)

    def begin(self, record: VMRecord, target: int, *, covered: bool) -> None:
        """Count a move that may or may not be made. The snapshot books its room on both hosts.

        A `covered` VM is sure of the room on one host if the other is lost, so it needs no more.
        Any other counts as a VM of both.
        """
        hosts = self._snapshot.hosts
        if covered:
            self.survival.remove(record.vm.id, hosts.rows[record.host or ""])
        else:
            self.survival.add(record._replace(host=hosts.ids[target]), target)

    def _keep(self, among: Mask) -> None:
        before = self._baseline
        with self._without_reservations():
            now = self.survival.baseline(among)
        self._baseline = now._replace(stranded=before.stranded | now.stranded)
        self._snapshot.on_undo(setattr, self, "_baseline", before)

    def _undo_step(self, in_the_way: bool) -> None:
        self.in_the_way |= in_the_way

    @contextlib.contextmanager
    def _without_reservations(self) -> Iterator[None]:
        """Count reserved room as free, since restarts go before reservations."""
        hosts = self._snapshot.hosts
        for room in self._snapshot.reserved:
            hosts.hold(hosts.rows[room.host], room.shape, -1)
        try:
            yield
        finally:
            for room in self._snapshot.reserved:
                hosts.hold(hosts.rows[room.host], room.shape)
