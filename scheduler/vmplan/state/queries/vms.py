"""Where known VMs stand, and finding them by state, host and application."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Annotated, cast

import attrs

from vmplan import fields, values
from vmplan.cluster.parts import allocation_of
from vmplan.cluster.record import VMRecord, VMState, VMStateName
from vmplan.cluster.resources import amounts_of
from vmplan.cluster.vm import VM
from vmplan.state.state import State


@attrs.frozen
class VMStatus:
    """A known VM at one moment. It is the caller's own copy."""

    vm: VM
    """Its description."""
    state: VMStateName
    """A `VMState`. Under this type, mypy refuses to compare it with a misspelt string."""
    host: str | None
    """Where it is, or is being deployed. During a migration, the host that it is leaving."""
    since: float
    """When it entered its state."""
    resources: Mapping[str, float] = attrs.field(hash=False)
    """The size that it is counted with: that of its description, corrected by its facts."""
    released: bool
    """Whether it is being terminated, and will then be forgotten."""
    expires_at: float | None
    """When its deadline ends or, once it has run, its time to live."""
    detail: str
    """Why it is paused, why its last action did not succeed, or why it lost its host."""
    allocation: Mapping[str, tuple[int, ...]] = attrs.field(hash=False)
    """The cells and devices that it has on `host`, by their numbers."""


@attrs.frozen(kw_only=True, field_transformer=fields.checked())
class VMQuery:
    state: Annotated[str, partial(values.member, VMState)] | None
    host: str | None
    application: str | None

    def matches(self, record: VMRecord) -> bool:
        return (
            self.state in (None, record.state)
            and self.host in (None, record.host)
            and self.application in (None, record.vm.application)
        )


def vm_status(state: State, vm_id: str) -> VMStatus:
    return _status(state.inventory.record(vm_id))


def find(state: State, query: VMQuery) -> list[VMStatus]:
    """The VMs that match all that is given, in the order of their IDs."""
    vms = state.inventory.vms
    found = [vm for vm in _candidates(state, query) if query.matches(vms[vm])]
    return [_status(vms[vm]) for vm in sorted(found)]


def _candidates(state: State, query: VMQuery) -> Iterable[str]:
    """The IDs in the narrowest index that covers the matches."""
    inventory, ledger = state.inventory, state.ledger
    vm_state, host, application = query.state, query.host, query.application
    if vm_state is not None and not inventory.counts[VMState(vm_state)]:
        return ()
    if host is not None:
        residents = inventory.hosts[host].residents if host in inventory.hosts else ()
        return {*residents, *(r.action.vm for r in ledger.on_host(host) if r.action.vm)}
    if application is not None:
        app = state.tenants.applications.get(application)
        return app.vms if app else ()
    if vm_state is VMState.WAITING:
        return inventory.waiting
    return ledger.chains if vm_state is VMState.STARTING else inventory.vms


def _status(record: VMRecord) -> VMStatus:
    return VMStatus(
        values.private(record.vm),
        cast("VMStateName", record.state),
        record.host,
        record.since,
        amounts_of(record.shape),
        record.released,
        record.expires_at,
        record.remark,
        allocation_of(record.parts if record.host else ()),
    )
