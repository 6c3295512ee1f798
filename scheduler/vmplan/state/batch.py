"""What the writer does with the state at the end of each batch of commands and results."""

from vmplan.cluster.wakeups import Wake
from vmplan.plan.action import Action, Operation
from vmplan.plan.states import READY
from vmplan.state.state import State
from vmplan.state.timers import fire_timers
from vmplan.state.triggers import after_batch
from vmplan.tenants.evictions import spare_victims


def tick(state: State, now: float) -> None:
    """The timer's beat: actions time out, and a cycle that is due starts."""
    state.ledger.expire(now)
    if state.wakeups.due_at <= now:
        state.wakeups.wake(Wake.NOW)


def advance(state: State, now: float) -> list[Action]:
    """Start whatever a batch has made possible. Returns the actions to send after the commit."""
    if not state.places:
        return state.ledger.dispatch(now)
    follow_up(state, now)
    sent = state.ledger.dispatch(now)
    # Dispatch cancels stale actions, which can make a released VM due for its terminate.
    while fire_timers(state, now):
        sent += state.ledger.dispatch(now)
    state.progress.settle(now)
    after_batch(state, now)
    return sent


def follow_up(state: State, now: float) -> None:
    """Do what follows from the batch so far, and from the time. Calling it twice is harmless."""
    _cancel_resends(state, now)
    state.clear_fenced(now)
    if state.tenants.applications:
        spare_victims(state.inventory, state.ledger, now)
    fire_timers(state, now)


def _cancel_resends(state: State, now: float) -> None:
    """A release leaves an action in flight alone. If a probe finds it absent, it is not resent."""
    for action in [r.action for r in state.ledger.journal if r.state is READY and r.sends]:
        record = state.inventory.vms.get(action.vm)
        if record and record.released and action.operation is not Operation.TERMINATE:
            state.ledger.cancel(action.id, now, "its VM was released")
