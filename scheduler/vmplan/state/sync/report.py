"""An inventory as a back end hands it in, checked only for its form; and what came of it."""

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

_UNTOLD_AGE = 60.0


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
    """At the earliest."""
    dated: bool
    """Whether the caller has told its age. If not, it is newer than the inventories before it."""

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
        """From a caller's arguments, checked."""
        return cls(
            hosts=values.list_of(hosts, Host, "hosts"),
            running=_by_host(running, VM, "running"),
            off=_by_host(off, VM, "off"),
            unmanaged=None if unmanaged is None else _by_host(unmanaged, Unmanaged, "unmanaged"),
            unreachable=values.mapping(unreachable or {}, "unreachable", _why),
            disabled=values.mapping(disabled or {}, "disabled", _why),
            facts=checked_facts(facts),
            readmit=values.instance(readmit, bool, "readmit"),
            began_at=now - (_UNTOLD_AGE if age is None else values.number(age, "age")),
            dated=age is not None,
        )

    @property
    def size(self) -> int:
        return len(self.hosts) + sum(map(len, [*self.running.values(), *self.off.values()]))

    def lists_all(self, listed: str, host: str) -> bool:
        """Whether it would show a running, off or unmanaged VM that was still on a host."""
        if listed == "unmanaged":
            return self.unmanaged is not None and (host in self.unmanaged or host in self.running)
        # One that was off may have been started.
        return host in self.running and (listed == "running" or host in self.off)


@attrs.frozen(kw_only=True)
class Synced:
    """What one `sync` did. The lists hold IDs."""

    hosts_added: list[str] = attrs.Factory(list)
    hosts_changed: list[str] = attrs.Factory(list)
    """Those that were described anew, or were lost, disabled or found again."""
    hosts_set_aside: dict[str, str] = attrs.Factory(dict)
    """The hosts that were not taken in, each with why."""
    added: list[str] = attrs.Factory(list)
    changed: list[str] = attrs.Factory(list)
    """The known VMs whose state, host or facts it changed."""
    forgotten: list[str] = attrs.Factory(list)
    set_aside: dict[str, str] = attrs.Factory(dict)
    """The VMs, or further copies of VMs, that were not taken in, each with why."""


def accept_valid(
    items: Sequence[N],
    take: Callable[[Sequence[N]], None],
    traits: Callable[[N], Iterable[Hashable]],
) -> dict[str, str]:
    """Take all at once, or failing that each by itself. Returns why some were refused.

    Of two that exclude each other the first is taken, so those with the rarest traits come last.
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


def _why(value: object, what: str) -> str:
    return values.remark(values.instance(value, str, what))
