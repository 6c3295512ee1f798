"""What the writer does with the state at the end of each batch of commands and results."""

from vmplan.cluster.record import VMRecord, VMState
from vmplan.cluster.wakeups import Wake
from vmplan.plan.action import Action, Cause, Operation
from vmplan.plan.states import CANCELLED, DONE, READY
from vmplan.state import failover
from vmplan.state.commands.hosts import reset_search
from vmplan.state.downloads import drop_unwanted
from vmplan.state.state import State
from vmplan.state.timers import fire_timers
from vmplan.state.triggers import after_batch


def tick(state: State, now: float) -> None:
    """Run one tick: time out actions, and start a cycle if one is due."""
    state.ledger.expire(now, probes=state.settings.driver.probes)
    if state.fences.open:  # No other event reports that a fence has timed out.
        state.fences.review_soon()
    if state.wakeups.due_at <= now:
        state.wakeups.wake(Wake.NOW)


def advance(state: State, now: float) -> list[Action]:
    """Start whatever a batch has made possible. Returns the actions to send after the commit."""
    if not state.places:
        return state.ledger.dispatch(now)
    follow_up(state, now)
    if state.inventory.draining:
        _search_after_last_moves(state)
    sent = state.ledger.dispatch(now)
    # Dispatch cancels stale actions, which can make a released VM due for its terminate.
    while fire_timers(state, now):
        sent += state.ledger.dispatch(now)
    state.progress.settle(now)
    after_batch(state, now)
    return sent


def follow_up(state: State, now: float) -> None:
    """Apply the consequences of the batch so far, and fire due timers. Repeating it is harmless."""
    settle_results(state, now)
    state.clear_fenced(now)
    if state.tenants.applications:
        _spare_victims(state, now)
    if state.images.prefetches:
        drop_unwanted(state, now)
    fire_timers(state, now)


def settle_results(state: State, now: float) -> None:
    """Finish what this batch's results require, since the next owner will not see those results."""
    state.inventory.settle_guesses()
    _cancel_resends(state, now)
    failover.take_results(state, now)


def _search_after_last_moves(state: State) -> None:
    """Search again for a drain's remaining VMs once its moves have ended, which may free room."""
    ledger = state.ledger
    moved = (r.action for r in ledger.journal if r.state is DONE and r.action.cause is Cause.DRAIN)
    for host in sorted(state.inventory.draining.intersection(move.source for move in moved)):
        if state.inventory.hosts[host].vms and not ledger.on_host(host):
            reset_search(state, host)


def _cancel_resends(state: State, now: float) -> None:
    """Cancel the actions that a probe found absent, if their VM was released or they are stale."""
    for absent in [r for r in state.ledger.journal if r.state is READY and r.sends]:
        action = absent.action
        record = state.inventory.vms.get(action.vm)
        if record and record.released and action.operation is not Operation.TERMINATE:
            state.ledger.cancel(action.id, now, "its VM was released")
        # Dispatch would not check a held action until its host is reachable again.
        elif action.id in state.ledger.held and (why := state.lifecycle.stale(absent)):
            state.ledger.cancel(action.id, now, f"stale: {why}")


def _spare_victims(state: State, now: float) -> None:
    """Cancel the unsent poweroffs that only made room for a deploy which this batch cancelled."""
    ledger = state.ledger
    ended = [r.action for r in ledger.journal if r.state is CANCELLED and r.action.after]
    for deploy in (action for action in ended if action.operation is Operation.DEPLOY):
        for earlier in filter(None, (ledger.records.get(int(i)) for i in deploy.after)):
            if (victim := state.inventory.vms.get(earlier.action.vm)) is None:
                continue
            first = state.chain(victim.vm.id)[0].action
            untouched = victim.evicting and first.operation is Operation.POWEROFF
            if untouched and not _gang_is_broken(state, victim):
                ledger.cancel(first.id, now, f"{deploy} was cancelled")


def _gang_is_broken(state: State, victim: VMRecord) -> bool:
    """Whether a victim's gang has already lost a member, so that the rest must be evicted too."""
    if (app := state.tenants.of(victim.vm)) is None or app.application.gang is None:
        return False
    for member in (state.inventory.vms[vm] for vm in app.vms):
        sent = any(entry.sends for entry in state.chain(member.vm.id))
        if member.evicting and (sent or member.state is VMState.OFF):
            return True
        if member.state is VMState.WAITING and member.was_preempted:
            return True
    return False
