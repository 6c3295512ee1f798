"""NUMA cells and devices, as users describe them and as drivers are told of them."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from vmplan import values
from vmplan.cluster.resources import checked
from vmplan.errors import InputError

MAX_CELLS = 64
MAX_DEVICES = 64
"""The most devices of one resource on one host."""
CELLS = "cells"
"""The key of an allocation's cells. Every other key is a resource that comes in devices."""


def _cells(value: Any, what: str) -> tuple[dict[str, float], ...]:
    cells = values.listed(value, what)
    if len(cells) > MAX_CELLS:
        raise InputError(f"{what} has {len(cells):,} entries; the limit is {MAX_CELLS}")
    return tuple(checked(cell, f"{what}[{index}]") for index, cell in enumerate(cells))


def even_cells(resources: Mapping[str, float], count: object) -> list[dict[str, float]]:
    """`count` equal cells, which divide a host's cpu and memory."""
    count = _cell_count(count, "cells")
    if not (names := [name for name in ("cpu", "memory") if name in resources]):
        raise InputError("a number of cells divides cpu and memory, and the host has neither")
    return [{name: resources[name] / count for name in names}] * count


def _cell_count(value: object, what: str) -> int:
    if (count := values.integer(value, what, least=1)) > MAX_CELLS:
        raise InputError(f"{what} is {count:,}; the limit is {MAX_CELLS}")
    return count


def _indexes(value: Any, what: str) -> tuple[int, ...]:
    given = values.listed(value, what)
    indexes = tuple(values.integer(each, f"an entry of {what}", least=0) for each in given)
    if len(set(indexes)) < len(indexes):
        raise InputError(f"{what} names a number twice")
    if max(indexes, default=0) >= (most := max(MAX_CELLS, MAX_DEVICES)):
        raise InputError(f"{what} has {max(indexes):,}; the numbers go from 0 to {most - 1}")
    return indexes


def _allocation(value: object, what: str) -> dict[str, tuple[int, ...]]:
    return {key: each for key, each in values.mapping(value, what, _indexes).items() if each}


def _allocations(value: Any, what: str) -> tuple[dict[str, tuple[int, ...]], ...]:
    return tuple(_allocation(each, f"an entry of {what}") for each in values.listed(value, what))


Cells = Annotated[Sequence[Mapping[str, float]], _cells]
CellCount = Annotated[int, _cell_count]
Allocation = Annotated[Mapping[str, Sequence[int]], _allocation]
"""The numbers of a VM's cells and devices on its host, such as `{"cells": (0,), "gpu": (3,)}`."""
Allocations = Annotated[Sequence[Mapping[str, Sequence[int]]], _allocations]
