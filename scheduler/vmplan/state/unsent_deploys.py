"""Decides when a cycle looks for better hosts for unsent deploys, and for which of them.

A new deploy is checked once. All are checked only when a host may have gained both room and a free
slot, so a long queue on busy hosts costs nothing. Deploys behind slow actions are polled.
"""

import math
from collections.abc import Iterator, Set

from vmplan.cluster.health import suspect
from vmplan.cluster.wakeups import Wake, Wakeup
from vmplan.plan.action import Operation
from vmplan.plan.slots import Cap, Scope
from vmplan.plan.states import LIVE, WAITING, ActionRecord
from vmplan.planners.snapshot import UnsentDeploy
from vmplan.state.stalls import Stalls, stalls
from vmplan.state.state import State
from vmplan.tenants.admission import may_deploy_anew

_MOST_SHAPES = 64
"""With more distinct sizes, testing whether any fits costs as much as checking the deploys."""


def watch(state: State, now: float, *, news: bool) -> None:
    """After a batch, start a cycle if one is needed. `news` is whether the batch made a wake-up."""
    ledger, wakeups, unsent = state.ledger, state.wakeups, state.unsent
    was_full = unsent.full_clusters
    unsent.full_clusters = {name for name, cap in _caps(state, Scope.CLUSTER).items() if cap.full}
    ended = [record.action for record in ledger.journal if record.state not in LIVE]
    if any(action.is_prefetch for action in ended):
        wakeups.wake(Wake.NOW)  # A host has gained an image, or a slot for the next prefetch.
    if not unsent.deploys or ledger.paused:
        unsent.check_all = ledger.paused
        return
    if _clusters_with_slots(state):
        hosts = (host for action in ended for host in (action.host, action.source) if host)
        unsent.freed.update(host for host in hosts if has_free_slot(state, host))
        unsent.check_all |= bool(was_full - unsent.full_clusters)
        if news or unsent.check_all or unsent.freed or unsent.unchecked:
            wakeups.wake(Wake.NOW)
    # The expected wait behind a slow action grows with time, so poll the deploys behind it.
    found = stalls(state, now)
    if found.stuck - unsent.stuck_hosts:
        unsent.checked_at = -math.inf
    unsent.stuck_hosts = found.stuck
    wakeups.cycle_by(found.next_at)
    if any(_on_hosts(state, found.stuck | found.downloading)):
        if (due_at := unsent.checked_at + state.settings.tuning.stuck_after) <= now:
            wakeups.wake(Wake.NOW)
        else:
            wakeups.cycle_by(due_at)


def take(state: State, found: Stalls, events: Set[Wakeup], now: float) -> list[UnsentDeploy]:
    """The deploys for which the starting cycle should look for better hosts."""
    unsent, inventory, tuning = state.unsent, state.inventory, state.settings.tuning
    if not unsent.deploys or state.ledger.paused:
        return []
    ids: set[int] = set()
    if clusters := _clusters_with_slots(state):
        candidates = unsent.deploys if _has_slot_and_room(state, events) else unsent.unchecked
        ids = {i for i in candidates if unsent.deploys[i][0] in clusters}
    unsent.check_all, unsent.unchecked, unsent.freed = False, set(), set()
    hosts = {h for h in inventory.failing if suspect(inventory.hosts[h].status, tuning, now)}
    # Such a host may have got an image some other way than by the prefetch that deploys wait for.
    hosts.update(host for host in _with_new_room(events) if host in state.images.prefetches)
    if now >= unsent.checked_at + tuning.stuck_after:
        hosts |= found.stuck | found.downloading
        unsent.checked_at = now
    ids.update(_on_hosts(state, hosts))
    looks = (_look_at(state, state.ledger.records[i], found, now) for i in sorted(ids))
    return list(filter(None, looks))


def has_free_slot(state: State, host: str) -> bool:
    cap = _caps(state, Scope.HOST).get(host)
    return cap is None or not cap.full


def _caps(state: State, scope: Scope) -> dict[str, Cap]:
    caps = state.ledger.caps
    return caps.pools[caps.pool_of(Operation.DEPLOY)][scope]


def _on_hosts(state: State, hosts: Set[str]) -> Iterator[int]:
    by_host, deploys = state.ledger.by_host, state.unsent.deploys
    return (i for host in hosts for i in by_host.get(host, ()) if i in deploys)


def _with_new_room(events: Set[Wakeup]) -> set[str]:
    return {str(host) for reason, host in events if reason is Wake.ROOM and host is not None}


def _clusters_with_slots(state: State) -> set[str | None]:
    """The clusters that have a free slot and unsent deploys. None means "any cluster"."""
    full = state.unsent.full_clusters
    found = state.unsent.clusters.keys() - full
    if None in found and len(full) >= state.inventory.cluster_count():
        found.remove(None)
    return found


def _has_slot_and_room(state: State, events: Set[Wakeup]) -> bool:
    """Whether a host that has changed has a free slot, and room for some unsent deploy."""
    unsent, changed = state.unsent, _with_new_room(events)
    any_host = unsent.check_all or len(changed) < len(events)
    if not (any_host or changed or unsent.freed):
        return False
    hosts = state.inventory.columns()
    busy = (host for host, cap in _caps(state, Scope.HOST).items() if cap.full)
    mask = hosts.schedulable & ~hosts.only(busy)
    if not any_host:
        mask &= hosts.only(changed | unsent.freed)
    if len(unsent.shapes) > _MOST_SHAPES or not mask.any():
        return bool(mask.any())
    return any((hosts.fits(shape) & mask).any() for shape in unsent.shapes)


def _look_at(state: State, record: ActionRecord, found: Stalls, now: float) -> UnsentDeploy | None:
    """What the planner needs to know about a deploy. None if another host cannot help it."""
    ledger, action = state.ledger, record.action
    if len(ledger.chains[action.vm]) > 1:
        return None  # The calls that follow it would be cancelled.
    if record.state is WAITING:
        awaited = [ledger.records[i] for i in ledger.unmet[action.id]]
        if not all(earlier.action.is_prefetch for earlier in awaited):
            return None
        stuck = action.host in found.hung_downloads
    elif has_free_slot(state, action.host) and action.cluster not in state.unsent.full_clusters:
        # This batch's dispatch pass will probably send it. If not, it is checked again.
        state.unsent.unchecked.add(action.id)
        return None
    else:
        stuck = action.host in found.stuck
    if not may_deploy_anew(state.tenants, state.inventory.vms[action.vm]):
        return None
    return UnsentDeploy(
        action,
        awaits_download=record.state is WAITING,
        stuck=stuck,
        new=now < record.submitted_at + state.settings.tuning.stuck_after,
        followed=bool(ledger.dependants(action.id)),
    )
