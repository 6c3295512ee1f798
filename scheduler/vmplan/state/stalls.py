"""What holds up the scheduler's unsent deploys, and which of them a cycle should look at."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from vmplan.cluster.health import suspect
from vmplan.plan.action import Cause, Operation
from vmplan.plan.slots import Cap, Scope
from vmplan.plan.states import APPLYING, WAITING, ActionRecord
from vmplan.planners.snapshot import UnsentDeploy
from vmplan.state.state import State

_PACKING_PATIENCE = 6
"""How many times longer a host may be stuck under `pack`, where time counts for less."""


class Stalls(NamedTuple):
    stuck: set[str]
    """The hosts whose slots for deploys are all held by actions that have run for long."""
    overdue: set[str]
    """Those of them where every such action is past its timeout."""
    downloading: set[str]
    """The hosts with a prefetch that has run for long."""
    next_at: float
    """When the next action becomes slow."""


def stalls(state: State, now: float) -> Stalls:
    ledger, patience = state.ledger, state.settings.tuning.stuck_after
    if state.settings.policy == "pack":
        patience *= _PACKING_PATIENCE
    pool = ledger.caps.pool_of(Operation.DEPLOY)
    slow: Counter[Cap] = Counter()
    in_time, downloading, next_at = set(), set(), math.inf
    for action_id in ledger.unsettled:
        record = ledger.records[action_id]
        if record.state is not APPLYING:
            continue
        if record.changed_at + patience > now:
            next_at = record.changed_at + patience
            break
        action = record.action
        if action.image is not None:
            downloading.add(action.host)
        elif ledger.caps.pool_of(action.operation) == pool:
            for host in filter(None, (action.host, action.source)):
                slow[ledger.caps.get(Scope.HOST, host, pool)] += 1
                if not ledger.watchdog.overdue(record, now):
                    in_time.add(host)
    stuck = {cap.name for cap, count in slow.items() if count >= cap.limit}
    return Stalls(stuck, stuck - in_time, downloading, next_at)


def has_free_slot(state: State, host: str) -> bool:
    caps = state.ledger.caps
    cap = caps.pools[caps.pool_of(Operation.DEPLOY)][Scope.HOST].get(host)
    return cap is None or cap.admits(0)


def full_clusters(state: State) -> set[str]:
    caps = state.ledger.caps
    in_use = caps.in_use(Scope.CLUSTER, caps.pool_of(Operation.DEPLOY))
    return {cap.name for cap in in_use if not cap.admits(0)}


def clusters_with_slots(state: State) -> set[str | None]:
    """The clusters that have a free slot and unsent deploys. None stands for "any cluster"."""
    full, waiting = state.unsent.full_clusters, state.unsent.clusters
    found = waiting.keys() - full
    if None in found and len(full) >= state.inventory.cluster_count():
        found.remove(None)
    return found


def take_unsent(state: State, found: Stalls, now: float, *, news: bool) -> list[UnsentDeploy]:
    """The deploys that may have a better host by now. `news` is whether the books have changed."""
    unsent, ledger, inventory = state.unsent, state.ledger, state.inventory
    if not unsent.deploys or ledger.paused:
        return []
    ids: set[int] = set()
    if clusters := clusters_with_slots(state):
        candidates = unsent.deploys if unsent.check_all or news else unsent.unchecked
        ids = {i for i in candidates if unsent.deploys[i] in clusters}
    unsent.check_all, unsent.unchecked = False, set()
    tuning = state.settings.tuning
    hosts = {h for h in inventory.failing if suspect(inventory.hosts[h].status, tuning, now)}
    if now >= unsent.checked_at + tuning.stuck_after:
        hosts |= found.stuck | found.downloading
        unsent.checked_at = now
    ids.update(i for host in hosts for i in ledger.by_host.get(host, ()) if i in unsent.deploys)
    return list(_movable(state, [ledger.records[i] for i in sorted(ids)], found, now))


def _movable(
    state: State, records: list[ActionRecord], found: Stalls, now: float
) -> Iterator[UnsentDeploy]:
    ledger = state.ledger
    for record in records:
        action, new = record.action, now < record.submitted_at + state.settings.tuning.stuck_after
        if any(other.cause is Cause.SUBMIT for other in ledger.dependants(action.id)):
            continue  # A caller's action follows it, and would be cancelled.
        if record.state is WAITING:
            awaited = [ledger.records[i] for i in ledger.unmet[action.id]]
            if all(earlier.action.image is not None for earlier in awaited):
                stuck = any(ledger.watchdog.overdue(earlier, now) for earlier in awaited)
                yield UnsentDeploy(action, True, stuck, new)
        elif has_free_slot(state, action.host) and action.cluster not in state.unsent.full_clusters:
            # The dispatch pass that ends this batch may well send it. If not, it gets another look.
            state.unsent.unchecked.add(action.id)
        else:
            yield UnsentDeploy(action, False, action.host in found.stuck, new)
