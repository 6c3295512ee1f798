"""What a back end finds out about VMs, as opposed to what users say of them."""

from typing import Annotated

import attrs

from vmplan import fields
from vmplan.cluster.hardware import Allocation
from vmplan.cluster.resources import Resources, Shape, shape_of
from vmplan.cluster.vm import VM, HostIds
from vmplan.fields import Json, Label

_Reason = Annotated[fields.Remark, Label("a reason")]


@attrs.frozen(kw_only=True, field_transformer=fields.checked())
class Facts:
    """What the back end knows about one VM, as opposed to what its description asks for.

    Pass it to `record_facts` or `sync`. It is stored, and survives `update` and the loss of the
    VM's host.
    """

    data: Json = attrs.field(default=None, repr=False, hash=False)
    """Any JSON, such as the VM's definition.

    A driver gets it in `action.facts`. It is never shown.
    """
    resources: Resources = attrs.field(factory=dict, hash=False)
    """The VM's real size. vmplan counts these amounts in place of the described ones."""
    hosts: HostIds | None = None
    """The only hosts that it can move to or restart on.

    None allows any. It may stay where it is.
    """
    reason: _Reason = ""
    """Why the VM is limited to `hosts`, such as "its disk is on h1"."""
    immovable: _Reason = ""
    """Why the VM cannot be migrated at all. Empty if it can."""
    rebalance: bool = True
    """False keeps rebalancing from moving it. Drains still do."""
    allocation: Allocation = attrs.field(factory=dict, hash=False)
    """The numbers of the NUMA cells and devices that it really has, such as `{"gpu": [3]}`."""


@attrs.frozen(field_transformer=fields.checked())
class Unmanaged:
    """A VM that vmplan must leave alone, for `sync`. It uses capacity, and blocks a drain."""

    id: Annotated[str, Label("an unmanaged VM's id")]
    """Its name in the back end."""
    resources: Resources = attrs.field(hash=False)
    """What it uses of its host, by resource name."""
    reason: _Reason = attrs.field(default="", kw_only=True)
    """Why it is not managed, for the operator."""
    excluded: bool = attrs.field(default=False, kw_only=True)
    """True if the operator excluded it on purpose. Otherwise it raises an alert."""
    allocation: Allocation = attrs.field(factory=dict, kw_only=True, hash=False)
    """The numbers of the NUMA cells and devices that it has, as in `Facts.allocation`."""


def booked_size(vm: VM, facts: Facts | None) -> Shape:
    """The described size, corrected by the facts unless they would make it zero."""
    if facts is None or not facts.resources:
        return shape_of(vm.resources)
    return shape_of({**vm.resources, **facts.resources}) or shape_of(vm.resources)
