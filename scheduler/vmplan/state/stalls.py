"""Which hosts are stuck: all their slots are held by actions that have run for long."""

import math
from collections import Counter
from typing import NamedTuple

from vmplan.plan.action import Action
from vmplan.plan.ledger import Ledger
from vmplan.plan.slots import Cap, Scope
from vmplan.plan.states import APPLYING


class Stalls(NamedTuple):
    hosts: dict[str, list[Action]]
    """Each with the holders of its slots."""
    next_at: float
    """When one more action will have run for long."""


def stalls(ledger: Ledger, patience: float, now: float) -> Stalls:
    slow: Counter[Cap] = Counter()
    next_at = math.inf
    for action_id in ledger.unsettled:
        record = ledger.records[action_id]
        if record.state is APPLYING:
            if record.changed_at + patience > now:
                next_at = record.changed_at + patience
                break
            slow.update(cap for cap in ledger.caps.of(record.action) if cap.scope is Scope.HOST)
    stuck = {cap.name: list(cap.holders.values()) for cap, n in slow.items() if n >= cap.limit}
    return Stalls(stuck, next_at)
