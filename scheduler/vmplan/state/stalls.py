"""Which hosts are held up by actions that have run for long."""

import math
from collections import Counter
from typing import NamedTuple

from vmplan.plan.action import Operation
from vmplan.plan.slots import Cap, Scope
from vmplan.plan.states import APPLYING
from vmplan.state.state import State

_PACKING_PATIENCE = 6
"""The factor on `stuck_after` under "pack", where start times matter less."""


class Stalls(NamedTuple):
    stuck: set[str]
    """The hosts whose slots for deploys are all held by actions that have run for long."""
    overdue: set[str]
    """The stuck hosts where every such action is past its timeout."""
    downloading: set[str]
    """The hosts with a prefetch that has run for long."""
    hung_downloads: set[str]
    """The downloading hosts where that prefetch is past its timeout."""
    next_at: float
    """When the next action becomes slow."""


def stalls(state: State, now: float) -> Stalls:
    ledger, patience = state.ledger, state.settings.tuning.stuck_after
    if state.settings.policy == "pack":
        patience *= _PACKING_PATIENCE
    pool = ledger.caps.pool_of(Operation.DEPLOY)
    slow: Counter[Cap] = Counter()
    in_time, downloading, hung, next_at = set(), set(), set(), math.inf
    for action_id in ledger.unsettled:
        record = ledger.records[action_id]
        if record.state is not APPLYING:
            continue
        if record.changed_at + patience > now:
            next_at = record.changed_at + patience
            break
        action = record.action
        if action.is_prefetch:
            downloading.add(action.host)
            if ledger.watchdog.overdue(record, now):
                hung.add(action.host)
        elif ledger.caps.pool_of(action.operation) == pool:
            for host in filter(None, (action.host, action.source)):
                slow[ledger.caps.get(Scope.HOST, host, pool)] += 1
                if not ledger.watchdog.overdue(record, now):
                    in_time.add(host)
    stuck = {cap.name for cap, count in slow.items() if count >= cap.limit}
    return Stalls(stuck, stuck - in_time, downloading, hung, next_at)
