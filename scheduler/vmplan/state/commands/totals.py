"""Amounts of resources in words, so that an operator can check the units of what was read."""

from collections.abc import Collection, Mapping

from vmplan.cluster.host import Host
from vmplan.cluster.resources import MEMORY_UNITS, in_units, plain, shape_of, total
from vmplan.cluster.vm import VM
from vmplan.values import counted, some

_MOST_RESOURCES = 8
_FIRST = {"cpu": 0, "memory": 1}


def _roughly(resource: str, units: int) -> str:
    for unit, size in MEMORY_UNITS:
        if resource == "memory" and plain(units) >= size:
            return f"{round(plain(units) / size, 2):,g} {unit}"
    return in_units(resource, units)


def totals(described: Mapping[str, Host] | Mapping[str, VM], noun: str) -> str:
    """As in "in all: 4 VMs, 18 cpu, 46 GiB memory". Empty if there are none."""
    each: Collection[Host | VM] = described.values()
    summed = sorted(
        total(shape_of(one.resources) for one in each), key=lambda item: _FIRST.get(item[0], 2)
    )
    amounts = [f"{_roughly(name, units)} {name}" for name, units in summed]
    parts = [counted(len(each), noun), *amounts]
    return f"in all: {some(parts, 1 + _MOST_RESOURCES)}" if each else ""
