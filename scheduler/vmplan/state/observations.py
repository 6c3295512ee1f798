"""What follows when a back end finds a VM in another state than vmplan has recorded."""

from typing import Literal

from vmplan.cluster.record import FOUND, POWERED, VMRecord, VMState, effect_of
from vmplan.errors import Conflict
from vmplan.plan.action import Action, Operation
from vmplan.plan.states import UNSETTLED
from vmplan.state.releases import release
from vmplan.state.state import State

Seen = Literal["running", "paused", "off", "crashed", "gone"]

_NO_CAUSE = "its back end gives no cause"


def observe(state: State, vm_id: str, seen: Seen, host: str | None, why: str, now: float) -> bool:
    """Record one observation. With `host`, it is about that host alone, and may be outdated."""
    if host is not None and host not in state.inventory.retired:
        state.inventory.book(host)
    if seen == "gone" and vm_id not in state.inventory.vms:
        return False
    record = state.inventory.record(vm_id)
    if (chain := state.chain(vm_id)) and chain[0].state in UNSETTLED:
        _check_explained(record, chain[0].action, seen, host)
        return False
    home = record.home
    if seen == "gone" and ((home and host in (None, home)) or (record.missing_at and host is None)):
        _gone(state, vm_id, why, now)
    elif home is None or host not in (None, home):
        if seen in ("running", "paused"):
            where = f"on {home}" if home else record.state
            raise Conflict(f"VM {vm_id} is {where}; `sync` or `adopt` records it on another host")
        return False
    elif record.state is (found := VMState.OFF if seen == "crashed" else VMState(seen)):
        # An inventory that began before now must not undo this either.
        state.inventory.put(record._replace(seen_at=now, why_paused=why_paused(found, why)))
        _has_survived(state, vm_id, home)
        return False
    elif seen == "crashed" or (seen == "off" and state.fails_over(record)):
        crashed(state, vm_id, home, why, now)
    else:
        found_as(state, vm_id, found, home, why, now)
        _has_survived(state, vm_id, home)
    return True


def _has_survived(state: State, vm_id: str, host: str) -> None:
    """Record that a VM survived while its host was unreachable, if it was."""
    if vm_id in (unseen := state.inventory.hosts[host].status.unseen):
        state.inventory.set_status(host, unseen=tuple(vm for vm in unseen if vm != vm_id))


def why_paused(found: VMState, why: str) -> str:
    return (why or _NO_CAUSE) if found is VMState.PAUSED else ""


def found_as(state: State, vm_id: str, found: VMState, host: str, why: str, now: float) -> None:
    """Record that a VM with no action in flight is in another state or on another host."""
    record, cause = state.inventory.vms[vm_id], why_paused(found, why)
    reason = f"its VM was found {found} on {host}"
    if record.host != host or record.evicting or not POWERED.issuperset((record.state, found)):
        state.rebook(vm_id, found, host, reason, now, detail="" if cause else why, why_paused=cause)
        return
    # It has only paused or woken, so a stop or a move that is queued for it still makes sense.
    state.inventory.put_observed(record.after(FOUND[found], now, seen_at=now, why_paused=cause))
    for first in state.chain(vm_id)[:1]:
        if found not in effect_of(first.action.operation):
            state.ledger.cancel(first.action.id, now, reason)


def _check_explained(record: VMRecord, action: Action, seen: Seen, host: str | None) -> None:
    """Refuse an observation that the action in flight does not explain: it may be outdated."""
    expected = effect_of(action.operation).get(record.state)
    elsewhere = host not in (None, action.host)
    if not (elsewhere or expected is VMState.GONE or str(expected) == seen):
        raise Conflict(
            f"VM {record.vm.id} has {action} in flight; `wait_for` the VM, then look at it again"
        )


def _gone(state: State, vm_id: str, why: str, now: float) -> None:
    why, to_run = why or "its back end says it is gone", state.meant_to_run(vm_id)
    record = state.inventory.vms[vm_id]
    restarts = state.restarts_if_lost(record) or state.fails_over(record, gone=True)
    home = record.home
    state.cancel_chain(vm_id, now, "its VM is gone")
    state.lifecycle.vanished(state.inventory.vms[vm_id], why, now, to_run=to_run, restarts=restarts)
    state.watermarks = state.watermarks.with_gone(vm_id, home, now)


def crashed(
    state: State, vm_id: str, host: str, why: str, now: float, found: VMState = VMState.OFF
) -> None:
    """Record that a VM with no action in flight has crashed, and apply its `on_lost`.

    It is off, or paused if its back end has kept its memory.
    """
    detail = f"it crashed: {why}".removesuffix(": ")
    record, to_run = state.inventory.vms[vm_id], state.meant_to_run(vm_id)
    operations = () if record.released else state.ledger.operations
    restarts = state.restarts_if_lost(record)
    cause = why_paused(found, why)
    state.rebook(vm_id, found, host, "its VM crashed", now, "crashed", detail, cause)
    if record.vm.on_lost == "forget" and Operation.TERMINATE in operations:
        release(state, vm_id, "crashed", now)
    elif restarts and to_run and Operation.RESUME in operations:
        # A guest that crashes as it boots must not keep a slot busy.
        retry_at = record.since + state.wakeups.window.retry if record.reason == "restart" else 0
        off = state.inventory.vms[vm_id]
        state.inventory.put(off._replace(restarting=True, retry_at=retry_at))
