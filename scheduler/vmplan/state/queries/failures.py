"""Which failures still matter: those that nothing has made good, and whose aim is still wanted.

The status, `explain` and a drain's status all ask here. An abort is no failure. Under a bare
`Executor`, which knows only actions, only a later success clears one.
"""

from collections.abc import Callable, Iterator
from functools import cache

from vmplan.cluster.record import VMRecord
from vmplan.plan.action import Action, Cause, Operation, subject
from vmplan.plan.states import CANCELLED, DONE, ERROR, ActionRecord
from vmplan.state.state import State

_POWER = frozenset({Operation.POWEROFF, Operation.RESUME, Operation.REBOOT})
_NEW_LIFE = frozenset({Operation.DEPLOY, Operation.TERMINATE})

_MakingWay = Callable[[], set[int]]
"""Gives the IDs of the failed moves that were to make room for drains. Few failures need them."""


def open_failures(state: State) -> list[ActionRecord]:
    """The latest that matters of each VM, each image and each host to fence, newest first."""
    found: dict[tuple[str, str], ActionRecord] = {}
    judged: set[tuple[str | None, str]] = set()
    making_way = cache(lambda: _making_way(state))
    for record in reversed(state.ledger.recent.records.values()):
        action = record.action
        if action.vm:
            if record.state is ERROR and _failure_of(state, action.vm, making_way) is record:
                found["vm", action.vm] = record
        elif _is_result(record) and (action.image, action.host) not in judged:
            judged.add((action.image, action.host))
            if record.state is ERROR and _host_still_needs(state, record):
                found.setdefault((action.operation, subject(action)), record)
    return list(found.values())


def failure_of(state: State, vm_id: str) -> ActionRecord | None:
    """A VM's latest failure that still matters."""
    return _failure_of(state, vm_id, lambda: _making_way(state))


def failures_of(state: State, vm_id: str) -> list[ActionRecord]:
    """All of a VM's failures that still matter, newest first."""
    making_way = cache(lambda: _making_way(state))
    uncleared = uncleared_failures(state, vm_id)
    return [each for each in uncleared if _vm_still_needs(state, each, making_way)]


def is_pursued(state: State, failure: ActionRecord) -> bool:
    """Whether vmplan itself wants what a VM's open failure was for. If not, it is only news."""
    action, vm = failure.action, state.inventory.vms[failure.action.vm]
    if vm.home is None or vm.released or vm.evicting:
        return True
    if action.source:
        repairs = action.cause is Cause.REPAIR and bool(vm.breach)
        return repairs or action.cause is Cause.DRAIN or vm.home in state.inventory.draining
    return vm.restarting and action.operation is Operation.RESUME


def drain_failures(state: State, host: str) -> list[ActionRecord]:
    """The failures that keep VMs on a drained host, newest first.

    They are those of the VMs' own moves and releases, and of the moves that were to make room.
    """
    found = {r.action.id: r for r in _awaited_failures(state, host)}
    awaited = set(found)
    has_failed = state.ledger.recent.since_failure.__contains__
    for vm in filter(has_failed, state.inventory.hosts[host].residents):
        for record in uncleared_failures(state, vm):
            if record.action.source or record.action.cause is Cause.RELEASE:
                found[record.action.id] = record
    current = (r for r in found.values() if _vm_still_needs(state, r, lambda: awaited))
    return sorted(current, key=lambda record: (record.changed_at, record.action.id), reverse=True)


def _is_result(record: ActionRecord) -> bool:
    return record.state is DONE or (record.state is ERROR and not record.aborting)


def _failure_of(state: State, vm_id: str, making_way: _MakingWay) -> ActionRecord | None:
    for record in uncleared_failures(state, vm_id):
        if not state.places or _vm_still_needs(state, record, making_way):
            return record
    return None


def uncleared_failures(state: State, vm_id: str) -> Iterator[ActionRecord]:
    """A VM's failures that no success has made good and no command has cleared, newest first."""
    later: list[str] = []
    dismissed = vm.dismissed if (vm := state.inventory.vms.get(vm_id)) else ()
    for record in reversed(state.ledger.recent.since_failure.get(vm_id, {}).values()):
        if record.state is DONE:
            later.append(record.action.operation)
        elif record.action.id in dismissed:
            continue
        elif not any(_makes_good(operation, record.action) for operation in later):
            yield record


def _makes_good(operation: str, failed: Action) -> bool:
    """Whether the success of another operation settles what a failed action left open."""
    if operation in _NEW_LIFE or failed.operation is Operation.DEPLOY:
        return True
    if operation is Operation.RESIZE:
        return failed.cause is Cause.RESIZE
    # A guest that has rebooted is no nearer to being stopped.
    if (failed.operation, operation) == (Operation.POWEROFF, Operation.REBOOT):
        return False
    return operation in _POWER and failed.operation in _POWER


def _vm_still_needs(state: State, failure: ActionRecord, making_way: _MakingWay) -> bool:
    action, failed_at = failure.action, failure.changed_at
    vm = state.inventory.vms.get(action.vm)
    if vm is None or failed_at < vm.requested_at:  # An earlier VM may have had the same ID.
        return False
    if action.operation is Operation.TERMINATE:
        return vm.home is not None
    if vm.released:
        return False
    if action.operation is Operation.DEPLOY:
        return vm.home is None and vm.seen_at <= failed_at
    if vm.home is None:
        return False
    if action.source:
        return vm.home == action.source and _move_is_wanted(state, vm, failure, making_way)
    if action.cause is Cause.PREEMPT and not state.inventory.waiting:
        return False
    return action.operation not in _POWER or vm.since <= failed_at


def _move_is_wanted(
    state: State, vm: VMRecord, failure: ActionRecord, making_way: _MakingWay
) -> bool:
    inventory, action = state.inventory, failure.action
    if action.source in inventory.draining:
        return True
    if action.host not in inventory.hosts:
        return False
    match action.cause:
        case Cause.DRAIN:
            return action.id in making_way()
        case Cause.REPAIR:
            return bool(vm.breach or inventory.waiting)
        case Cause.REPLACE | Cause.PREEMPT:
            return bool(inventory.waiting)
        case Cause.REBALANCE:
            plans = state.ledger.plans.records.values()
            return not any(p.optimizes == action.cluster and p.id > failure.plan for p in plans)
        case _:
            return True


def _making_way(state: State) -> set[int]:
    drained = state.inventory.draining
    return {record.action.id for host in drained for record in _awaited_failures(state, host)}


def _awaited_failures(state: State, host: str) -> Iterator[ActionRecord]:
    """The failures with which the last moves off a host were cancelled."""
    recent = state.ledger.recent
    ended = [recent.last[vm] for vm in state.inventory.hosts[host].residents if vm in recent.last]
    cancelled = [r for r in ended if r.state is CANCELLED and r.action.source == host]
    seen: set[int] = set()
    for record in cancelled:  # It grows as the search finds more.
        unseen = {*map(int, record.action.after)} - seen
        seen |= unseen
        for earlier in filter(None, map(recent.records.get, unseen)):
            if earlier.state is CANCELLED:
                cancelled.append(earlier)
            elif earlier in uncleared_failures(state, earlier.action.vm):
                yield earlier


def _host_still_needs(state: State, failure: ActionRecord) -> bool:
    """Whether a host still lacks the image that it failed to fetch, or is still to be fenced."""
    if not state.places:
        return True
    action, inventory = failure.action, state.inventory
    if action.host not in inventory.hosts or action.host in inventory.fenced:
        return False
    if action.image is not None:
        return not state.images.has(action.host, action.image)
    lost_at = inventory.hosts[action.host].status.lost_at
    return lost_at is not None and lost_at <= failure.changed_at
