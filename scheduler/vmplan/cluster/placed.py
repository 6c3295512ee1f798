"""A summary of the VMs that have a host, from which most hosts can be cleared for N+1 at once."""

from collections import Counter

from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape
from vmplan.cluster.tally import tally


class PlacedVMs:
    def __init__(self) -> None:
        self.shapes: Counter[Shape] = Counter()
        self.bound_to_cluster: Counter[tuple[str, str]] = Counter()
        """By host and cluster, how many of the host's VMs may run only in that cluster."""
        self.special: set[str] = set()
        """The VMs that need more of another host than room: they have rules, cells or a resize."""
        self.special_on: Counter[str] = Counter()
        """How many of those each host has."""

    def add(self, record: VMRecord, *, plain: bool) -> None:
        self._count(record, +1)
        if not plain or record.vm.cells or record.resizing:
            self.special.add(record.vm.id)
            tally(self.special_on, record.host or "", +1)

    def remove(self, record: VMRecord) -> None:
        self._count(record, -1)
        if record.vm.id in self.special:
            self.special.remove(record.vm.id)
            tally(self.special_on, record.host or "", -1)

    def _count(self, record: VMRecord, change: int) -> None:
        tally(self.shapes, record.shape, change)
        if record.vm.cluster is not None:
            tally(self.bound_to_cluster, (record.host or "", record.vm.cluster), change)
