"""Packing by column generation, for batches with few kinds of VM.

A pattern says how many VMs of each kind share one host. A linear programme chooses how many hosts
of each class take each pattern, and a knapsack over its prices finds the patterns worth adding.
Sizes are rounded up and room is rounded down, so every pattern really fits.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from vmplan.cluster.columns import Floats, Mask

Ints = NDArray[np.int64]

_MAX_KINDS = 48
_MAX_CLASSES = 200
_MAX_GRID_CELLS = 40_000
_MAX_RESOURCES = 4
_MAX_ROUNDS = 60
_MAX_PIVOTS = 8000
_EPSILON = 1e-7


def patterns(
    room: Floats, in_use: Mask, shapes: Floats, counts: Ints, sizes: Floats
) -> Iterator[tuple[int, Ints]]:
    """The row of each host to use, with its count of each kind. Rounding may leave VMs out."""
    if len(shapes) > _MAX_KINDS or not 0 < shapes.shape[1] <= _MAX_RESOURCES:
        return
    room, shapes_on_grid = _on_grid(room, shapes, counts)
    members, rooms = _classes(room.astype(np.int64), in_use)
    # A host in use is nearly free, and leaving a VM out costs more than opening a host for it.
    costs = np.array([1e-3 if in_use[rows[0]] else 1.0 for rows in members])
    weights = np.maximum(sizes / sizes[sizes > 0].min(), 1)
    programme = _Simplex(counts, [len(rows) for rows in members], 10 * weights**1.1)
    for _ in range(_MAX_ROUNDS):
        loads = _best_loads(rooms, shapes_on_grid, counts, programme.prices()[: len(counts)])
        if not programme.improve(loads, costs):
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
            yield members[group].pop(0), taken


def _on_grid(room: Floats, shapes: Floats, counts: Ints) -> tuple[Floats, Ints]:
    """Room and sizes in units of their greatest common divisor, or coarser to bound the table."""
    room = np.minimum(room, (shapes * counts[:, None]).sum(axis=0))
    steps = np.gcd.reduce(shapes.astype(np.int64), axis=0).astype(np.float64)
    top = room.max(axis=0)
    while (cells := top // steps + 1).prod() > _MAX_GRID_CELLS:
        steps[cells.argmax()] *= 2
    return room // steps, np.ceil(shapes / steps).astype(np.int64)


def _classes(room: Ints, in_use: Mask) -> tuple[list[list[int]], Ints]:
    """Group the hosts by their room, roughly if need be. Returns each class's rows and room."""
    coarseness = 1
    while True:
        cells = in_use, *(room // coarseness).T
        keys = np.ravel_multi_index(cells, (2, *(room.max(axis=0) + 1)))
        distinct, groups = np.unique(keys, return_inverse=True)
        if len(distinct) <= _MAX_CLASSES:
            break
        coarseness += 1 + coarseness // 4
    members = [np.flatnonzero(groups == group) for group in range(len(distinct))]
    return [rows.tolist() for rows in members], np.array([room[m].min(axis=0) for m in members])


def _best_loads(rooms: Ints, shapes: Ints, counts: Ints, prices: Floats) -> Ints:
    """The load of highest price for each room: a bounded knapsack, with one table for all rooms."""
    top = rooms.max(axis=0)
    value = np.zeros(top + 1)
    bundles = []
    for kind in np.flatnonzero(prices > _EPSILON):
        shape = shapes[kind]
        left, count = int((top[shape > 0] // shape[shape > 0]).min(initial=counts[kind])), 1
        while count := min(count, left):
            size = shape * count
            with_it = tuple(slice(units, None) for units in size)
            gain = value[tuple(slice(None, rest) for rest in top + 1 - size)] + prices[kind] * count
            taken = np.zeros(value.shape, dtype=np.bool_)
            taken[with_it] = gain > value[with_it] + _EPSILON
            np.maximum(value[with_it], gain, out=value[with_it])
            bundles.append((kind, count, size, taken))
            left, count = left - count, count * 2
    loads = np.zeros((len(rooms), len(shapes)), dtype=np.int64)
    rest = rooms.copy()
    for kind, count, size, taken in reversed(bundles):
        rooms_with_it = taken[tuple(rest.T)]
        loads[rooms_with_it, kind] += count
        rest[rooms_with_it] -= size
    return loads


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
