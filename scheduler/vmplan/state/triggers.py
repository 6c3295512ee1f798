"""When the next cycle starts, decided from the wake-ups and from the work that is left."""

from vmplan.cluster.wakeups import Wake
from vmplan.planners.losses.roster import restarts
from vmplan.state import unsent_deploys
from vmplan.state.state import State

_RECHECK_DELAY = 1.0
"""How long a VM that may break a rule can wait for a cycle to look at it."""


def after_batch(state: State, now: float) -> None:
    """Bring a cycle forward, if a batch has done something that a cycle could make use of."""
    inventory, wakeups = state.inventory, state.wakeups
    if state.settings.headroom and inventory.waiting and _needs_less_headroom(state):
        wakeups.wake(Wake.PROGRESS)
    if reasons := wakeups.take_reasons(
        keep_subjects=bool(inventory.waiting or state.unsent.deploys)
    ):
        # New requests alone wait for their window, unless a retry is due.
        waiting = len(inventory.waiting) - (0 if Wake.RETRY in reasons else len(inventory.unseen))
        if waiting or state.tenants.unplaced_gangs or state.evacuating:
            wakeups.wake(Wake.NOW)
    if inventory.to_recheck or (wakeups.events and inventory.in_breach):
        wakeups.cycle_by(now + _RECHECK_DELAY)
    unsent_deploys.watch(state, now, news=bool(reasons))
    wakeups.cycle_by(wakeups.next_timer())


def _needs_less_headroom(state: State) -> bool:
    """Whether a VM has come to stay down after its host's loss. It frees no room by that."""
    return any(record.home and not restarts(record) for record in state.inventory.journal)


def after_cycle(state: State, now: float) -> None:
    """Schedule the next try for whatever a cycle has left undone."""
    inventory, wakeups = state.inventory, state.wakeups
    if inventory.waiting or state.evacuating or inventory.in_breach or state.tenants.unplaced_gangs:
        wakeups.retry_at = min(wakeups.retry_at, now + wakeups.window.retry)
        wakeups.cycle_by(now + wakeups.window.retry)
    # One more cycle runs once the newest waiting VM is old enough to reserve a host.
    times = inventory.backlog.reserve_times()
    if active := inventory.backlog.active:
        records = (inventory.vms[e] if isinstance(e, str) else e.records[-1] for e in active)
        newest = max(record.requested_at for record in records)
        times.append(newest + state.settings.tuning.reserve_after)
    if times and max(times) > wakeups.began_at:
        wakeups.cycle_by(max(times))
