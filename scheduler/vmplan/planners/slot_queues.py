"""How long a new deploy would wait for a slot on each host, counting this cycle's choices."""

import math
from collections.abc import Mapping, Sequence, Set
from typing import cast

import numpy as np

from vmplan.cluster.columns import Columns, Floats, scalars_of
from vmplan.plan.action import Operation
from vmplan.plan.ledger import Ledger
from vmplan.plan.slots import Scope

_FULL = 1 - 1e-9
"""The pressure from which a host has no free slot, allowing for sums such as three thirds."""
_LEAST_DELAY = 1e-3
"""In a full cluster, so that any host of a cluster with a free slot comes first."""


class SlotQueues:
    def __init__(
        self,
        hosts: Columns,
        ledger: Ledger | None,
        boot: float,
        next_free: Mapping[str, float],
        full_clusters: Set[str],
    ) -> None:
        """`next_free` has the seconds until an action ends, for each host that has no free slot."""
        count = len(hosts.ids)
        self.pressure = np.zeros(count)
        """The actions that hold or await each host's slots, divided by its cap."""
        self.share = np.zeros(count)
        """What one action adds to that."""
        self.first_wait = np.full(count, boot)
        """The seconds until a busy host's first slot is free, plus those of queued downloads."""
        self._boot = boot
        self.releases = 0
        """How often an action has been taken back. While this stands still, queues only grow."""
        names, self._cluster_of = hosts.clusters()
        self._free_slots = [math.inf] * len(names)
        """Each cluster's free slots. Below zero, how many actions wait for one."""
        self._interval = [0.0] * len(names)
        """The seconds between two of a full cluster's slots coming free."""
        if ledger is not None:
            self._read_hosts(hosts, ledger)
            self._read_clusters(names, ledger, full_clusters)
            self.first_wait[[hosts.rows[host] for host in next_free]] = list(next_free.values())
        self._open_clusters = sum(free > 0 for free in self._free_slots)
        """How many clusters have a free slot."""
        self.crowding = self.pressure / (1 + self.pressure)
        """`pressure` on a scale from 0 to 1."""
        self.crowding_scalars = scalars_of(self.crowding)
        self._pressure, self._share = scalars_of(self.pressure), scalars_of(self.share)
        self._first_wait = scalars_of(self.first_wait)
        self._cluster = cast(Sequence[int], scalars_of(self._cluster_of))

    def add(self, row: int, actions: int) -> None:
        """Queue an action on a host, or with -1 take it back."""
        self._pressure[row] = pressure = self._pressure[row] + actions * self._share[row]
        self.crowding_scalars[row] = pressure / (1.0 + pressure)
        if actions < 0:
            self.releases += 1

    def add_deploy(self, row: int) -> None:
        """As `add`. The deploy also counts against its cluster, unless only its host is full."""
        cluster, pressure = self._cluster[row], self._pressure[row]
        free = self._free_slots[cluster]
        if free <= 0 or pressure < _FULL:
            self._free_slots[cluster] = free - 1
            if free == 1:
                self._open_clusters -= 1
        self._pressure[row] = pressure = pressure + self._share[row]
        self.crowding_scalars[row] = pressure / (1.0 + pressure)

    def host_wait(self, row: int) -> float:
        """The seconds until a host would have a slot."""
        pressure = self._pressure[row]
        return 0 if pressure < _FULL else self._first_wait[row] + (pressure - 1.0) * self._boot

    def is_soonest(self, row: int, any_cluster: bool) -> bool:
        """Whether `delays` would put no host before this one. It is much quicker to ask."""
        cluster = self._cluster[row]
        free = self._free_slots[cluster]
        if free > 0:
            return self._pressure[row] < _FULL
        if any_cluster and self._open_clusters:
            return False
        return self.host_wait(row) <= (1 - free) * self._interval[cluster]

    def delays(self) -> Floats:
        """How much later than its cluster's cap allows a deploy would be sent to each host.

        It is zero only where the deploy would be sent at once. The clusters' own waits are left
        out, or a long burst would be shared equally between a small cluster and a large one.
        """
        busy = self.first_wait + (self.pressure - 1) * self._boot
        waits = np.where(self.pressure < _FULL, 0, busy)
        if self._open_clusters == len(self._free_slots):
            return waits
        cluster_waits = self.cluster_waits()
        return np.asarray(np.maximum(waits - cluster_waits, 0) + (cluster_waits > 0) * _LEAST_DELAY)

    def cluster_waits(self) -> Floats:
        """For each host, the seconds until its cluster would have a slot."""
        waits = np.array([self._cluster_wait(cluster) for cluster in range(len(self._free_slots))])
        return np.asarray(waits[self._cluster_of])

    def _cluster_wait(self, cluster: int) -> float:
        free = self._free_slots[cluster]
        return 0 if free > 0 else (1 - free) * self._interval[cluster]

    def _read_hosts(self, hosts: Columns, ledger: Ledger) -> None:
        limits, rows, pool = ledger.limits, hosts.rows, ledger.caps.pool_of(Operation.DEPLOY)
        self.share[:] = 1 / (limits.operations.get(pool) or limits.per_host or math.inf)
        for host in limits.hosts.keys() & rows.keys():
            self.share[rows[host]] = 1 / ledger.caps.get(Scope.HOST, host, pool).limit
        caps = ledger.caps.in_use(Scope.HOST, pool)
        queues = [(len(cap.holders) + cap.wanted) / cap.limit for cap in caps]
        self.pressure[[rows[cap.name] for cap in caps]] = queues
        # A migration that leaves a slot free waits for its other host, and is in nobody's way.
        for scope in Scope.MIGRATIONS_IN, Scope.MIGRATIONS_OUT:
            for host in (each.name for each in ledger.caps.in_use(scope, pool) if each.wanted):
                if not (cap := ledger.caps.get(Scope.HOST, host, pool)).full:
                    actions = len(cap.holders) + cap.wanted - ledger.dispatcher.migrations_at(host)
                    self.pressure[rows[host]] = actions / cap.limit

    def _read_clusters(self, names: list[str], ledger: Ledger, full: Set[str]) -> None:
        pool = ledger.caps.pool_of(Operation.DEPLOY)
        for position, name in enumerate(names):
            cap = ledger.caps.get(Scope.CLUSTER, name, pool)
            free = cap.limit - len(cap.holders)
            self._interval[position] = self._boot / cap.limit
            if cap.paused or ledger.paused:
                free, self._interval[position] = 0, math.inf
            elif name in full or free <= 0:
                # Elsewhere, the READY actions wait for their hosts and not for the cluster.
                free -= cap.wanted
            self._free_slots[position] = free
