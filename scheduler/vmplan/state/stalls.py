"""Which hosts are stuck: all their slots are held by actions that have run for long."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from vmplan.cluster.health import suspect
from vmplan.plan.action import Action, Cause
from vmplan.plan.slots import Cap, Scope
from vmplan.plan.states import APPLYING, READY
from vmplan.state.state import State

_PACKING_PATIENCE = 6
"""How many times longer a host may be stuck under `pack`, where a move may open another host."""


class Stalls(NamedTuple):
    hosts: dict[str, list[Action]]
    """The stuck hosts, each with the holders of its slots."""
    next_at: float
    """When the next action becomes slow."""


def stalls(state: State, now: float) -> Stalls:
    ledger, patience = state.ledger, state.settings.tuning.stuck_after
    if state.settings.policy == "pack":
        patience *= _PACKING_PATIENCE
    slow: Counter[Cap] = Counter()
    next_at = math.inf
    for action_id in ledger.unsettled:
        record = ledger.records[action_id]
        if record.state is APPLYING and record.action.vm:
            if record.changed_at + patience > now:
                next_at = record.changed_at + patience
                break
            slow.update(cap for cap in ledger.caps.of(record.action) if cap.scope is Scope.HOST)
    stuck = {cap.name: list(cap.holders.values()) for cap, n in slow.items() if n >= cap.limit}
    return Stalls(stuck, next_at)


def stuck_deploys(state: State, stuck_hosts: Iterable[str], now: float) -> list[Action]:
    """The scheduler's own unsent deploys that wait for a host which is stuck or keeps failing."""
    inventory, ledger, tuning = state.inventory, state.ledger, state.settings.tuning
    failing = {h for h in inventory.failing if suspect(inventory.hosts[h].status, tuning, now)}
    return [
        record.action
        for host in sorted(failing.union(stuck_hosts))
        for record in ledger.on_host(host)
        if record.action.cause in (Cause.REQUEST, Cause.RESTART)
        and record.action.vm
        and record.state is READY
        and not record.sends
        and record.action.cluster == inventory.hosts[host].host.cluster
    ]
