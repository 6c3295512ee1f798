"""What a back end finds out about VMs, as opposed to what users say of them."""

from collections.abc import Collection, Mapping
from typing import Any

import attrs

from vmplan import values
from vmplan.cluster.resources import Shape, checked, shape_of
from vmplan.cluster.vm import MAX_HOSTS, VM


def _data(value: object) -> Any:
    return values.json_data(value, "data")


def _hosts(value: Collection[str] | None) -> tuple[str, ...] | None:
    return None if value is None else values.names(value, "hosts", MAX_HOSTS)


def _text(value: str) -> str:
    return values.remark(values.instance(value, str, "a reason"))


def _id(value: str) -> str:
    return values.name(value, "an unmanaged VM's id")


_FLAG = values.of_type(bool)


@attrs.frozen(kw_only=True)
class Facts:
    """What the back end knows of one VM. It is stored, and outlasts `update` and a host's loss."""

    data: Any = attrs.field(default=None, converter=_data, repr=False, hash=False)
    """Any JSON, such as the VM's definition. A driver gets it back, and it is never shown."""
    resources: Mapping[str, float] = attrs.field(factory=dict, converter=checked, hash=False)
    """Its real amounts, which are booked in place of the described ones."""
    hosts: Collection[str] | None = attrs.field(default=None, converter=_hosts)
    """The only hosts that it can move to or restart on. None is any. It may stay where it is."""
    reason: str = attrs.field(default="", converter=_text)
    """Why only those, such as "its disk is on h1"."""
    immovable: str = attrs.field(default="", converter=_text)
    """Why it cannot be migrated at all, if so."""
    rebalance: bool = attrs.field(default=True, validator=_FLAG)
    """False keeps rebalancing off it. Drains still move it."""


@attrs.frozen
class Unmanaged:
    """A VM on a host that vmplan is not to manage. It takes room, and blocks the host's drain."""

    id: str = attrs.field(converter=_id)
    resources: Mapping[str, float] = attrs.field(converter=checked, hash=False)
    reason: str = attrs.field(default="", converter=_text, kw_only=True)
    excluded: bool = attrs.field(default=False, validator=_FLAG, kw_only=True)
    """True if the operator wants it so. Otherwise it raises an alert."""


def booked_size(vm: VM, facts: Facts | None) -> Shape:
    """The described size, corrected by the facts. No VM is booked as nothing."""
    if facts is None or not facts.resources:
        return shape_of(vm.resources)
    return shape_of({**vm.resources, **facts.resources}) or shape_of(vm.resources)
