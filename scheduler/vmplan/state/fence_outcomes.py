"""What a fence of its host would do to a VM. Warnings and `explain` both put this in words.

It forecasts `Fence` and `Lifecycle.host_lost`, and changes nothing.
"""

from enum import Enum, auto

from vmplan.cluster.record import VMRecord
from vmplan.plan.action import Operation
from vmplan.plan.states import UNSETTLED
from vmplan.state.state import State


class FenceOutcome(Enum):
    MIGRATING = auto()
    """The VM may be alive on its other host, so nothing happens until the migration's result."""
    ENDED = auto()
    """It is released or being terminated, and the fence completes that."""
    PREEMPTED = auto()
    """It is being evicted, and waits for a host again."""
    FORGOTTEN = auto()
    """It has `on_lost="forget"`."""
    PARKED = auto()
    """It is meant to be off."""
    TWIN = auto()
    """It stays down while a second copy of it may run."""
    RESTARTED = auto()
    """It starts on another host, if one can take it."""


def outcome_of_fence(state: State, record: VMRecord, host: str) -> FenceOutcome:
    """The outcome for a VM that is on `host`, or has been sent to it."""
    sent = (entry.action for entry in state.chain(record.vm.id) if entry.state in UNSETTLED)
    in_flight = {action.operation for action in sent if host in (action.host, action.source)}
    terminating = Operation.TERMINATE in in_flight
    forgets = record.vm.on_lost == "forget" and record.home is not None
    if Operation.MIGRATE in in_flight:
        return FenceOutcome.MIGRATING
    if record.released:
        return FenceOutcome.ENDED
    if record.stopped_for_eviction or (record.evicting and (terminating or not forgets)):
        return FenceOutcome.PREEMPTED
    if terminating:
        return FenceOutcome.ENDED
    if forgets:
        return FenceOutcome.FORGOTTEN
    if record.home is not None and not state.meant_to_run(record.vm.id):
        return FenceOutcome.PARKED
    return FenceOutcome.TWIN if record.twin else FenceOutcome.RESTARTED
