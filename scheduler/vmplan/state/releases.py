"""The end of a VM: on request, at its deadline, or when its time to live is over."""

from vmplan.cluster.vm import VM
from vmplan.plan.action import Operation
from vmplan.plan.plans import PlanState
from vmplan.plan.states import UNSETTLED
from vmplan.state.state import State


def release(state: State, vm_id: str, reason: str, now: float) -> bool:
    """Have a VM terminated, or forget it if it has no host. False if it is unknown or released."""
    record = state.inventory.vms.get(vm_id)
    state.restored_releases.discard(vm_id)
    if record is None or record.released:
        return False
    state.rest_after(record, record.reserved_until)
    record = record._replace(released=True, release_reason=reason, restarting=False)
    state.inventory.put(record._replace(failures=0, retry_at=0))
    for other in reversed(state.chain(vm_id)):
        # Keep an approved terminate. Cancel an unapproved one, since a release needs no approval.
        proposed = state.ledger.plans.records[other.plan].state is PlanState.PROPOSED
        if proposed or other.action.operation is not Operation.TERMINATE:
            state.ledger.cancel(other.action.id, now, "its VM was released")
        operation = other.action.operation
        if operation is Operation.DEPLOY and state.settings.driver.can_abort(operation):
            state.ledger.abort(other.action.id)
    # If a terminate was cancelled with the rest of the chain, the next need not back off.
    if record := state.inventory.vms.get(vm_id):
        state.inventory.put(record._replace(retry_at=0))
    return True


def expire(state: State, vm_id: str, now: float) -> None:
    """End a VM whose time is up. A deploy in flight has met the deadline, unless it fails."""
    if state.inventory.vms[vm_id].started_at is not None:
        release(state, vm_id, "ttl", now)
    elif not any(entry.state in UNSETTLED for entry in state.chain(vm_id)):
        release(state, vm_id, "deadline", now)


def check_ttl(state: State, vm: VM) -> None:
    if vm.ttl is not None:
        state.settings.driver.require(Operation.TERMINATE, f"VM {vm.id} cannot have a ttl")


def was_sent(state: State, vm_id: str) -> bool:
    """Whether a VM is on a host, or has an action that was sent to the driver."""
    record = state.inventory.vms.get(vm_id)
    return bool(record and record.home) or any(action.sends for action in state.chain(vm_id))
