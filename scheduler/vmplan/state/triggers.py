"""When the next cycle starts, decided from the wake-ups and from the work that is left."""

import math

from vmplan.cluster.wakeups import Wake
from vmplan.plan.states import LIVE
from vmplan.state.stalls import clusters_with_slots, full_clusters, has_free_slot, stalls
from vmplan.state.state import State

_RECHECK_DELAY = 1.0
"""How long a VM that may break a rule can wait for a cycle to look at it."""


def after_batch(state: State, now: float) -> None:
    """Bring a cycle forward, if a batch has done something that a cycle could make use of."""
    inventory, wakeups = state.inventory, state.wakeups
    if reasons := wakeups.take_reasons(keep_subjects=bool(inventory.waiting)):
        # New requests alone wait for their window, unless a retry is due.
        waiting = len(inventory.waiting) - (0 if Wake.RETRY in reasons else len(inventory.unseen))
        if waiting or state.tenants.unplaced_gangs or state.evacuating:
            wakeups.wake(Wake.NOW)
    if inventory.to_recheck or (wakeups.events and inventory.in_breach):
        wakeups.cycle_by(now + _RECHECK_DELAY)
    _watch_slots(state, now, news=bool(reasons))
    wakeups.cycle_by(wakeups.next_timer())


def after_cycle(state: State, now: float) -> None:
    """Schedule the next try for whatever a cycle has left undone."""
    inventory, wakeups = state.inventory, state.wakeups
    if inventory.waiting or state.evacuating or inventory.in_breach or state.tenants.unplaced_gangs:
        wakeups.retry_at = min(wakeups.retry_at, now + wakeups.window.retry)
        wakeups.cycle_by(now + wakeups.window.retry)
    # One more cycle runs once the newest waiting VM is old enough to reserve a host.
    times = inventory.backlog.reserve_times()
    if active := inventory.backlog.active:
        newest = max(inventory.vms[vm].requested_at for vm in active)
        times.append(newest + state.settings.tuning.reserve_after)
    if times and max(times) > wakeups.began_at:
        wakeups.cycle_by(max(times))


def _watch_slots(state: State, now: float, *, news: bool) -> None:
    """Start a cycle if an unsent deploy may have a free slot elsewhere, or a stuck one here."""
    ledger, wakeups, unsent = state.ledger, state.wakeups, state.unsent
    was_full, unsent.full_clusters = unsent.full_clusters, full_clusters(state)
    ended = [record.action for record in ledger.journal if record.state not in LIVE]
    if any(action.image is not None for action in ended):
        wakeups.wake(Wake.NOW)  # A host has an image for waiting deploys, or a slot for the next.
        news = True
    if not unsent.deploys or ledger.paused:
        unsent.check_all = ledger.paused
        return
    if clusters_with_slots(state):
        hosts = (host for action in ended for host in (action.host, action.source) if host)
        slot_freed = was_full - unsent.full_clusters or any(has_free_slot(state, h) for h in hosts)
        unsent.check_all |= news or bool(slot_freed)
        if unsent.check_all or unsent.unchecked:
            wakeups.wake(Wake.NOW)
    # A wait behind a slow action looks longer as time passes, so those deploys are polled.
    found = stalls(state, now)
    if found.stuck - unsent.stuck_hosts:
        unsent.checked_at = -math.inf
    unsent.stuck_hosts = found.stuck
    wakeups.cycle_by(found.next_at)
    slow = found.stuck | found.downloading
    if any(i in unsent.deploys for host in slow for i in ledger.by_host[host]):
        if (due_at := unsent.checked_at + state.settings.tuning.stuck_after) <= now:
            wakeups.wake(Wake.NOW)
        else:
            wakeups.cycle_by(due_at)
