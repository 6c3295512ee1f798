"""The order of dispatch among tenants, so that one tenant's burst does not delay the others.

This is fair queueing. The READY actions of each user in each queue form a flow. An action's rank is
one more than that of the last action in its flow, or than the current round if the flow is empty.
Lower ranks are sent first. Without applications every rank is zero, and age alone decides.
"""

import math
from collections import Counter

from vmplan.cluster.inventory import Inventory
from vmplan.plan.action import Action
from vmplan.tenants.registry import Tenants

_Flow = tuple[str, str | None] | None


class RoundRobin:
    def __init__(self, tenants: Tenants, inventory: Inventory) -> None:
        self._tenants = tenants
        self._inventory = inventory
        self._round = 0.0
        self._last_rank: dict[_Flow, float] = {}
        self._lengths: Counter[_Flow] = Counter()
        self._flows: dict[int, _Flow] = {}

    def take(self, action: Action, vm: str) -> float:
        """Add an action that is READY to the flow of a VM, and return its rank."""
        if not self._tenants.applications:
            return 0
        if not vm:  # A prefetch takes its turn as the VMs that come to wait for it would.
            return math.inf
        self.leave(action, sent=False)  # It may be ranked again: after a hold, or for another VM.
        record = self._inventory.vms.get(vm)
        app = record and self._tenants.of(record.vm)
        flow = (app.application.queue, app.application.user) if app else None
        self._flows[action.id] = flow
        self._lengths[flow] += 1
        self._last_rank[flow] = max(self._last_rank.get(flow, 0), self._round) + 1
        return self._last_rank[flow]

    def leave(self, action: Action, sent: bool) -> None:
        """Remove an action from its flow. A round ends when each flow has had one action sent."""
        if action.id in self._flows:
            flow = self._flows.pop(action.id)
            if sent:
                self._round += 1 / len(self._lengths)
            self._lengths[flow] -= 1
            if not self._lengths[flow]:
                del self._lengths[flow], self._last_rank[flow]
