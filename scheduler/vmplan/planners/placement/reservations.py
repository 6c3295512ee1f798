"""Room held on one host for a VM that fits nowhere, so that smaller ones do not starve it.

A cycle takes VMs by priority, and those with a reservation before their equals. At its turn such a
VM counts as if it were on its host. So a reservation holds only what its VM needs, and only
against VMs of no higher priority.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vmplan.backoff import backoff
from vmplan.cluster.columns import Mask
from vmplan.cluster.record import VMRecord
from vmplan.cluster.tuning import Tuning
from vmplan.planners.policy import Veto, filtered
from vmplan.planners.scorer import HostScorer, preferring

_MAX_DURATION_FACTOR = 1024
_AFTER_REFUSAL = 3600
UNRESERVED = {"reserved": None, "reserved_until": 0}


def duration(tuning: Tuning, record: VMRecord) -> float:
    """How long a VM's reservation lasts. It grows, so that it outlasts long-lived VMs at last."""
    first = tuning.reserve_for
    return backoff(record.lapses, first=first, longest=first * _MAX_DURATION_FACTOR)


class Reservations:
    def __init__(self, scorer: HostScorer) -> None:
        self._scorer = scorer
        self._snapshot = snapshot = scorer.snapshot
        self._priorities = np.full(len(snapshot.hosts.ids), -np.inf)
        """Of the reservation that each host had when the cycle began."""
        for record in snapshot.reserving:
            row = snapshot.hosts.rows[record.reserved or ""]
            self._priorities[row] = max(self._priorities[row], record.vm.priority)
        self._reserved = {record.reserved for record in snapshot.reserving}
        self._held = snapshot.hosts.only(())
        self._rested: Mask | None = None

    def precedence(self, record: VMRecord) -> int:
        """A VM's rank among those of its priority. A pinned VM goes before a host's reserver."""
        return 0 if record.vm.pin in self._reserved else 1 if record.reserved else 2

    def due(self, record: VMRecord) -> bool:
        """Whether a VM has a reservation, or has waited long enough for one."""
        tuning = self._scorer.tuning
        # Room is no use to a VM that is refused, as for a quota. But in time that may pass.
        refused_at = record.refused_at
        if refused_at is not None and self._scorer.now < refused_at + _AFTER_REFUSAL:
            return False
        old = self._scorer.now >= record.requested_at + tuning.reserve_after
        ready = old or record.vm.pin is not None
        return record.reserved is not None or (ready and tuning.reserve_for > 0)

    def hold(self, record: VMRecord, legal: Mask) -> dict[str, Any]:
        """Hold room for a VM that fits nowhere, if it can. Returns its record's changes."""
        hosts, now = self._snapshot.hosts, self._scorer.now
        if record.reserved is not None and now >= record.reserved_until:
            return {**UNRESERVED, "lapses": record.lapses + 1}
        mask = legal & hosts.fits(record.shape, hosts.usable)
        if record.vm.pin is None:
            mask &= ~self._held
        if record.reserved is not None and mask[row := hosts.rows[record.reserved]]:
            return self._take(record, row)
        if (chosen := self._choose(record, mask)) is None:
            return UNRESERVED if record.reserved else {}
        lasts = duration(self._scorer.tuning, record)
        self._take(record, chosen)
        return {"reserved": hosts.ids[chosen], "reserved_until": now + lasts}

    def _take(self, record: VMRecord, row: int) -> dict[str, Any]:
        self._snapshot.hosts.hold(row, record.shape)
        self._held[row] = True
        return {}

    def _choose(self, record: VMRecord, mask: Mask) -> int | None:
        scorer, hosts = self._scorer, self._snapshot.hosts
        if record.vm.pin is None:
            mask &= self._priorities < record.vm.priority
        if not mask.any() or not (mask := mask & self._rested_hosts()).any():
            return None
        try:
            mask = filtered(scorer.filters, record.vm, hosts, mask)
        except Veto:
            return None
        mask = preferring(mask, self._priorities == -np.inf)
        return int(np.where(mask, hosts.shortfall(record.shape), np.inf).argmin())

    def _rested_hosts(self) -> Mask:
        """A host whose reservation lapsed is left free for as long again, so none jams it."""
        if self._rested is None:
            until: Sequence[float] = [s.unreserved_until for s in self._snapshot.hosts.statuses]
            self._rested = np.array(until) <= self._scorer.now
        return self._rested
