"""The VMs whose `ttl` is about to end. No VM is evicted for room that they will free.

A request counts only on ends that come before a fixed time, so it cannot be put off for ever.
"""

import functools
import heapq
import math
from collections.abc import Callable, Collection

import numpy as np

from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import total
from vmplan.planners.placement.ties import Room
from vmplan.planners.snapshot import Snapshot
from vmplan.planners.tenancy.victims import RoomNeed
from vmplan.tenants.queues import ancestry
from vmplan.tenants.snapshot import TenantSnapshot

_SOONEST = 256
"""How many of the VMs whose `ttl` ends soonest one cycle looks at."""


class EndingVMs:
    def __init__(self, snapshot: Snapshot, tenants: TenantSnapshot) -> None:
        self._snapshot = snapshot
        self._tenants = tenants

    def take(
        self, need: RoomNeed, by: float, rows_with: Callable[[Room], Collection[int] | None]
    ) -> list[VMRecord]:
        """VMs that end by some time, and so make room for a request. Each is returned once.

        `rows_with` finds the request's hosts, given that much more room.
        """
        hosts, shape = self._snapshot.hosts, need.record.shape
        staying = (r for vm, r in self._soonest.items() if vm not in self._snapshot.busy)
        if not (ending := [record for record in staying if _end_of(record) <= by]):
            return []
        at = np.array([hosts.rows[record.home or ""] for record in ending])
        sizes = {name: [dict(r.footprint).get(name, 0) for r in ending] for name in need.names}
        more = {r: np.bincount(at, each, len(hosts.ids)).astype(float) for r, each in sizes.items()}
        if not (rows := rows_with(more)):
            return []
        counted = [r for r, row in zip(ending, at.tolist(), strict=True) if row in rows]
        for account in self._tenants.queue_accounts(need.full):
            inside = [record for record in ending if self._is_in(record, account.key.name)]
            freed = dict(total([tuple(account.leaving.items()), *(r.shape for r in inside)]))
            if account.why_over_limit(shape, False, freed):
                return []
            counted += inside
        return [self._soonest.pop(vm) for vm in dict.fromkeys(record.vm.id for record in counted)]

    def _is_in(self, record: VMRecord, queue: str) -> bool:
        return bool(record.vm.application) and queue in ancestry(self._tenants.queue_of(record))

    @functools.cached_property
    def _soonest(self) -> dict[str, VMRecord]:
        snapshot = self._snapshot
        timed = (record for record in snapshot.placed() if record.vm.ttl and record.home)
        idle = (
            record
            for record in timed
            if record.vm.id not in snapshot.busy
            and not snapshot.hosts.statuses[snapshot.hosts.rows[record.home or ""]].lost
        )
        return {record.vm.id: record for record in heapq.nsmallest(_SOONEST, idle, key=_end_of)}


def _end_of(record: VMRecord) -> float:
    return record.expires_at or math.inf
