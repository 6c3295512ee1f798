"""Accounting for a host's cells and devices, and choosing them for one VM.

A *part* is one resource of one cell or device. It is counted like any other resource, under its own
name, in addition to the host's total. So claims, reservations and the checks before sending cover
cells and devices with no extra code. A VM's *parts* are its allocation, and its *footprint* is its
shape followed by its parts.
"""

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from vmplan.cluster.hardware import CELLS
from vmplan.cluster.resources import PART_MARK, SCALE, Shape, amounts_of
from vmplan.values import counted

Need = tuple[Shape, int | None]
"""A VM's size, and over how many cells it is split. VMs with equal needs fit the same places."""
Room = Callable[[str], float]
"""How much there is of each part of one host."""

_MAX_WAYS = 64


@functools.cache
def in_cell(resource: str, cell: int) -> str:
    return f"{resource}{PART_MARK}cell {cell}"


@functools.cache
def on_device(resource: str, device: int) -> str:
    return f"{resource}{PART_MARK}device {device}"


def resource_of(name: str) -> str:
    """The resource that a part belongs to. Any other name is returned as it is."""
    return name.partition(PART_MARK)[0]


def parts_of(footprint: Shape) -> Shape:
    return tuple(entry for entry in footprint if PART_MARK in entry[0])


def amounts_lacking(lack: Iterable[tuple[str, int]]) -> dict[str, float]:
    """By resource, the largest shortfall in a host's total or in any one part."""
    most: dict[str, int] = {}
    for name, units in lack:
        most[resource_of(name)] = max(units, most.get(resource_of(name), 0))
    return amounts_of(most.items())


def allocation_of(parts: Shape) -> dict[str, tuple[int, ...]]:
    """The numbers of the cells and the devices. A device that is only shared comes last."""
    return {key: tuple(amounts) for key, amounts in _slots_of(parts).items()}


def under(parts: Shape, keys: Container[str]) -> Shape:
    """The parts that belong to these keys of an allocation, such as "cells" or "gpu"."""
    return tuple(part for part in parts if next(iter(_slots_of((part,)))) in keys)


def describe_allocation(allocation: Mapping[str, Sequence[int]]) -> str:
    """Such as "cell 0, gpu 2 and 3"."""
    return ", ".join(
        f"{'cell' if key == CELLS and len(each) == 1 else key} {' and '.join(map(str, each))}"
        for key, each in allocation.items()
    )


def _slots_of(parts: Shape) -> dict[str, dict[int, int]]:
    """By an allocation's key, the amount on each device, largest first. A cell's amount is 0."""
    found: dict[str, dict[int, int]] = {}
    for name, units in parts:
        resource, _, slot = name.partition(PART_MARK)
        kind, number = slot.split()
        key, amount = (CELLS, 0) if kind == "cell" else (resource, units)
        found.setdefault(key, {})[int(number)] = amount
    return {
        key: dict(sorted(found[key].items(), key=lambda slot: (-slot[1], slot[0])))
        for key in sorted(found)
    }


def cell_share(units: int, cells: int) -> int:
    """What each of several cells gets of an amount, rounded up."""
    return -(-units // cells)


def device_shares(units: int) -> list[int]:
    """Split an amount into whole devices, followed by any share of one more."""
    whole, share = divmod(units, SCALE)
    return [SCALE] * whole + ([share] if share else [])


class _Ask(NamedTuple):
    """What a VM needs of a host's cells, or of one kind of device.

    Each piece needs its own slot.
    """

    key: str
    slots: int
    """How many cells or devices the host has."""
    pieces: list[Shape]
    """Largest first."""

    def parts(self, piece: Shape, slot: int) -> Shape:
        name_of = in_cell if self.key == CELLS else on_device
        return tuple((name_of(resource, slot), units) for resource, units in piece)

    def ways(self, rooms: Sequence[Room], kept: Mapping[int, int]) -> list[Shape]:
        """The best assignment, then others that fit and differ only in the last piece's slot."""
        pieces = self.pieces[: self.slots]
        kept = {slot: units for slot, units in kept.items() if slot < self.slots}
        chosen: dict[int, Shape] = {}
        for slot, units in kept.items():
            piece: Shape = ((self.key, units),)
            if piece in pieces:
                pieces.remove(piece)
                chosen[slot] = piece
        for slot in [slot for slot in kept if slot not in chosen][: len(pieces)]:
            chosen[slot] = pieces.pop(0)
        others: list[int] = []
        for piece in pieces:
            left = (slot for slot in range(self.slots) if slot not in chosen)
            ranks = sorted((self._rank(piece, slot, rooms), slot) for slot in left)
            chosen[ranks[0][1]] = piece
            # Slots of equal rank are interchangeable, so try only the first.
            distinct = [next(group) for _, group in itertools.groupby(ranks, lambda each: each[0])]
            others = [slot for (lack, *_), slot in distinct[1:] if not lack]
        *first, (slot, last) = chosen.items()
        fixed = tuple(part for each, piece in first for part in self.parts(piece, each))
        return [fixed + self.parts(last, each) for each in (slot, *others)]

    def _rank(self, piece: Shape, slot: int, rooms: Sequence[Room]) -> tuple[float, ...]:
        """A slot's sort key: its shortfall in each room, then emptiest cell or fullest device."""
        parts = self.parts(piece, slot)
        lacks = (sum(max(units - room(name), 0) / units for name, units in parts) for room in rooms)
        spare = [rooms[-1](name) / units for name, units in parts]
        fullest = -min(spare) if self.key == CELLS else spare[0]
        return *lacks, fullest, *(-room(name) for room in rooms for name, _ in parts)


class Layout:
    """The cells and devices of a host. Identical hosts share one, so never change it."""

    def __init__(
        self,
        cells: Sequence[Mapping[str, float]],
        devices: Mapping[str, float],
        overcommit: Mapping[str, float],
    ) -> None:
        self.cells = len(cells)
        self.in_cells = sorted({name for cell in cells for name in cell})
        """The resources that its cells divide."""
        self.devices = {name: math.ceil(count) for name, count in sorted(devices.items())}
        amounts = {
            in_cell(name, index): cell.get(name, 0)
            for index, cell in enumerate(cells)
            for name in self.in_cells
        } | {
            on_device(name, index): min(devices[name] - index, 1)
            for name, count in self.devices.items()
            for index in range(count)
        }
        self.capacity = {
            part: round(amount * overcommit.get(resource_of(part), 1) * SCALE)
            for part, amount in amounts.items()
        }

    def usable(self, occupied: Mapping[str, int], known: Shape, ours: Room) -> dict[str, int]:
        """The capacity of each part, less the `occupied` load that vmplan does not manage.

        `known` says which parts some of that load is on. The rest is put on the last devices,
        starting with those that our own VMs use least, according to `ours`.
        """
        usable, left = self.capacity.copy(), dict(occupied)
        for part, units in known:
            if part in usable:
                usable[part] -= units
                left[resource_of(part)] = left.get(resource_of(part), 0) - units
        for name, count in self.devices.items():
            if left.get(name, 0) <= 0:
                continue
            devices = [on_device(name, index) for index in reversed(range(count))]
            for part in sorted(devices, key=ours):
                taken = max(min(left[name], usable[part]), 0)
                usable[part] -= taken
                left[name] -= taken
        return usable

    def binds(self, need: Need) -> bool:
        """Whether a VM would be bound to cells or devices on this host."""
        return bool(need[1] and self.cells) or any(name in self.devices for name, _ in need[0])

    def why_unsuited(self, need: Need) -> str:
        """Why a VM would not fit even on an empty host, worded to follow "h1 has".

        Empty if it would.
        """
        shape, cells = need
        if cells and self.cells < cells:
            has = counted(self.cells, "NUMA cell") if self.cells else "no NUMA cells"
            return f"{has}, and it needs {cells}"
        if cells and not any(name in self.in_cells for name, _ in shape):
            return "none of its resources in NUMA cells"
        for name, units in shape:
            if (needed := math.ceil(units / SCALE)) > self.devices.get(name, needed):
                return f"{self.devices[name]} {name}, and it needs {needed}"
        return ""

    def choose(self, need: Need, *rooms: Room, keep: Shape = ()) -> Shape:
        """Choose a VM's parts: those with the least shortfall in the first room, then in the next.

        The VM stays on the cells and devices of `keep`, whether or not they have room.
        """
        kept = _slots_of(keep) if keep else {}
        return _joined(ask.ways(rooms, kept.get(ask.key, {}))[0] for ask in self._asks(need))

    def ways(self, need: Need, *rooms: Room, like: Shape = ()) -> Iterator[Shape]:
        """The allocations that fit the first room: `like`, and then the others, best first."""
        each = (ask.ways(rooms, {}) for ask in self._asks(need))
        found: Iterable[Shape] = map(_joined, itertools.islice(itertools.product(*each), _MAX_WAYS))
        if like:
            found = dict.fromkeys([self.choose(need, *rooms, keep=like), *found])
        return (parts for parts in found if all(units <= rooms[0](n) for n, units in parts))

    def given(self, need: Need, allocation: Mapping[str, Sequence[int]]) -> Shape:
        """The parts of an allocation, as far as the host has them and the VM needs them."""
        return _joined(
            ask.parts(piece, slot)
            for ask in self._asks(need)
            for piece, slot in zip(ask.pieces, allocation.get(ask.key, ()), strict=False)
            if slot < ask.slots
        )

    def _asks(self, need: Need) -> Iterator[_Ask]:
        shape, cells = need
        if cells and (inside := [entry for entry in shape if entry[0] in self.in_cells]):
            piece = tuple((name, cell_share(units, cells)) for name, units in inside)
            yield _Ask(CELLS, self.cells, [piece] * cells)
        for name, units in shape:
            if slots := self.devices.get(name):
                shares = device_shares(min(units, slots * SCALE))
                yield _Ask(name, slots, [((name, share),) for share in shares])


def _joined(pieces: Iterable[Shape]) -> Shape:
    return tuple(sorted(itertools.chain.from_iterable(pieces)))


NO_LAYOUT = Layout((), {}, {})
"""The layout of every host with neither cells nor devices."""
