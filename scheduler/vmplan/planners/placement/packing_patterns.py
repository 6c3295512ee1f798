"""Packing by column generation, for batches with few kinds of VM.

A pattern says how many VMs of each kind share one host. A linear programme chooses how many hosts
of each class take each pattern, and a knapsack over its prices finds the patterns worth adding.
Sizes are rounded up and room is rounded down, so every pattern really fits.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Floats, Ints, Mask
from vmplan.planners.banks import Bank, Slots
from vmplan.planners.placement.knapsack import Knapsack, cell_loads

_MAX_KINDS = 48
_MAX_CLASSES = 200
_MAX_GRID_POINTS = 40_000
_MAX_RESOURCES = 4
_MAX_ROUNDS = 60
_MAX_PIVOTS = 8000
_EPSILON = 1e-7


class Workload(NamedTuple):
    """The VMs to place, and what it costs to place them or not."""

    counts: Ints
    weights: Floats
    """The harm of leaving out a VM of each kind."""
    in_use: Mask
    costs: Floats | None
    """The cost of opening each host, about 1. None if they are all the same."""


def patterns(room: Floats, shapes: Floats, workload: Workload) -> Iterator[tuple[int, Ints]]:
    """The row of each host to use, with its count of each kind. Rounding may leave VMs out."""
    if not _is_small_enough(shapes, counts := workload.counts):
        return
    grid, shapes_on_grid = _on_grid(room, shapes, counts)
    members, rooms = _classes(grid, workload.in_use)

    def best_loads(prices: Floats) -> Ints:
        return Knapsack(rooms.max(axis=0), shapes_on_grid, counts, prices).loads(rooms)

    for row, _, _, taken in _solve(members, workload, best_loads):
        yield row, taken


def cell_patterns(
    sums: Floats, cells: Bank, workload: Workload
) -> Iterator[tuple[int, int, Slots]]:
    """As `patterns`, for kinds that are bound to cells: the kind, the row and the cells of a VM."""
    if not _is_small_enough(cells.pieces, counts := workload.counts):
        return
    # The cells are shrunk until they add up to no more than their host's free sums.
    room = np.minimum(cells.room, sums[:, None])
    room *= np.minimum(sums / room.sum(axis=1).clip(1), 1)[:, None]
    grid, pieces = _on_grid(room.T, cells.pieces, counts)
    # With its cells sorted by room, a host is like more others.
    order = np.lexsort(-grid.transpose(2, 0, 1))
    grid = np.take_along_axis(grid, order[:, :, None], axis=1)
    members, rooms = _classes(grid.reshape(len(grid), -1), workload.in_use)
    rooms = rooms.reshape(-1, *grid.shape[1:])
    layouts: dict[tuple[int, bytes], Ints] = {}

    def best_loads(prices: Floats) -> Ints:
        found = cell_loads(rooms, pieces, cells.spans, counts, prices)
        loads: Ints = found.sum(axis=1) // cells.spans
        layouts.update({(group, load.tobytes()): found[group] for group, load in enumerate(loads)})
        return loads

    for row, group, load, taken in _solve(members, workload, best_loads):
        for kind in np.flatnonzero(taken).tolist():
            left = layouts[group, load.tobytes()][:, kind].copy()
            for _ in range(taken[kind]):
                chosen = np.argsort(-left, kind="stable")[: cells.spans[kind]]
                left[chosen] -= 1
                yield kind, row, tuple(sorted(order[row, chosen].tolist()))


def _is_small_enough(shapes: Floats, counts: Ints) -> bool:
    small = len(shapes) <= _MAX_KINDS and shapes.shape[1] <= _MAX_RESOURCES
    return bool(small and counts.any() and shapes.any())


def _solve(
    members: list[list[int]], workload: Workload, best_loads: Callable[[Floats], Ints]
) -> Iterator[tuple[int, int, Ints, Ints]]:
    """For each host to use: its row, its class, its pattern, and the VMs left to fill that."""
    counts, sizes, in_use, to_open = workload
    # A host in use is nearly free, and leaving a VM out costs more than opening a host for it.
    costs = np.array([1e-3 if in_use[rows[0]] else 1.0 for rows in members])
    if to_open is not None:
        costs *= [to_open[rows].mean() for rows in members]
    weights = np.maximum(sizes / sizes[sizes > 0].min(), 1)
    programme = _Simplex(counts, [len(rows) for rows in members], 10 * weights**1.1)
    for _ in range(_MAX_ROUNDS):
        if not programme.improve(best_loads(programme.prices()[: len(counts)]), costs):
            break
    left = counts.copy()
    chosen = programme.chosen()
    # Round each pattern's number of hosts down, then add one for each fraction above a half.
    wholes = [(group, load, int(hosts + 1e-4)) for group, load, hosts in chosen]
    chosen.sort(key=lambda choice: -((choice[2] + 1e-4) % 1))
    halves = [(group, load, 1) for group, load, hosts in chosen if (hosts + 1e-4) % 1 > 0.5]
    for group, load, hosts in wholes + halves:
        for _ in range(min(hosts, len(members[group]))):
            taken = np.minimum(load, left)
            left -= taken
            yield members[group].pop(0), group, load, taken


def _on_grid(room: Floats, shapes: Floats, counts: Ints) -> tuple[Ints, Ints]:
    """Room and sizes in units of their greatest common divisor, or coarser to bound the table."""
    room = np.minimum(room, (shapes * counts[:, None]).sum(axis=0))
    steps = np.gcd.reduce(shapes.astype(np.int64), axis=0).clip(1).astype(np.float64)
    top = room.reshape(-1, len(steps)).max(axis=0)
    while (points := top // steps + 1).prod() > _MAX_GRID_POINTS:
        steps[points.argmax()] *= 2
    return (room // steps).astype(np.int64), np.ceil(shapes / steps).astype(np.int64)


def _classes(room: Ints, in_use: Mask) -> tuple[list[list[int]], Ints]:
    """Group the hosts by their room, roughly if need be. Returns each class's rows and room."""
    coarseness = 1
    while True:
        keys = np.vstack((in_use, (room // coarseness).T))
        order = np.lexsort(keys[::-1])
        starts = np.flatnonzero(np.diff(keys[:, order]).any(axis=0)) + 1
        if len(starts) < _MAX_CLASSES:
            break
        coarseness += 1 + coarseness // 4
    members = np.split(order, starts)
    return [rows.tolist() for rows in members], np.array([room[m].min(axis=0) for m in members])


class _Simplex:
    """The revised simplex method, with a row for each kind and then one for each class of host.

    A column is a load, a class and a cost. The initial columns are slacks: a VM that is left out,
    a VM too many, or an unused host. Products go through einsum, which starts no threads.
    """

    def __init__(self, counts: Ints, hosts: list[int], penalties: Floats) -> None:
        kinds, classes = len(counts), len(hosts)
        self._kinds = kinds
        self._loads = np.vstack((np.eye(kinds), -np.eye(kinds), np.zeros((classes, kinds))))
        self._groups = np.concatenate((np.full(2 * kinds, -1), np.arange(classes)))
        self._costs = np.concatenate((penalties, np.zeros(kinds + classes)))
        self._basis = np.concatenate((np.arange(kinds), 2 * kinds + np.arange(classes)))
        self._inverse = np.eye(kinds + classes)
        # Slightly uneven totals break the ties that could make the method cycle.
        self._amounts = np.concatenate((counts, hosts)) + np.linspace(1e-7, 1e-6, kinds + classes)
        self._pivots = _MAX_PIVOTS

    def prices(self) -> Floats:
        return np.asarray(np.einsum("b,br->r", self._costs[self._basis], self._inverse))

    def improve(self, loads: Ints, costs: Floats) -> bool:
        """Add each class's load if it helps, and solve again. False if none does."""
        prices = self.prices()
        gains = (loads * prices[: self._kinds]).sum(axis=1) + prices[self._kinds :] - costs
        new = np.flatnonzero(gains > 1e-4)
        self._loads = np.vstack((self._loads, loads[new]))
        self._groups = np.concatenate((self._groups, new))
        self._costs = np.concatenate((self._costs, costs[new]))
        while self._pivots and self._pivot():
            self._pivots -= 1
        return bool(new.size and self._pivots)

    def chosen(self) -> list[tuple[int, Ints, float]]:
        """The class, the load and the number of hosts of each pattern in use."""
        return [
            (int(self._groups[column]), self._loads[column].astype(np.int64), float(amount))
            for column, amount in zip(self._basis, self._amounts, strict=True)
            if self._groups[column] >= 0 and self._loads[column].any()
        ]

    def _pivot(self) -> bool:
        kinds, prices = self._kinds, self.prices()
        gains = np.einsum("ck,k->c", self._loads, prices[:kinds]) - self._costs
        gains += np.append(prices[kinds:], 0)[self._groups]
        column = int(gains.argmax())
        if gains[column] <= 1e-5:
            return False
        change = np.einsum("bk,k->b", self._inverse[:, :kinds], self._loads[column])
        if self._groups[column] >= 0:
            change += self._inverse[:, kinds + self._groups[column]]
        if not (falling := np.flatnonzero(change > _EPSILON)).size:
            return False
        row = falling[(self._amounts[falling] / change[falling]).argmin()]
        amount, line = self._amounts[row] / change[row], self._inverse[row] / change[row]
        touched = np.flatnonzero(change)
        self._inverse[touched] -= change[touched, None] * line
        self._amounts -= change * amount
        self._inverse[row], self._amounts[row], self._basis[row] = line, amount, column
        return True
