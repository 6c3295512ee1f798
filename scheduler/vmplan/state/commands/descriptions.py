"""The command that replaces known VMs' descriptions. It changes records, and sends nothing."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import attrs

from vmplan import values
from vmplan.cluster.claims import claim_for
from vmplan.cluster.facts import booked_size
from vmplan.cluster.record import ARRIVALS, VMRecord
from vmplan.cluster.resources import amounts_of, describe, excess
from vmplan.cluster.vm import VM
from vmplan.errors import Conflict
from vmplan.plan.action import CALLS, Cause, Operation
from vmplan.plan.states import UNSENT, ActionRecord
from vmplan.state.commands.base import Command
from vmplan.state.commands.vms import vm_list
from vmplan.state.releases import check_ttl, was_sent
from vmplan.state.state import State
from vmplan.tenants.admission import Granted, why_no_growth

_REPLANNED = frozenset(Cause) - {Cause.SUBMIT, Cause.REBALANCE, *CALLS}
"""The causes of the arrivals that a cycle plans again if they are cancelled."""


@attrs.frozen
class Update(Command[list[str]]):
    """Replace VMs' descriptions, and return those that changed. Skips unknown and released VMs."""

    vms: tuple[VM, ...] = attrs.field(converter=vm_list)

    def run(self, state: State, now: float) -> list[str]:
        changed = []
        for vm in values.distinct(self.vms, "VM"):
            record = state.inventory.vms.get(vm.id)
            if record is not None and not record.released and record.vm != vm:
                check_identity(state, record.vm, vm)
                changed.append(record._replace(vm=vm))
        describe_anew(state, changed, "update", now)
        return [record.vm.id for record in changed]


def describe_anew(state: State, records: Sequence[VMRecord], reason: str, now: float) -> None:
    """Store the records' descriptions and facts, all or none. Each still has its old `shape`."""
    _check_sizes(state, records)
    state.inventory.matcher.check([record.vm for record in records])
    for record in records:
        for entry in _replanned(state, record.vm.id):
            state.ledger.cancel(entry.action.id, now, "its VM's description was changed")
        live = state.inventory.vms[record.vm.id]
        live = live._replace(vm=record.vm, facts=record.facts, facts_at=record.facts_at)
        state.redescribe(live._replace(resized=record.resized), reason)


def may_replan(state: State, vm: str) -> bool:
    """Whether a VM has no host, and only unsent actions that the scheduler would plan again."""
    return not was_sent(state, vm) and _replanned(state, vm) == state.chain(vm)


def check_identity(state: State, old: VM, new: VM) -> None:
    if (new.application, new.task_group) != (old.application, old.task_group):
        raise Conflict(f"VM {new.id} cannot change its application or its task_group")
    # Otherwise the image that it really runs from could be deleted as unused.
    deletes = Operation.PREFETCH in state.ledger.operations
    if deletes and old.image not in (None, new.image) and was_sent(state, new.id):
        raise Conflict(f"VM {new.id} cannot change its image while it is on a host")
    if new.cells != old.cells and was_sent(state, new.id):
        raise Conflict(f"VM {new.id} cannot change its cells while it is on a host")
    check_ttl(state, new)


def _replanned(state: State, vm: str) -> list[ActionRecord]:
    """A VM's arrivals, if a cycle would plan them all again and no call waits behind them."""
    chain = state.chain(vm)
    arrivals = [entry for entry in chain if entry.action.operation in ARRIVALS]
    ours = all(entry.state in UNSENT and entry.action.cause in _REPLANNED for entry in arrivals)
    return arrivals if ours and not any(entry.action.cause in CALLS for entry in chain) else []


def _check_sizes(state: State, records: Sequence[VMRecord]) -> None:
    """Refuse a size that changes during an action with a claim, or exceeds a host or a quota."""
    granted: Granted = {}
    on_hosts = defaultdict[str, Counter[str]](Counter)
    for record in records:
        vm, shape = record.vm.id, booked_size(record.vm, record.facts)
        if shape == record.shape:
            continue
        cancelled = _replanned(state, vm)
        for entry in state.chain(vm):
            if entry.action.operation in (*ARRIVALS, Operation.RESIZE) and entry not in cancelled:
                raise Conflict(f"VM {vm} cannot change its size during {entry.action}")
        if (host := record.home) is None:
            continue
        # Otherwise a description from before the resize would free room that the VM still uses.
        if record.resized:
            raise Conflict(
                f"VM {vm} was resized to {describe(record.shape)}, which `update` cannot change; "
                "start from `vm(id)`, or call `resize`"
            )
        growth = excess(shape, record.shape)
        book, larger = state.inventory.hosts[host], record._replace(resizing=amounts_of(shape))
        claim = claim_for(larger, Operation.RESIZE, book, record.parts)
        on_hosts[host].update(dict(claim))
        needed = tuple((name, on_hosts[host][name]) for name, _ in claim)
        if lack := book.short_to_claim(needed):
            raise Conflict(
                f"VM {vm} cannot grow: {host} lacks {describe(lack.items())}; `resize` moves it "
                "first, and `record_facts` records a size that it has already"
            )
        if why := why_no_growth(state.tenants, record, growth, granted):
            raise Conflict(f"VM {vm} cannot grow: {why}")
