"""Upgrades format 1, which stored no cause or claim with an action: its VM's row gives both.

Nor did it store which devices a VM has, so they are assigned here.
"""

from collections.abc import Iterable, Mapping

import attrs

from vmplan.cluster.parts import NO_LAYOUT
from vmplan.cluster.record import ARRIVALS, VMRecord
from vmplan.plan.action import Cause, Operation
from vmplan.plan.states import ActionRecord
from vmplan.state.persistence.tables import VMS, Rows
from vmplan.state.state import State

_CAUSES = {
    "": Cause.SUBMIT,
    "place": Cause.REQUEST,
    "drain": Cause.DRAIN,
    "mend": Cause.REPAIR,
    "replace": Cause.REPLACE,
    "preempt": Cause.PREEMPT,
}
"""The cause for each value of the `errand` column."""


def completed(
    records: Iterable[ActionRecord], stored: Rows, vms: Mapping[str, VMRecord]
) -> list[ActionRecord]:
    """Copies of the open actions that have no cause, with their causes and claims filled in."""
    if not (old := [record for record in records if record.action.cause is None]):
        return []
    column = VMS.columns.index("errand")
    errands = {row[0]: row[column] for row in stored[VMS]}
    causes = {r.action.id: _CAUSES[errands.get(r.action.vm, "")] for r in old}
    # A preemptor's deploy and its victims' migrations were stored as if it replaced them.
    for action in (r.action for r in old if causes[r.action.id] is Cause.REPLACE):
        if action.operation is Operation.DEPLOY and vms[action.vm].preempted:
            moves = (int(i) for i in action.after if causes.get(int(i)) is Cause.REPLACE)
            causes |= dict.fromkeys([action.id, *moves], Cause.PREEMPT)
    return [_complete(r, causes[r.action.id], vms.get(r.action.vm)) for r in old]


def allocate(state: State, upgraded: Iterable[int]) -> None:
    """Give devices to the VMs that lack theirs, and to the claims of some `completed` actions."""
    inventory = state.inventory
    books = [book for book in inventory.hosts.values() if book.layout is not NO_LAYOUT]
    for book in books:
        if any(
            not (r := inventory.vms[vm]).parts and book.layout.binds(r.need)
            for vm in book.residents
        ):
            inventory.refit(book)
    inventory.settle_guesses()
    for action in (state.ledger.records[i].action for i in upgraded if books):
        state.refit_claims(action.vm)


def _complete(record: ActionRecord, cause: Cause, vm: VMRecord | None) -> ActionRecord:
    operation = record.action.operation
    if vm is not None and vm.released and operation is Operation.TERMINATE:
        cause = Cause.RELEASE
    claim = vm.shape if vm is not None and operation in ARRIVALS else ()
    return attrs.evolve(record, action=attrs.evolve(record.action, cause=cause), claim=claim)
