"""Amounts of named resources.

Accounting uses integer thousandths, so that sums of fractional cores are exact and return to zero.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Annotated

from vmplan import values
from vmplan.errors import InputError

SCALE = 1000
MAX_RESOURCES = 64
MEMORY_UNITS = ("PiB", 2**30), ("TiB", 2**20), ("GiB", 2**10)
PART_MARK = "\t"
"""Joins a resource's name to one of its cells or devices. No user's name can contain it."""

Shape = tuple[tuple[str, int], ...]
"""Resources in thousandths, by name and without zeros. Equal sizes have equal shapes."""


def checked(resources: object, what: str = "resources") -> dict[str, float]:
    """A checked copy of a mapping from resources to amounts."""
    amounts = values.mapping(resources, what, values.number)
    if len(amounts) > MAX_RESOURCES:
        raise InputError(f"{what} has {len(amounts)} names; the limit is {MAX_RESOURCES}")
    for name, amount in amounts.items():
        if amount and not round(amount * SCALE):
            raise InputError(f"{what}.{name} is {amount:g}; the smallest is {1 / SCALE:g}")
    return amounts


Resources = Annotated[Mapping[str, float], checked]


def shape_of(amounts: Mapping[str, float]) -> Shape:
    return _shape(tuple(amounts.items()))


@functools.lru_cache(maxsize=1024)
def _shape(amounts: tuple[tuple[str, float], ...]) -> Shape:
    return tuple(sorted((name, round(amount * SCALE)) for name, amount in amounts if amount))


def total(shapes: Iterable[Shape]) -> Shape:
    units: dict[str, int] = {}
    for shape in shapes:
        for name, amount in shape:
            units[name] = units.get(name, 0) + amount
    return tuple(sorted(units.items()))


def excess(shape: Shape, other: Shape) -> Shape:
    """The amounts by which `shape` exceeds `other`, for the resources in which it does."""
    less = dict(other)
    return tuple((name, more) for name, units in shape if (more := units - less.get(name, 0)) > 0)


def greatest(shape: Shape, other: Shape) -> Shape:
    """The greater amount of each resource."""
    return total([shape, excess(other, shape)])


def plain(units: float) -> float:
    """Convert thousandths back to the amount that users write."""
    return units / SCALE if units % SCALE else int(units // SCALE)


def amounts_of(shape: Iterable[tuple[str, int]]) -> dict[str, float]:
    return {name: plain(units) for name, units in shape}


def describe(shape: Iterable[tuple[str, float]]) -> str:
    return ", ".join(
        f"{in_units(name, units)} {name.replace(PART_MARK, ' on ')}" for name, units in shape
    )


def in_units(name: str, units: float) -> str:
    """An amount for people, not rounded. Only `memory` is known to have a unit."""
    amount = plain(units)
    if name.partition(PART_MARK)[0] != "memory":
        return str(amount)
    unit, size = next((u for u in MEMORY_UNITS if amount and amount % u[1] == 0), ("MiB", 1))
    return f"{plain(units / size)} {unit}"
