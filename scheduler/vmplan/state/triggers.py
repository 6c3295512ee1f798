"""When the next cycle starts, decided from the wake-ups and from the work that is left."""

from vmplan.cluster.wakeups import Wake
from vmplan.plan.slots import Scope
from vmplan.plan.states import LIVE
from vmplan.state.stalls import stalls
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
    _watch_slots(state, now)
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


def _watch_slots(state: State, now: float) -> None:
    """Start a cycle when a host with a queue gets stuck, or a slot comes free while one is."""
    ledger, wakeups = state.ledger, state.wakeups
    stuck: set[str] = set()
    clusters = ledger.caps.in_use(Scope.CLUSTER, "")
    if not ledger.paused and any(cap.wanted and cap.admits(0) for cap in clusters):
        found = stalls(state, now)
        stuck = {host for host in found.hosts if ledger.caps.get(Scope.HOST, host).wanted}
        wakeups.cycle_by(found.next_at)
    if stuck - state.lifecycle.unsent.stuck_hosts or (
        stuck and any(r.state not in LIVE for r in ledger.journal)
    ):
        wakeups.wake(Wake.NOW)
    state.lifecycle.unsent.stuck_hosts = stuck
