"""The input and the result of `sync`. The input is checked here only for its types."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

import attrs

from vmplan import fields, values
from vmplan.cluster.facts import Facts, Unmanaged
from vmplan.cluster.host import Host
from vmplan.cluster.vm import VM
from vmplan.errors import InputError

N = TypeVar("N", Host, VM)

MISSING = "missing from the inventory"

_ASSUMED_AGE = 60.0
"""How old an inventory may be when the caller does not give its age."""


@attrs.frozen(kw_only=True, field_transformer=fields.checked())
class InventoryReport:
    hosts: Collection[Host]
    running: Mapping[str, Collection[VM]] = attrs.Factory(dict)
    off: Mapping[str, Collection[VM]] = attrs.Factory(dict)
    unmanaged: Mapping[str, Collection[Unmanaged]] | None = None
    unreachable: Mapping[str, fields.Remark] = attrs.Factory(dict)
    disabled: Mapping[str, fields.Remark] = attrs.Factory(dict)
    crashed: Mapping[str, fields.Remark] = attrs.Factory(dict)
    paused: Mapping[str, fields.Remark] = attrs.Factory(dict)
    facts: Mapping[str, Facts] = attrs.Factory(dict)
    readmit: bool
    began_at: float = attrs.field(converter=float)
    """The earliest time at which the back end can have begun to gather the inventory."""
    dated: bool
    """Whether the caller gave an age. An undated inventory counts as newer than earlier ones."""

    @classmethod
    def of(cls, hosts: Any, now: float, age: object = 0, readmit: bool = True, **maps: Any) -> Self:
        """From the arguments of `Controller.sync`, where a mapping that is left out is None."""
        began_at = now - (_ASSUMED_AGE if age is None else values.number(age, "age"))
        given = {name: mapping for name, mapping in maps.items() if mapping is not None}
        return cls(hosts=hosts, readmit=readmit, began_at=began_at, dated=age is not None, **given)

    @property
    def size(self) -> int:
        return len(self.hosts) + sum(map(len, [*self.running.values(), *self.off.values()]))

    def lists_all(self, listed: str, host: str) -> bool:
        """Whether the report has all of a host's VMs of one kind. The paused count as running."""
        if listed == "unmanaged":
            return self.unmanaged is not None and (host in self.unmanaged or host in self.running)
        # A VM that was off may have been started, so the running ones must be listed too.
        return host in self.running and (listed != "off" or host in self.off)


@attrs.frozen(kw_only=True)
class Synced:
    """What one `Controller.sync` did. The lists hold the IDs of hosts or VMs."""

    hosts_added: list[str] = attrs.Factory(list)
    """The hosts that were not known before."""
    hosts_changed: list[str] = attrs.Factory(list)
    """The hosts whose description changed, or that were lost, disabled or found again."""
    hosts_set_aside: dict[str, str] = attrs.Factory(dict)
    """The hosts that were not accepted, each with the reason."""
    added: list[str] = attrs.Factory(list)
    """The VMs that were not known before, and are now adopted."""
    changed: list[str] = attrs.Factory(list)
    """The known VMs whose state, host or facts changed."""
    forgotten: list[str] = attrs.Factory(list)
    """The known VMs that were forgotten, since they are gone or are now excluded."""
    set_aside: dict[str, str] = attrs.Factory(dict)
    """The VMs, or extra copies of VMs, that were not accepted, each with the reason."""


def accept_valid(
    items: Sequence[N],
    take: Callable[[Sequence[N]], None],
    traits: Callable[[N], Iterable[Hashable]],
) -> dict[str, str]:
    """Pass all the items to `take`, or if it refuses, one at a time. Returns the errors by ID.

    Of two items that conflict, the first wins. So the items with the rarest `traits`, which are the
    likeliest to be mistakes, are tried last.
    """
    try:
        take(items)
    except InputError:
        refused, counts = {}, Counter(trait for item in items for trait in traits(item))
        for item in sorted(items, key=lambda item: sum(1 / counts[t] for t in traits(item))):
            try:
                take([item])
            except InputError as error:
                refused[item.id] = str(error).removeprefix(f"VM {item.id}: ")
        return refused
    return {}
