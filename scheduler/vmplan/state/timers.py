"""What happens when a timer fires. A timed feature is a member of `Timer` and a case here."""

from typing import assert_never

from vmplan.cluster.wakeups import Timer, Wake
from vmplan.plan.action import Action, Cause
from vmplan.plan.submission import Plan
from vmplan.planners.proposal import Proposal
from vmplan.state import failover
from vmplan.state.apply import apply
from vmplan.state.releases import expire
from vmplan.state.state import State


def fire_timers(state: State, now: float) -> bool:
    """Handle the timers that are due. Returns whether that added any action."""
    first_id = state.ledger.next_id
    for timer, subject in state.wakeups.due_timers(now):
        match timer:
            case Timer.TERMINATE:
                _terminate(state, subject, now)
            case Timer.RETRY:
                state.wakeups.wake(Wake.RETRY)
            case Timer.EXPIRE:
                if not state.why_paused:  # After a restore, `restores.end_pause` does it.
                    expire(state, subject, now)
            case Timer.RESTART:
                _restart(state, subject, now)
            case Timer.HOST_REST:
                state.lifecycle.health.end_rest(subject)
            case Timer.APPLICATION:
                state.tenants.touched.add(subject)
            case Timer.FAILOVER:
                failover.review(state, now)
            case _:
                assert_never(timer)
    return state.ledger.next_id > first_id


def _restart(state: State, vm: str, now: float) -> None:
    record = state.inventory.vms[vm]
    if record.host is not None and vm not in state.ledger.chains:
        action = Action.resume(vm, host=record.host, priority=state.tenants.priority(record.vm))
        # It may be refused, for example while a second copy of the VM may be running.
        if apply(state, Proposal(Cause.RESTART, Plan([action])), now).refused:
            state.wakeups.set_timer(Timer.RESTART, vm, now + state.wakeups.window.retry)


def _terminate(state: State, vm: str, now: float) -> None:
    record = state.inventory.vms[vm]
    # If the VM has an action, the timer is set again when that action is settled.
    if record.host is not None and vm not in state.ledger.chains:
        action = Action.terminate(vm, host=record.host, priority=state.tenants.priority(record.vm))
        cause = Cause.RELEASE if record.released else Cause.PREEMPT
        apply(state, Proposal(cause, Plan([action])), now)
