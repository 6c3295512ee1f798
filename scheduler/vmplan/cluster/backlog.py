"""Which waiting VMs the next cycle tries.

A VM that fits nowhere is *blocked*: the planner says what could help it, and no cycle looks at it
until that has happened. VMs with the same condition are filed together, so a large backlog costs a
fresh request almost nothing.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Columns, Mask
from vmplan.cluster.record import VMRecord
from vmplan.cluster.wakeups import Wake, Wakeup

_WAKE_ALL = frozenset({(Wake.HOSTS_OR_QUEUES, None), (Wake.REFUSED, None), (Wake.SAFETY_NET, None)})


class WakeCondition(NamedTuple):
    """What could help a blocked VM. Any one of these unblocks it."""

    hosts: int
    """Room on one of these hosts, as bits by row. Whatever changes the rows wakes every VM."""
    events: frozenset[Wakeup] = frozenset()
    until: float = math.inf
    """The first cycle from this time on."""
    may_reserve_at: float = math.inf
    """The same, for a VM that is still too new to reserve a host."""

    def is_met(self, freed: int, events: set[Wakeup], now: float) -> bool:
        due = self.until <= now or self.may_reserve_at <= now
        return due or bool(self.hosts & freed or self.events & events)


def bits(mask: Mask) -> int:
    return int.from_bytes(np.packbits(mask).tobytes())


class Backlog:
    def __init__(self) -> None:
        self.active: dict[str, None] = {}
        """The waiting VMs that are not blocked."""
        self._conditions: dict[str, WakeCondition] = {}
        self._blocked: dict[WakeCondition, dict[str, None]] = {}
        self._changed: set[str] = set()
        """The VMs that have changed since the running cycle took its snapshot."""

    def activate(self, vm: str) -> None:
        """A VM has begun to wait, or its record has changed while it waits."""
        self._unblock(vm)
        self.active[vm] = None
        self._changed.add(vm)

    def remove(self, vm: str) -> None:
        self._unblock(vm)
        self.active.pop(vm, None)
        self._changed.discard(vm)

    def block(self, vms: Iterable[str], condition: WakeCondition) -> None:
        """Take in a cycle's verdict. It does not hold for a VM that has changed meanwhile."""
        for vm in vms:
            if vm in self.active and vm not in self._changed:
                del self.active[vm]
                self._conditions[vm] = condition
                self._blocked.setdefault(condition, {})[vm] = None

    def reserve_times(self) -> list[float]:
        """When the blocked VMs that were too new to reserve a host may do so."""
        return [each.may_reserve_at for each in self._blocked if each.may_reserve_at < math.inf]

    def begin_cycle(
        self,
        events: set[Wakeup],
        reserving: Mapping[str, VMRecord],
        columns: Callable[[], Columns],
        now: float,
    ) -> None:
        """Unblock the VMs that the events since the last cycle, or the time, could have helped."""
        self._changed.clear()
        if not self._blocked:
            return
        if not _WAKE_ALL.isdisjoint(events):
            self._unblock_all(list(self._blocked))
            return
        hosts = {subject for reason, subject in events if reason is Wake.ROOM and subject}
        while True:
            freed = bits(columns().only(map(str, hosts)))
            self._unblock_all([each for each in self._blocked if each.is_met(freed, events, now)])
            # A VM that is tried again may give up its reservation, which frees room in turn.
            tried = (record for vm, record in reserving.items() if vm in self.active)
            reserved = {record.reserved for record in tried if record.reserved}
            if reserved <= hosts:
                return
            hosts |= reserved

    def unblock_followers(
        self, reserving: Iterable[str], followers_of: Callable[[str], Iterable[str]]
    ) -> None:
        """Followers are in their leader's cycle, so that they get its host before others do."""
        leaders = [*self.active, *reserving] if self._blocked else []
        for leader in leaders:
            for follower in followers_of(leader):
                if follower not in self.active:
                    self._unblock(follower)
                    self.active[follower] = None
                    leaders.append(follower)

    def _unblock_all(self, conditions: list[WakeCondition]) -> None:
        for condition in conditions:
            for vm in self._blocked.pop(condition):
                del self._conditions[vm]
                self.active[vm] = None

    def _unblock(self, vm: str) -> None:
        if (condition := self._conditions.pop(vm, None)) is not None:
            del self._blocked[condition][vm]
            if not self._blocked[condition]:
                del self._blocked[condition]
