"""Room held on one host for a VM that fits nowhere, so that smaller VMs do not starve it.

A cycle takes VMs by priority, and within a priority those with a reservation come first. When such
a VM's turn comes, it is booked as if it were on its host. So a reservation holds only what its VM
needs, and only against VMs of no higher priority.
"""

import functools
import math
from collections import Counter
from collections.abc import Hashable

import numpy as np

from vmplan.backoff import backoff
from vmplan.cluster.columns import Floats, Mask, preferring
from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.rule import Check
from vmplan.cluster.rules.ruleset import allowed
from vmplan.cluster.tuning import Tuning
from vmplan.planners.feasibility import Feasibility
from vmplan.planners.policy import Veto
from vmplan.planners.proposal import Unplaced

_MAX_DURATION_FACTOR = 1024
_SHARE_OF_A_KIND, _LEAST_OF_A_KIND = 0.1, 3
"""How many hosts like VMs may reserve. More would leave room idle all over a busy cluster."""
_AFTER_REFUSAL = 3600
"""How long a VM reserves nothing after its back end refused it for nobody's fault."""


def duration(tuning: Tuning, record: VMRecord) -> float:
    """How long a VM's reservation lasts. It doubles, so as to outlast long-lived VMs in the end."""
    first = tuning.reserve_for
    return backoff(record.lapses, first=first, longest=first * _MAX_DURATION_FACTOR)


class Reservations:
    def __init__(self, feasibility: Feasibility) -> None:
        self._feasibility = feasibility
        self._snapshot = snapshot = feasibility.snapshot
        self._now = feasibility.now
        self._priorities = np.full(len(snapshot.hosts.ids), -np.inf)
        """Of the reservation that each host had when the cycle began."""
        for record in snapshot.reserving:
            row = snapshot.hosts.rows[record.reserved or ""]
            self._priorities[row] = max(self._priorities[row], record.vm.priority)
        self._reserved = {record.reserved for record in snapshot.reserving}
        self._counts: Counter[Hashable] = Counter()
        self.held = snapshot.hosts.only(())
        """The hosts on which this cycle has booked a reservation so far."""

    def precedence(self, record: VMRecord) -> int:
        """A VM's rank within its priority. A VM pinned to a reserved host goes before reservers."""
        if record.hard_pin in self._reserved:
            return 0
        return 1 if record.reserved else 2

    def due(self, record: VMRecord) -> bool:
        """Whether a VM has a reservation, or has waited long enough for one."""
        tuning = self._feasibility.tuning
        # Room is no use to a VM that its back end refuses, as for a quota. In time that may pass.
        if record.refused_at is not None and self._now < record.refused_at + _AFTER_REFUSAL:
            return False
        if record.reserved is not None:
            return True
        old_enough = self._now >= record.requested_at + tuning.reserve_after
        return tuning.reserve_for > 0 and (old_enough or record.hard_pin is not None)

    def hold(self, record: VMRecord, checks: list[Check]) -> Unplaced:
        """Keep, move or make the reservation of a VM that fits nowhere."""
        hosts = self._snapshot.hosts
        if record.reserved is not None and self._now >= record.reserved_until:
            return Unplaced(record, lapsed=True)
        mask = allowed(checks, hosts.fits(record.shape, hosts.usable) & hosts.schedulable)
        if record.hard_pin is None:
            mask &= ~self.held
        if record.reserved is not None and mask[row := hosts.rows[record.reserved]]:
            self._take(record, row)
            return Unplaced(record, reserved=record.reserved, reserved_until=record.reserved_until)
        if self._enough_like(record) or (chosen := self._choose(record, mask)) is None:
            return Unplaced(record)
        self._take(record, chosen)
        until = self._now + duration(self._feasibility.tuning, record)
        return Unplaced(record, reserved=hosts.ids[chosen], reserved_until=until)

    def next_chance(self, record: VMRecord) -> float:
        """When time alone may next change what a VM has reserved."""
        return record.reserved_until if record.reserved else self._next_reservable_at

    def _take(self, record: VMRecord, row: int) -> None:
        self._snapshot.hosts.hold(row, record.shape)
        self.held[row] = True
        self._counts[self._kind(record)] += 1

    def _kind(self, record: VMRecord) -> Hashable:
        """VMs of one kind can use each other's room."""
        vm = record.vm
        if not self._snapshot.plain(record):
            return vm.id
        return record.shape, record.cluster, vm.priority, vm.application

    def _enough_like(self, record: VMRecord) -> bool:
        """Whether older VMs of its kind reserve so many hosts that it can wait for its turn."""
        most = max(_LEAST_OF_A_KIND, len(self.held) * _SHARE_OF_A_KIND)
        return self._counts[self._kind(record)] >= most

    def _choose(self, record: VMRecord, mask: Mask) -> int | None:
        if record.hard_pin is None:
            mask &= self._priorities < record.vm.priority
        if not mask.any():
            return None
        try:
            mask = self._feasibility.feasible(record, mask & (self._reservable_at <= self._now), ())
        except Veto:
            return None
        if not mask.any():
            return None
        mask = preferring(mask, self._priorities == -np.inf)
        if record.vm.image is not None:
            mask = preferring(mask, self._snapshot.starts.served(record.vm.image))
        return int(np.where(mask, self._snapshot.hosts.shortfall(record.shape), np.inf).argmin())

    @functools.cached_property
    def _reservable_at(self) -> Floats:
        """After a reservation lapses, its host stays unreserved for as long again."""
        return np.array([status.unreserved_until for status in self._snapshot.hosts.statuses])

    @functools.cached_property
    def _next_reservable_at(self) -> float:
        return min(self._reservable_at[self._reservable_at > self._now].tolist(), default=math.inf)
