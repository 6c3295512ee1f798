"""Whether some sizes all fit into some hosts' room, and how.

The problems are small and come by the thousand, so this is plain Python, which is faster on them
than numpy. A quick pass settles most, and counting settles most of the rest. What remains is
searched, which finds a placement whenever there is one, for as long as the effort lasts.
"""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import add, ge, mul, sub
from typing import NamedTuple

Vector = tuple[float, ...]
Rooms = dict[int, Vector]
"""What each host has free, by its row. No amount is negative."""


class Lot(NamedTuple):
    """A number of VMs that have the same size and the same possible hosts."""

    size: Vector
    number: int
    rows: Sequence[int]
    """The hosts that they may go to. Each has room for one."""


def fit(
    lots: Sequence[Lot], rooms: Mapping[int, Vector], effort: int, spend: Callable[[int], None]
) -> list[list[int]] | None:
    """For each lot, its VMs' rows.

    `effort` is how often a search may look at a host, and `spend` is told how often it has.
    """
    spend(len(rooms) + sum(len(lot.rows) for lot in lots))
    weights = [1 / max(sum(column), 1) for column in zip(*rooms.values(), strict=True)]
    by_size = sorted(range(len(lots)), key=lambda i: -max(map(mul, lots[i].size, weights)))
    by_choice = sorted(by_size, key=lambda i: len(lots[i].rows))

    def tightest(size: Vector, room: Vector) -> float:
        return sum(free * weight for free, weight in zip(room, weights, strict=True))

    def most_alike(size: Vector, room: Vector) -> float:
        """Prefers the host whose resources stay in proportion, so that none is stranded."""
        left = [(free - units) * w for free, units, w in zip(room, size, weights, strict=True)]
        shares: list[float] = list(map(mul, room, weights))
        return max(left) - min(left) - (max(shares) - min(shares))

    order = by_choice
    found = _spread([lots[i] for i in order], dict(rooms))
    if found is None and _may_fit(lots, rooms):
        for order, cost in (by_choice, tightest), (by_size, most_alike):
            search = _DepthFirstSearch([lots[i] for i in order], dict(rooms), cost)
            found = search.run(effort // 2)
            spend(search.looks)
            if found is not None or search.exhausted:
                break
    if found is None:
        return None
    return [rows for _, rows in sorted(zip(order, found, strict=True))]


def _copies(size: Vector, room: Vector) -> float:
    return min([free // units for free, units in zip(room, size, strict=True) if units])


def _spread(lots: Sequence[Lot], rooms: Rooms) -> list[list[int]] | None:
    """Put each VM where most copies of it would fit. That survives many changes of the room."""
    found = []
    for size, number, allowed in lots:
        heap = [(-_copies(size, rooms[row]), row) for row in allowed]
        heapq.heapify(heap)
        rows = []
        for _ in range(number):
            copies, row = heap[0]
            if not copies:
                return None
            heapq.heapreplace(heap, (copies + 1, row))
            rooms[row] = tuple(map(sub, rooms[row], size))
            rows.append(row)
        found.append(rows)
    return found


def _may_fit(lots: Sequence[Lot], rooms: Mapping[int, Vector]) -> bool:
    """False if counting shows that some size, with all that are no smaller, lacks room."""
    for size, _, allowed in lots:
        rows = set(allowed)
        rivals = [lot for lot in lots if all(map(ge, lot.size, size)) and rows.issuperset(lot.rows)]
        needed = sum(lot.number * _copies(size, lot.size) for lot in rivals)
        if needed > sum(_copies(size, rooms[row]) for row in rows):
            return False
    return True


class _DepthFirstSearch:
    """Skips any choice that differs from a failed one only by equal VMs or equal hosts."""

    def __init__(
        self, lots: Sequence[Lot], rooms: Rooms, cost: Callable[[Vector, Vector], float]
    ) -> None:
        self.exhausted = False
        """Whether the search has shown that the VMs do not fit."""
        self.looks = 0
        """How often it has looked at a host."""
        self._lots = lots
        self._rooms = rooms
        self._cost = cost
        self._queue = [index for index, lot in enumerate(lots) for _ in range(lot.number)]
        self._takes = dict.fromkeys(rooms, 0)
        """The lots that each host may take, as bits."""
        for index, lot in enumerate(lots):
            for row in lot.rows:
                self._takes[row] |= 1 << index
        self._rest: list[tuple[Vector, Vector]] = []
        """From each depth on: the VMs' total size, and the least that any of them needs."""
        for index in reversed(self._queue):
            size = lots[index].size
            whole, least = self._rest[-1] if self._rest else ((0.0,) * len(size), size)
            self._rest.append((tuple(map(add, whole, size)), tuple(map(min, least, size))))
        self._rest.reverse()

    def run(self, effort: int) -> list[list[int]] | None:
        lots, rooms, queue = self._lots, self._rooms, self._queue
        rows: list[int] = []
        stack: list[tuple[Iterator[list[int]], set[int]]] = []
        tried: list[list[int]] = []
        while (depth := len(rows)) < len(queue):
            if len(stack) == depth:
                self.looks += len(rooms)
                if self.looks > effort:
                    return None
                same_lot = depth > 0 and queue[depth - 1] == queue[depth]
                failed_rows = set(stack[-1][1]) if same_lot else set()
                stack.append((iter(self._options(depth, failed_rows)), failed_rows))
            if (alike := next(stack[-1][0], None)) is not None:
                rooms[alike[0]] = tuple(map(sub, rooms[alike[0]], lots[queue[depth]].size))
                rows.append(alike[0])
                tried.append(alike)
            elif rows:
                row = rows.pop()
                rooms[row] = tuple(map(add, rooms[row], lots[queue[depth - 1]].size))
                del stack[-1]
                stack[-1][1].update(tried.pop())
            else:
                self.exhausted = True
                return None
        found: list[list[int]] = [[] for _ in lots]
        for index, row in zip(queue, rows, strict=True):
            found[index].append(row)
        return found

    def _options(self, depth: int, failed_rows: set[int]) -> list[list[int]]:
        """The hosts for the next VM, best first. Interchangeable hosts share one list."""
        rooms, index, (whole, least) = self._rooms, self._queue[depth], self._rest[depth]
        usable = [room for room in rooms.values() if all(map(ge, room, least))]
        if not usable or not all(map(ge, map(sum, zip(*usable, strict=True)), whole)):
            return []
        size, alike = self._lots[index].size, dict[tuple[Vector, int], list[int]]()
        for row in self._lots[index].rows:
            if row not in failed_rows and all(map(ge, rooms[row], size)):
                alike.setdefault((rooms[row], self._takes[row] >> index), []).append(row)
        return [alike[key] for key in sorted(alike, key=lambda key: self._cost(size, key[0]))]
