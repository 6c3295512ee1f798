"""Taking in what a back end sees, without forgetting work in flight.

A look at real hosts takes time, so it may be older than what the books know. It says nothing of a
VM that has an open action, or whose last one ended after the look began.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from vmplan import values
from vmplan.cluster.host import Host
from vmplan.cluster.record import ARRIVALS, Errand, VMState
from vmplan.cluster.resources import shape_of
from vmplan.cluster.standing import Hold
from vmplan.cluster.vm import VM
from vmplan.errors import InputError
from vmplan.plan.states import UNSENT
from vmplan.state.maintenance import turn_away
from vmplan.state.state import State
from vmplan.values import distinct


@attrs.frozen(kw_only=True)
class Look:
    hosts: Sequence[Host]
    unreachable: Mapping[str, str]
    disabled: Mapping[str, str]
    vms: Sequence[tuple[VM, VMState, str]] | None
    """Each with its state and its host. None if the look was at hosts alone."""
    began_at: float

    @classmethod
    def of(
        cls,
        hosts: Iterable[Host],
        running: object,
        off: object,
        unreachable: object,
        disabled: object,
        began_at: float,
    ) -> "Look":
        """From a caller's arguments, checked."""
        vms = [
            (vm, state, host)
            for state, given in ((VMState.RUNNING, running), (VMState.OFF, off))
            for host, found in values.mapping({} if given is None else given, state, _vms).items()
            for vm in found
        ]
        if off is not None and running is None:
            raise InputError("off needs running too, or every running VM would seem to be gone")
        return cls(
            hosts=values.list_of(hosts, Host, "hosts"),
            unreachable=values.mapping(unreachable or {}, "unreachable", _why),
            disabled=values.mapping(disabled or {}, "disabled", _why),
            vms=None if running is None else vms,
            began_at=began_at,
        )


def _why(value: object, what: str) -> str:
    return values.remark(values.instance(value, str, what))


def _vms(value: Any, what: str) -> tuple[VM, ...]:
    return values.list_of(value, VM, what)


def sync(state: State, look: Look, now: float) -> None:
    inventory = state.inventory
    listed = {host.id for host in look.hosts}
    fenced = inventory.fenced
    seen: dict[str, tuple[VM, VMState, str]] = {}
    for vm, found, host in look.vms or ():
        if host not in listed:
            raise InputError(f"VM {vm.id} is on {host}, which is not among the hosts")
        known = inventory.vms.get(vm.id)
        # A fenced host's copy is a leftover. Of two copies, the one that the books know counts.
        if host not in fenced and (vm.id not in seen or (known and known.host == host)):
            seen[vm.id] = vm, found, host
    inventory.check_vms([vm for vm, _, _ in seen.values() if vm.id not in inventory.vms])
    state.add_hosts(look.hosts)

    for host, book in inventory.hosts.items():
        lost = "" if host in listed else "missing from the inventory"
        if host in look.unreachable:
            lost = f"unreachable: {look.unreachable[host]}".removesuffix(": ")
        disabled = (look.disabled[host] or "disabled") if host in look.disabled else ""
        if (lost, disabled) != (book.standing.lost, book.standing.disabled):
            inventory.restand(host, lost=lost, disabled=disabled)
            if lost or disabled:
                turn_away(state, host, now)
    if look.vms is None:
        return
    for vm, found, host in seen.values():
        if _speaks_of(state, vm.id, look):
            _see(state, vm, found, host, now)
    for book in inventory.hosts.values():
        if not book.standing.lost and book.standing.hold != Hold.FENCED:
            for name in [vm for vm in book.residents if vm not in seen]:
                if _speaks_of(state, name, look):
                    detail = "it is missing from the inventory"
                    gone = inventory.vms[name]._replace(state=VMState.GONE, detail=detail)
                    state.lifecycle.follow(gone)


def update(state: State, vms: Sequence[VM], now: float) -> None:
    """Describe known VMs anew. An unknown or released one is passed over."""
    inventory = state.inventory
    changed = []
    for vm in distinct(vms, "VM"):
        record = inventory.vms.get(vm.id)
        if record is None or record.released or record.vm == vm:
            continue
        if (vm.application, vm.task_group) != (record.vm.application, record.vm.task_group):
            raise InputError(f"VM {vm.id} cannot change its application or its task_group")
        arrivals = [r for r in state.chain(vm.id) if r.action.operation in ARRIVALS]
        ours = record.errand is not Errand.NONE and all(r.state in UNSENT for r in arrivals)
        if arrivals and not ours and shape_of(vm.resources) != record.shape:
            raise InputError(f"VM {vm.id} cannot change its size during {arrivals[0].action}")
        changed.append((vm, arrivals if ours else []))
    inventory.tagging.check([vm for vm, _ in changed])
    for vm, arrivals in changed:
        for other in arrivals:
            state.ledger.cancel(other.action.id, now, "its VM was described anew")
        state.lifecycle.follow(inventory.vms[vm.id]._replace(vm=vm, shape=shape_of(vm.resources)))
        inventory.doubt(vm.id)
        inventory.openings += 1


def _speaks_of(state: State, vm: str, look: Look) -> bool:
    record, last = state.inventory.vms.get(vm), state.ledger.last_sent.get(vm)
    if record is not None and record.home is not None and record.requested_at > look.began_at:
        return False
    chain = state.chain(vm)
    unstarted = record is not None and record.state is VMState.STARTING and not chain[0].sends
    settled = (last.changed_at if last else state.ledger.forgotten_at) < look.began_at
    return (not chain or unstarted) and settled


def _see(state: State, vm: VM, found: VMState, host: str, now: float) -> None:
    inventory = state.inventory
    if vm.id in inventory.vms:
        for other in state.chain(vm.id)[:1]:
            state.ledger.cancel(other.action.id, now, f"its VM was found on {host}")
        record = inventory.vms[vm.id]
        if (record.state, record.host) != (found, host):
            state.lifecycle.follow(record._replace(state=found, host=host, failures=0, detail=""))
            inventory.doubt(vm.id)
    else:
        inventory.enter(vm, found, host, now)
