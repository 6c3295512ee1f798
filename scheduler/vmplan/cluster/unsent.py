"""The scheduler's own deploys that are not sent yet, and so could still go to another host."""

import math
from collections import Counter

from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape
from vmplan.cluster.tally import tally
from vmplan.collector import untrack
from vmplan.plan.action import Cause
from vmplan.plan.states import READY, UNSENT, WAITING, ActionRecord

_MOVABLE = frozenset({Cause.REQUEST, Cause.RESTART, Cause.PREEMPT, Cause.REPLACE})


class UnsentDeploys:
    """An index of those deploys, and what `state/unsent_deploys.py` keeps between batches."""

    def __init__(self) -> None:
        self.deploys: dict[int, tuple[str | None, Shape]] = {}
        """For each deploy: the only cluster that its VM may start in, if any, and the VM's size."""
        self.requested_at: dict[int, float] = {}
        """For every unsent deploy, including those that cannot move: when its VM was requested."""
        self.clusters: Counter[str | None] = Counter()
        self.shapes: Counter[Shape] = Counter()
        self.unchecked: set[int] = set()
        """The deploys for which no cycle has looked for a better host yet."""
        self.check_all = False
        """Whether to recheck all deploys, after a pause or because a cluster has a slot again."""
        self.freed: set[str] = set()
        """The hosts that have gained a free slot."""
        self.checked_at = -math.inf
        """When a cycle last rechecked the deploys that wait behind slow actions."""
        self.full_clusters: set[str] = set()
        """The clusters that had no slot for a deploy at the end of the last batch."""
        self.stuck_hosts: set[str] = set()
        """The hosts that were stuck at the end of the last batch."""

    def observe(self, record: ActionRecord, vm: VMRecord) -> None:
        """Follow a change of a deploy's state, or of its VM's size."""
        action_id = record.action.id
        if record.state in UNSENT:
            self.requested_at[action_id] = vm.requested_at
        else:
            self.requested_at.pop(action_id, None)
        if need := self.deploys.pop(action_id, None):
            cluster, shape = need
            self.unchecked.discard(action_id)
            tally(self.clusters, cluster, -1)
            tally(self.shapes, shape, -1)
        # A pinned VM has no other host, but it may wait for an image that comes some other way.
        may_gain = record.state is WAITING or (record.state is READY and vm.hard_pin is None)
        if may_gain and not record.sends and record.action.cause in _MOVABLE:
            self.deploys[action_id] = cluster, shape = untrack((vm.cluster, vm.shape))
            self.unchecked.add(action_id)
            tally(self.clusters, cluster, +1)
            tally(self.shapes, shape, +1)
