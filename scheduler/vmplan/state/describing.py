"""Changing what is known of a VM: its description, and its back end's facts."""

from collections.abc import Mapping, Sequence

from vmplan import values
from vmplan.cluster.facts import Facts, booked_size
from vmplan.cluster.record import ARRIVALS, Errand, VMRecord
from vmplan.cluster.vm import VM
from vmplan.errors import InputError
from vmplan.plan.states import UNSENT
from vmplan.state.state import State


def update(state: State, vms: Sequence[VM], now: float) -> None:
    """Describe known VMs anew. An unknown or released one is passed over."""
    inventory = state.inventory
    changed = []
    for vm in values.distinct(vms, "VM"):
        record = inventory.vms.get(vm.id)
        if record is None or record.released or record.vm == vm:
            continue
        if (vm.application, vm.task_group) != (record.vm.application, record.vm.task_group):
            raise InputError(f"VM {vm.id} cannot change its application or its task_group")
        arrivals = [r for r in state.chain(vm.id) if r.action.operation in ARRIVALS]
        ours = record.errand is not Errand.NONE and all(r.state in UNSENT for r in arrivals)
        if arrivals and not ours and booked_size(vm, record.facts) != record.shape:
            raise InputError(f"VM {vm.id} cannot change its size during {arrivals[0].action}")
        changed.append((vm, arrivals if ours else []))
    inventory.matcher.check([vm for vm, _ in changed])
    for vm, arrivals in changed:
        for other in arrivals:
            state.ledger.cancel(other.action.id, now, "its VM was described anew")
        _store(state, inventory.vms[vm.id]._replace(vm=vm))


def checked_facts(facts: Mapping[str, Facts] | None) -> dict[str, Facts]:
    given = {} if facts is None else facts
    return values.mapping(given, "facts", lambda value, what: values.instance(value, Facts, what))


def record_facts(state: State, found: Mapping[str, Facts], as_of: float) -> list[str]:
    """Store the facts of known VMs. Returns the VMs that changed.

    A claim follows its VM's size, and an unsent action is held against the facts before it goes.
    """
    changed = []
    for vm_id, facts in found.items():
        record = state.inventory.vms.get(vm_id)
        if record is not None and record.facts != facts:
            _store(state, record._replace(facts=facts, facts_at=as_of))
            changed.append(vm_id)
    return changed


def _store(state: State, record: VMRecord) -> None:
    state.lifecycle.update(record._replace(shape=booked_size(record.vm, record.facts)))
    state.inventory.recheck(record.vm.id)
    state.inventory.openings += 1
