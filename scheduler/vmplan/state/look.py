"""An inventory as a back end hands it in, checked for its form but not yet for its sense."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import attrs

from vmplan import values
from vmplan.cluster.facts import Facts, Unmanaged
from vmplan.cluster.host import Host
from vmplan.cluster.vm import VM
from vmplan.state.describing import checked_facts

T = TypeVar("T")

_UNTOLD_AGE = 60.0


@attrs.frozen(kw_only=True)
class Look:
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
    ) -> "Look":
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


def _by_host(given: object, kind: type[T], what: str) -> dict[str, tuple[T, ...]]:
    def each(found: Any, place: str) -> tuple[T, ...]:
        return values.list_of(found, kind, place)

    return values.mapping({} if given is None else given, what, each)


def _why(value: object, what: str) -> str:
    return values.remark(values.instance(value, str, what))
