"""Lines of equivalent waiting VMs, so that a cycle need not touch every VM of a deep backlog.

Two VMs are *equivalent* if they have no rules, are of one kind, and either began to wait at the
same time or are both old enough to reserve and to preempt. If a cycle leaves a VM waiting with
nothing decided, it would leave a younger equivalent too, until it decides something else.
"""

import bisect
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import NamedTuple

import attrs

from vmplan.cluster.record import VMRecord

kind_of = attrgetter(
    *("vm.application", "vm.cells", "vm.cluster", "vm.image", "vm.preempts", "vm.priority"),
    *("vm.ttl", "shape", "preempted", "refused_at", "reserved_until", "retried_at", "seen_at"),
)
"""Besides its age, all that decides whether a VM of a line starts, reserves or preempts."""
_order = attrgetter("order")


def may_join_a_line(record: VMRecord) -> bool:
    """False for a VM that has run before, or has a reservation, a backoff or a veto of its own."""
    ran = record.started_at is not None or record.last_cluster
    return not (ran or record.reserves or record.retry_at or record.veto)


class Ages(NamedTuple):
    """Which VMs are of the same age, as far as one cycle can tell."""

    now: float
    old_after: float
    """After this many seconds, a VM may both reserve and preempt."""

    def cohort(self, record: VMRecord) -> float | None:
        """When a VM began to wait. None for all the old ones."""
        return None if record.requested_at + self.old_after <= self.now else record.requested_at


@attrs.define(eq=False)
class Line:
    """Equivalent waiting VMs, oldest first. It belongs to the `Backlog`."""

    kind: Hashable
    records: list[VMRecord]

    def __contains__(self, record: VMRecord) -> bool:
        index = self._index(record.order)
        return index < len(self.records) and self.records[index] is record

    def remove(self, record: VMRecord) -> None:
        del self.records[self._index(record.order)]

    def cut(self, first: int, last: int) -> "Line":
        """Take out the members whose `order` is from `first` to `last`, as a line of their own."""
        start, stop = self._index(first), self._index(last + 1)
        taken = self.records[start:stop]
        del self.records[start:stop]
        return Line(self.kind, taken)

    def _index(self, order: int) -> int:
        return bisect.bisect_left(self.records, order, key=_order)


def may_follow(ahead: VMRecord, behind: VMRecord) -> bool:
    """Whether two VMs can be neighbours in a line, which is sorted by both `order` and time."""
    return ahead.order < behind.order and ahead.requested_at <= behind.requested_at


class LineCopy(NamedTuple):
    """A line as a planner has it."""

    line: Line
    """The live line, which the planner may only name in its notes."""
    records: Sequence[VMRecord]


class Stretch(NamedTuple):
    """The members of a line whose `order` is from `first` to `last`."""

    line: Line
    first: int
    last: int
