"""Another host for an unsent deploy: one where it starts sooner, or any if its own keeps failing.

A deploy moves to a host where it starts at once, or else only for a clear gain, so that rough
estimates do not move it back and forth. It gives up no soft rule to save time.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator

import numpy as np

from vmplan.cluster.columns import Floats, Mask
from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.affinity_index import NOWHERE
from vmplan.cluster.rules.rule import Check
from vmplan.plan.tiers import TIERS
from vmplan.planners.policy import Veto
from vmplan.planners.proposal import Proposal, deploy
from vmplan.planners.scorer import HostScorer
from vmplan.planners.snapshot import UnsentDeploy

_CLEAR_GAIN = 0.2
"""The share of its wait that a move must save, and at least one boot's time."""


def relocations(scorer: HostScorer) -> Iterator[Proposal]:
    if not (unsent := scorer.snapshot.work.unsent):
        return
    relocator = _Relocator(scorer)
    for each in sorted(
        unsent, key=lambda u: (-u.action.priority, TIERS[u.action.cause], u.action.id)
    ):
        if proposal := relocator.consider(each):
            yield proposal


class _Relocator:
    def __init__(self, scorer: HostScorer) -> None:
        self._scorer = scorer
        self._snapshot = scorer.snapshot
        self._starts = scorer.snapshot.starts
        self._ahead: Counter[tuple[int, bool]] = Counter()
        """The deploys that stay on each host, by whether they await a download."""
        self._soonest: dict[Hashable, float] = {}
        """For each kind of VM, the shortest wait on any host with room. It only grows."""

    def consider(self, unsent: UnsentDeploy) -> Proposal | None:
        snapshot, action = self._snapshot, unsent.action
        record, old = snapshot.vms[action.vm], snapshot.hosts.rows[action.host]
        row = self._better_host(unsent, record, old)
        if row is None:
            self._ahead[old, unsent.awaits_download] += 1
            return None
        if action.vm in snapshot.affinity.terms:
            snapshot.reroute(action.vm, NOWHERE)
        snapshot.arrive(record, row)
        return deploy(record, snapshot.hosts.ids[row])._replace(supersedes=action.id)

    def _better_host(self, unsent: UnsentDeploy, record: VMRecord, old: int) -> int | None:
        scorer, image = self._scorer, record.vm.image
        failing = scorer.healthy is not None and not scorer.healthy[old]
        if unsent.awaits_download and not self._starts.image_wait(image, old):
            return old  # The image has come some other way.
        if not (failing or unsent.stuck or isinstance(scorer.policy, str)):
            return None
        longest = math.inf if failing else self._longest_wait(unsent, image, old)
        kind = record.shape, record.cluster, image
        soonest = self._soonest.get(kind, 0)
        if soonest > longest or soonest == math.inf:
            return None
        with self._snapshot.reservations_held(record.vm.priority):
            waits = self._waits(record)
            self._soonest[kind] = waits.min()
            mask = (waits <= longest) & (waits < math.inf)
            mask[old] = False
            if not mask.any():
                return None
            checks = scorer.feasibility.checks(record)
            try:
                mask = scorer.feasibility.feasible(record, mask, checks)
                if not failing:
                    mask = self._no_worse(unsent, record, mask, checks)
                return scorer.best(record, mask, checks) if mask.any() else None
            except Veto:
                return None

    def _longest_wait(self, unsent: UnsentDeploy, image: str | None, old: int) -> float:
        """The longest wait on another host that is worth a move."""
        starts, slots = self._starts, self._starts.slots
        boot = starts.times.boot(image)
        wait = starts.image_wait(image, old)
        if not unsent.awaits_download:
            wait = max(wait, self._snapshot.work.outlook.next_free.get(unsent.action.host, 0))
        wait += self._ahead[old, unsent.awaits_download] * boot * slots.share.item(old)
        return max(wait - max(wait * _CLEAR_GAIN, boot), 0)

    def _waits(self, record: VMRecord) -> Floats:
        """How long a VM would wait on each host that has room for it. Infinite on the others."""
        hosts, healthy = self._snapshot.hosts, self._scorer.healthy
        mask = hosts.fits(record.shape) & hosts.schedulable
        if record.cluster is not None:
            mask &= hosts.in_cluster(record.cluster)
        if healthy is not None:
            mask &= healthy
        waits = self._starts.delays(record.vm.image) + self._starts.slots.cluster_waits()
        return np.where(mask, waits, math.inf)

    def _no_worse(
        self, unsent: UnsentDeploy, record: VMRecord, mask: Mask, checks: list[Check]
    ) -> Mask:
        """The hosts of `mask` that give up nothing for which the VM's own host was chosen."""
        scorer, hosts, vm = self._scorer, self._snapshot.hosts, record.vm
        own = unsent.action.host
        for check in checks:
            if check.allows[hosts.rows[own]]:
                mask = mask & check.allows
        if record.failed_on and own not in record.failed_on:
            mask = mask & ~hosts.only(record.failed_on)
        if vm.rank is not None and not unsent.stuck:
            mask = mask & scorer.best_ranked(vm.rank, mask | hosts.only([own]))
        if scorer.policy == "pack" and own not in self._snapshot.work.overdue_hosts:
            mask = mask & (hosts.vms > 0)
        if vm.image is not None and (mask & ~self._starts.warm(vm.image)).any():
            mask = mask & self._starts.may_get(vm.image)
        return mask
