"""The best of the feasible hosts for a VM. Ties go to the lowest ID.

Each preference narrows the hosts, unless it would leave none. In order: the fewest soft rules
broken, no failure there, the VM's own rank, its image in the cache, no stuck slot. Then the policy
decides, and between hosts of about equal load, the shorter queue.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from vmplan.cluster.columns import Floats, Mask
from vmplan.cluster.health import suspect
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import total
from vmplan.cluster.rules import expressions
from vmplan.cluster.rules.rule import Check
from vmplan.planners.feasibility import Feasibility
from vmplan.planners.policy import Policy, ask


class HostScorer:
    def __init__(self, feasibility: Feasibility, policy: Policy) -> None:
        self.feasibility = feasibility
        self.policy = policy
        self.snapshot = snapshot = feasibility.snapshot
        self.tuning = tuning = feasibility.tuning
        self.now = now = feasibility.now
        hosts, stuck = snapshot.hosts, snapshot.work.stuck_hosts
        failing = [
            h for h in snapshot.failing if suspect(hosts.statuses[hosts.rows[h]], tuning, now)
        ]
        self.healthy = ~hosts.only(failing) if failing else None
        """The hosts that do not keep failing. None if that is all of them."""
        self.unstuck = ~hosts.only(stuck) if stuck else None
        # `pack` weighs only the queues from before this cycle, and opens no host for a free slot.
        self._handicap = np.where(hosts.vms > 0, snapshot.slot_costs(1) - 1, 0) * tuning.tolerance
        self._slot_costs = snapshot.slot_costs(tuning.tolerance)

    def best(self, record: VMRecord, mask: Mask, checks: Iterable[Check] = ()) -> int:
        """The best row of `mask`, which must have one. An embedder's scorer may raise `Veto`."""
        snapshot, vm, hosts = self.snapshot, record.vm, self.snapshot.hosts
        if soft := [check.allows for check in checks if not check.hard]:
            mask = _highest(mask, np.sum(soft, axis=0))
        if record.failed_on:
            mask = preferring(mask, ~hosts.only(record.failed_on))
        if self.healthy is not None:
            mask = preferring(mask, self.healthy)
        if vm.rank is not None:
            mask = self.best_ranked(vm.rank, mask)
        if vm.image is not None and record.home is None:
            mask = preferring(
                mask, snapshot.warm(vm.image) & (snapshot.slot_pressure < self.tuning.warm_queue)
            )
        if self.unstuck is not None:
            mask = preferring(mask, self.unstuck)
        if not isinstance(self.policy, str):
            rows = np.flatnonzero(mask)
            return int(rows[ask("scorer", self.policy, vm, hosts, mask)[rows].argmax()])
        load = hosts.load_for(record.shape)
        cost = self._handicap - load if self.policy == "pack" else self._slot_costs + load
        row = int(cost.argmin())
        return row if mask[row] else int(np.where(mask, cost, np.inf).argmin())

    def best_ranked(self, rank: str, mask: Mask) -> Mask:
        """The hosts of `mask`, which must have one, that a VM's `rank` puts first."""
        return _highest(mask, expressions.rank(rank).score(self.snapshot.attributes, len(mask)))

    def roomiest_places(self, mask: Mask, members: Sequence[VMRecord], by: str | None) -> Mask:
        """The hosts of `mask` whose place has room for all of some VMs, or else for the most."""
        hosts, count = self.snapshot.hosts, len(members)
        need = total(member.shape for member in members)
        shares = [hosts.free.get(name, mask * 0.0) * count / units for name, units in need]
        room = np.where(mask, np.floor(np.min(shares, axis=0)), 0)
        places = hosts.places(by)
        return _highest(mask, np.minimum(np.bincount(places, room)[places], count))


def preferring(mask: Mask, liked: Mask) -> Mask:
    both = mask & liked
    return both if both.any() else mask


def _highest(mask: Mask, scores: Floats) -> Mask:
    return np.asarray(mask & (scores == scores[mask].max()))
