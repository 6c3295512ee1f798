"""The input and the result of `sync`. The input is checked here only for its types."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import attrs

from vmplan import values
from vmplan.cluster.facts import Facts, Unmanaged
from vmplan.cluster.host import Host
from vmplan.cluster.vm import VM
from vmplan.errors import InputError
from vmplan.state.commands.vms import checked_facts

T = TypeVar("T")
N = TypeVar("N", Host, VM)

MISSING = "missing from the inventory"

_ASSUMED_AGE = 60.0
"""How old an inventory may be when the caller does not give its age."""


@attrs.frozen(kw_only=True)
class InventoryReport:
    hosts: tuple[Host, ...]
    running: Mapping[str, tuple[VM, ...]]
    off: Mapping[str, tuple[VM, ...]]
    unmanaged: Mapping[str, tuple[Unmanaged, ...]] | None
    unreachable: Mapping[str, str]
    disabled: Mapping[str, str]
    facts: Mapping[str, Facts]
    readmit: bool
    began_at: float
    """The earliest time at which the back end can have begun to gather the inventory."""
    dated: bool
    """Whether the caller gave an age. An undated inventory counts as newer than earlier ones."""

    @classmethod
    def of(
        cls,
        hosts: Iterable[Host],
        now: float,
        *,
        age: object = 0,
        running: object = None,
        off: object = None,
        unmanaged: object = None,
        unreachable: object = None,
        disabled: object = None,
        facts: Mapping[str, Facts] | None = None,
        readmit: bool = True,
    ) -> "InventoryReport":
        """Check the arguments of `Controller.sync`, and build the report."""
        return cls(
            hosts=values.list_of(hosts, Host, "hosts"),
            running=_by_host(running, VM, "running"),
            off=_by_host(off, VM, "off"),
            unmanaged=None if unmanaged is None else _by_host(unmanaged, Unmanaged, "unmanaged"),
            unreachable=values.mapping(unreachable or {}, "unreachable", _reason),
            disabled=values.mapping(disabled or {}, "disabled", _reason),
            facts=checked_facts(facts),
            readmit=values.instance(readmit, bool, "readmit"),
            began_at=now - (_ASSUMED_AGE if age is None else values.number(age, "age")),
            dated=age is not None,
        )

    @property
    def size(self) -> int:
        return len(self.hosts) + sum(map(len, [*self.running.values(), *self.off.values()]))

    def lists_all(self, listed: str, host: str) -> bool:
        """Whether the report has all of a host's VMs of one kind: running, off or unmanaged."""
        if listed == "unmanaged":
            return self.unmanaged is not None and (host in self.unmanaged or host in self.running)
        # A VM that was off may have been started, so the running ones must be listed too.
        return host in self.running and (listed == "running" or host in self.off)


@attrs.frozen(kw_only=True)
class Synced:
    """What one `sync` did. The lists hold IDs."""

    hosts_added: list[str] = attrs.Factory(list)
    hosts_changed: list[str] = attrs.Factory(list)
    """The hosts whose description changed, or that were lost, disabled or found again."""
    hosts_set_aside: dict[str, str] = attrs.Factory(dict)
    """The hosts that were not accepted, each with the reason."""
    added: list[str] = attrs.Factory(list)
    changed: list[str] = attrs.Factory(list)
    """The known VMs whose state, host or facts changed."""
    forgotten: list[str] = attrs.Factory(list)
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


def _by_host(given: object, kind: type[T], what: str) -> dict[str, tuple[T, ...]]:
    def each(found: Any, place: str) -> tuple[T, ...]:
        return values.list_of(found, kind, place)

    return values.mapping({} if given is None else given, what, each)


def _reason(value: object, what: str) -> str:
    return values.remark(values.instance(value, str, what))
