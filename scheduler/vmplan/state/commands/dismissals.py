"""Clears the failures of actions that a later command has made irrelevant."""

from collections.abc import Callable, Iterable

from vmplan.plan.action import Action
from vmplan.plan.states import ActionRecord
from vmplan.state.queries.failures import uncleared_failures
from vmplan.state.state import State


def dismiss(state: State, failures: Iterable[ActionRecord]) -> None:
    """Record failures as dismissed in their VMs' records, and drop the IDs that are obsolete."""
    for failure in failures:
        record = state.inventory.vms[failure.action.vm]
        results = state.ledger.recent.since_failure[record.vm.id].values()
        ids = {*record.dismissed, failure.action.id} & {each.action.id for each in results}
        state.inventory.put(record._replace(dismissed=tuple(sorted(ids))))


def supersede(state: State, vm: str, overruled: Callable[[Action], object]) -> None:
    """Dismiss those of a VM's failures whose actions a later command has `overruled`."""
    dismiss(state, [each for each in uncleared_failures(state, vm) if overruled(each.action)])
