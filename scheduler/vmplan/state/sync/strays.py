"""The strays that one inventory shows: copies of VMs that take up room, but are not booked."""

from collections import defaultdict
from collections.abc import Callable
from typing import Literal

from vmplan.cluster.facts import Unmanaged
from vmplan.cluster.hardware import CELLS, Allocation
from vmplan.cluster.host_status import Stray
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.resources import Shape, shape_of


class Strays:
    """Collects strays. The hosts' records change only in `store`."""

    def __init__(self, inventory: Inventory, now: float) -> None:
        self._inventory = inventory
        self._now = now
        self._found: defaultdict[str, dict[str, Stray]] = defaultdict(dict)

    def known(self, vm: str, host: str) -> Stray | None:
        """A stray that an earlier inventory has recorded."""
        return self._inventory.strays.get(vm, {}).get(host)

    def keep(self, host: str, stray: Stray) -> None:
        self._found[host][stray.vm] = stray

    def add(
        self,
        vm: str,
        host: str,
        size: Shape,
        listed: Literal["running", "off"],
        why: str,
        *,
        alerts: bool,
    ) -> None:
        parts = self._parts(vm, host, size, {})
        self.keep(host, Stray(vm, size, listed, why, alerts, self._now, parts))

    def add_unmanaged(self, vm: Unmanaged, host: str) -> None:
        why, size = vm.reason or "its back end says so", shape_of(vm.resources)
        parts = self._parts(vm.id, host, size, vm.allocation)
        self.keep(host, Stray(vm.id, size, "unmanaged", why, not vm.excluded, self._now, parts))

    def store(self, began_at: float, lists_all: Callable[[str, str], bool]) -> None:
        """Record the strays on their hosts. An old one stays until an inventory shows it gone.

        `lists_all` says whether the inventory has all the VMs of one kind on a host.
        """
        inventory = self._inventory
        for host in sorted({*self._found, *inventory.with_strays}):
            book, strays = inventory.hosts[host], self._found[host]
            for old in book.status.strays:
                if old.vm in strays:
                    strays[old.vm] = strays[old.vm]._replace(seen_at=old.seen_at)
                elif old.seen_at > began_at or not lists_all(old.listed, host):
                    strays[old.vm] = old
            # A VM that is recorded on this host has its room already.
            kept = (strays[vm] for vm in sorted(strays) if vm not in book.residents)
            inventory.set_status(host, strays=tuple(kept))

    def _parts(self, vm: str, host: str, size: Shape, stated: Allocation) -> Shape:
        """The cells and devices that a stray is said to have, or that its record had."""
        need = size, len(stated.get(CELLS, ())) or None
        if stated and (parts := self._inventory.hosts[host].layout.given(need, stated)):
            return parts
        if (record := self._inventory.vms.get(vm)) is not None and record.home == host:
            return record.parts
        known = self.known(vm, host)
        return () if known is None else known.parts
