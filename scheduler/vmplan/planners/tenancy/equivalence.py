"""Equivalence classes of waiting VMs, so that a cycle need not try every VM of a deep backlog.

If a VM is left waiting with nothing decided, an equivalent VM would be too, until the cycle decides
something else. So that VM is skipped, and waits for the same events as the one that was tried.
"""

import operator
from collections.abc import Hashable, Iterable, Iterator

from vmplan.cluster.record import VMRecord
from vmplan.planners.proposal import Blocked
from vmplan.planners.scorer import HostScorer
from vmplan.tenants.queues import Tree

_compared = operator.attrgetter(
    *("vm.application", "vm.cells", "vm.cluster", "vm.image", "vm.preempts", "vm.priority"),
    *("vm.ttl", "shape", "last_cluster", "preempted", "refused_at", "reserved", "reserved_limit"),
    *("reserved_until", "retried_at", "seen_at", "started_at", "veto"),
)
"""Besides its age, all that decides whether a VM without rules starts, reserves or preempts."""


class EquivalenceClasses:
    def __init__(self, scorer: HostScorer, tree: Tree) -> None:
        self._snapshot = scorer.snapshot
        # The embedder's code may tell any two VMs apart, and a batch of `pack` awaits each VM.
        self._enabled = scorer.policy == "spread" and not scorer.feasibility.filters
        self._old_since = scorer.now - max(scorer.tuning.reserve_after, tree.longest_preempt_after)
        """VMs that were requested before this time are all old enough to reserve and preempt."""
        self._left_waiting: dict[Hashable, list[str]] = {}
        """The skipped VMs of each class that was left waiting since the last decision."""
        self._skipped: dict[str, list[str]] = {}
        """The skipped VMs of the whole cycle, by the VM that was tried in their place."""

    def left_waiting(self, record: VMRecord) -> None:
        """Note that a VM was tried, and that this changed nothing."""
        if self._enabled and self._snapshot.plain(record):
            skipped = self._skipped.setdefault(record.vm.id, [])
            self._left_waiting[self._class_of(record)] = skipped

    def forget(self) -> None:
        """Note that the cycle has decided something, so each class must be tried again."""
        self._left_waiting.clear()

    def skips(self, record: VMRecord) -> bool:
        """Skip a VM if an equivalent one was left waiting. Returns whether it is skipped."""
        if not self._left_waiting:
            return False
        skipped = self._left_waiting.get(self._class_of(record))
        if skipped is None or not self._snapshot.plain(record):
            return False
        skipped.append(record.vm.id)
        return True

    def notes(self, tried: Iterable[Blocked]) -> Iterator[Blocked]:
        """The notes that block the skipped VMs, given those of the VMs that were tried."""
        if self._skipped:
            for vms, condition in tried:
                if skipped := [other for vm in vms for other in self._skipped.get(vm, ())]:
                    yield Blocked(skipped, condition)

    def _class_of(self, record: VMRecord) -> Hashable:
        return _compared(record), max(record.requested_at, self._old_since)
