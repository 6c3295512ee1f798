"""The bound on the room that VMs' reservations keep idle.

In each cluster and each resource, that is `reserve_share` of all there is, or one host's worth if
that is more. Where reservations would hold more, the weakest give way: first those where no room is
expected, then those of lower priority, and then the youngest. So the strongest one always stays.
"""

from collections.abc import Callable

import numpy as np

from vmplan.cluster.columns import Columns, Floats, Mask
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape

_Rank = tuple[bool, int, int]


class IdleRoom:
    def __init__(
        self, hosts: Columns, share: float, expects: Callable[[VMRecord, int], bool]
    ) -> None:
        """`expects` says whether a VM can expect room on a row. It is costly, and seldom asked."""
        self._hosts = hosts
        self._expects = expects
        names, self._cluster_of = hosts.clusters()
        usable = hosts.usable_table * hosts.schedulable
        self._bound = np.zeros((len(names), len(usable)))
        """Indexed by `[cluster, resource]`."""
        np.maximum.at(self._bound, self._cluster_of, usable.T)
        for resource, column in enumerate(usable):
            whole = np.bincount(self._cluster_of, column, len(names))
            np.maximum(self._bound[:, resource], whole * share, out=self._bound[:, resource])
        self._spent = np.zeros_like(self._bound)
        self._held: dict[str, tuple[VMRecord, int, Floats]] = {}
        self._ranks: dict[str, _Rank] = {}

    @property
    def exceeded(self) -> bool:
        return bool((self._spent > self._bound).any())

    def add(self, record: VMRecord, row: int) -> None:
        """Count a reservation, before it is booked in the hosts' columns."""
        idle = np.clip(self._hosts.free_table[:, row], 0, self._need(record.shape))
        self._held[record.vm.id] = record, row, idle
        self._spent[self._cluster_of[row]] += idle

    def remove(self, vm: str) -> None:
        if vm in self._held:
            _, row, idle = self._held.pop(vm)
            self._spent[self._cluster_of[row]] -= idle
            self._ranks.pop(vm, None)

    def drop_weakest(self) -> set[str]:
        """Remove the weakest reservations until the bound holds. Returns their VMs."""
        if not self.exceeded:
            return set()
        left, dropped = self._bound.copy(), set[str]()
        for vm in sorted(self._held, key=self._rank):
            _, row, idle = self._held[vm]
            if (idle <= left[self._cluster_of[row]]).all():
                left[self._cluster_of[row]] -= idle
            else:
                dropped.add(vm)
        for vm in dropped:
            self.remove(vm)
        return dropped

    def affordable(self, record: VMRecord, *, displacing: bool) -> Mask:
        """The hosts that a VM may reserve. With `displacing`, weaker reservations do not count."""
        left = self._bound - self._spent
        if displacing:
            for vm, (_, row, idle) in self._held.items():
                if self._rank(vm) > (False, -record.vm.priority, record.order):
                    left[self._cluster_of[row]] += idle
        idle = np.clip(self._hosts.free_table.T, 0, self._need(record.shape))
        return np.asarray((idle <= np.maximum(left, 0)[self._cluster_of]).all(axis=1))

    def _need(self, shape: Shape) -> Floats:
        return self._hosts.tabulate([dict(shape)])[:, 0]

    def _rank(self, vm: str) -> _Rank:
        if vm not in self._ranks:
            record, row, _ = self._held[vm]
            self._ranks[vm] = not self._expects(record, row), -record.vm.priority, record.order
        return self._ranks[vm]
