"""Hosts for a whole batch of VMs: first leave none out, then open the fewest hosts.

Methods are tried from the cheapest to the dearest, until one cannot be beaten, and the best result
is kept. Each is bounded by a count of steps, never by a clock, so equal input gives equal output.
"""

from collections.abc import Iterator

import numpy as np

from vmplan.cluster.columns import Floats, Mask
from vmplan.planners.placement.packing_patterns import Ints, patterns

_FEW = 8
"""A batch up to this size is worth more than best fit only if that leaves a VM out."""
_BEST_FIT_KINDS = 1000
_SPARED = 20
"""One empty host in so many is kept for last."""
_LARGE_BATCH = 0.25
"""The share of the room from which a batch leaves too few others to come to spare hosts for."""


def pack_sparingly(free: Floats, in_use: Mask, shapes: Floats, counts: Ints) -> list[list[int]]:
    """As `pack`, but the largest empty hosts take only the VMs that find no room elsewhere.

    Fewest hosts means largest hosts, so batch after batch would leave none for a late, large VM.
    """
    room = np.maximum(free, 0)
    whole = np.maximum(room.sum(axis=0), 1)
    empty = np.flatnonzero(~in_use & room.any(axis=1))
    large = ((shapes * counts[:, None]).sum(axis=0) > whole * _LARGE_BATCH).any()
    if large or len(empty) < _SPARED:
        return pack(free, in_use, shapes, counts)
    by_size = empty[np.argsort((room[empty] / whole).sum(axis=1), kind="stable")]
    others = room.copy()
    others[by_size[-(len(empty) // _SPARED) :]] = 0
    rows = pack(others, in_use, shapes, counts)
    if not (left := counts - np.array([len(found) for found in rows], dtype=np.int64)).any():
        return rows
    used = in_use.copy()
    for shape, found in zip(shapes, rows, strict=True):
        np.subtract.at(room, found, shape)
        used[found] = True
    more = pack(room, used, shapes, left)
    if sum(map(len, more)) < left.sum():
        return pack(free, in_use, shapes, counts)
    return [first + second for first, second in zip(rows, more, strict=True)]


def pack(free: Floats, in_use: Mask, shapes: Floats, counts: Ints) -> list[list[int]]:
    """For each kind of VM, the rows of its VMs' hosts: fewer than its count if not all fit.

    `free` has a row for each host and `shapes` one for each kind, in whole numbers.
    """
    if not len(free) or not counts.any():
        return [[] for _ in counts]
    wanted = shapes.any(axis=0)
    # A deficit bars only the VMs that ask for that resource, exactly as no room at all does.
    room = np.ascontiguousarray(np.maximum(free.T[wanted], 0))
    return min(_attempts(_Packing(room, in_use, shapes[:, wanted], counts)), key=_Packing.cost).rows


def _attempts(start: "_Packing") -> Iterator["_Packing"]:
    if len(start.left) <= _BEST_FIT_KINDS:
        yield (first := start.copy().best_fit())
        complete = not any(start.fits(kind).any() for kind in np.flatnonzero(first.left).tolist())
        if complete and (start.left.sum() <= _FEW or not first.opened()):
            return
        # With one kind, every host that fits is full by now.
        if first.left.any() and len(start.left) == 1:
            return
    fewest = start.fewest()
    yield (second := start.copy().match_shapes())
    if not second.left.any() and second.opened() <= fewest:
        return
    loads = list(patterns(start.room.T, start.in_use, start.shapes, start.left, start.sizes))
    if loads:
        third = start.copy()
        for row, load in loads:
            for kind in np.flatnonzero(load).tolist():
                third.put(kind, row, int(load[kind]))
        yield third.copy().best_fit()
        yield third.match_shapes()


class _Packing:
    """A batch on its way onto the hosts. `room` has a row for each resource."""

    def __init__(self, room: Floats, in_use: Mask, shapes: Floats, counts: Ints) -> None:
        self.room, self.in_use, self.shapes = room.copy(), in_use.copy(), shapes
        self.left = counts.copy()
        self.rows: list[list[int]] = [[] for _ in counts]
        self._were_in_use = np.count_nonzero(in_use)
        # Resources become comparable as shares of all the room there is, so scarce ones weigh more.
        self._unit = 1 / np.maximum(room.sum(axis=1), 1)
        self.sizes: Floats = (shapes * self._unit).sum(axis=1)

    def copy(self) -> "_Packing":
        twin = object.__new__(_Packing)
        vars(twin).update(vars(self))
        twin.room, twin.in_use, twin.left = self.room.copy(), self.in_use.copy(), self.left.copy()
        twin.rows = [list(rows) for rows in self.rows]
        return twin

    def opened(self) -> int:
        return int(np.count_nonzero(self.in_use) - self._were_in_use)

    def cost(self) -> tuple[float, int]:
        # A large VM counts for a little more than small ones that add up to it.
        return float((self.left * self.sizes**1.1).sum()), self.opened()

    def put(self, kind: int, row: int, count: int) -> None:
        self.room[:, row] -= self.shapes[kind] * count
        self.in_use[row] = True
        self.left[kind] -= count
        self.rows[kind] += [row] * count

    def fewest(self) -> int:
        """A lower bound on the hosts to open."""
        short = self._demand() - self.room[:, self.in_use].sum(axis=1)
        supply = np.sort(self.room[:, ~self.in_use], axis=1)[:, ::-1].cumsum(axis=1)
        needed = (supply < short[:, None]).sum(axis=1) + (short > 0)
        return int(needed.max(initial=0))

    def best_fit(self) -> "_Packing":
        """Largest VM first, each on the fullest host in use that has room."""
        for kind in self._largest_first():
            while self.left[kind]:
                fits = self.fits(kind)
                if (used := fits & self.in_use).any():
                    row = self._smallest(used)
                elif fits.any():
                    row = self._to_open(fits)
                else:
                    break
                self.put(kind, row, self._most(kind, row))
        return self

    def match_shapes(self) -> "_Packing":
        """Choose the hosts first, then give each VM to the one whose room is most like it.

        So a host's resources run out together, and the small VMs, which come last, fill the gaps.
        """
        demand = self._demand()
        order = np.lexsort((-self._worth(demand), ~self.in_use))
        supply = self.room[:, order].cumsum(axis=1)
        chosen = order[: (supply < demand[:, None]).any(axis=0).sum() + 1]
        room = np.ascontiguousarray(self.room[:, chosen])
        pulls = self.shapes * self._unit**2
        for kind in self._largest_first():
            shape = self.shapes[kind]
            while left := int(self.left[kind]):
                fits = (room >= shape[:, None]).all(axis=0)
                scores = np.einsum("r,rh->h", pulls[kind], room)
                scores += self._unit.min(initial=1) ** 2  # Above zero wherever it fits.
                scores *= fits
                places = [int(scores.argmax())]
                if not fits[places[0]]:
                    if not (fits := self.fits(kind)).any():
                        break
                    used = fits & self.in_use
                    row = int(used.argmax()) if used.any() else self._to_open(fits)
                    chosen, room = (
                        np.append(chosen, row),
                        np.column_stack((room, self.room[:, row])),
                    )
                    continue
                # Many equal VMs are dealt a round at a time, which saves most of the scoring.
                if (share := min(left, int(np.count_nonzero(fits)) // 16)) > 8:
                    places = np.argsort(-scores, kind="stable")[:share].tolist()
                for place in places:
                    room[:, place] -= shape
                    self.put(kind, chosen.item(place), 1)
        return self

    def _to_open(self, fits: Mask) -> int:
        """The smallest host that holds all that is left, or else the one that holds most of it."""
        demand = self._demand()
        if (enough := fits & (self.room >= demand[:, None]).all(axis=0)).any():
            return self._smallest(enough)
        return int(np.where(fits, self._worth(demand), -1).argmax())

    def _worth(self, demand: Floats) -> Floats:
        """How much of the demand each host could take, if it came in the batch's proportions."""
        asked = demand > 0
        if not asked.any():
            return np.zeros(len(self.in_use))
        shares = self.room[asked] / demand[asked, None]
        return np.asarray(shares.min(axis=0) + shares.mean(axis=0) / 4)

    def _demand(self) -> Floats:
        return np.asarray(np.einsum("k,kr->r", self.left.astype(np.float64), self.shapes))

    def _smallest(self, hosts: Mask) -> int:
        return int(np.where(hosts, np.einsum("r,rh->h", self._unit, self.room), np.inf).argmin())

    def fits(self, kind: int) -> Mask:
        return np.asarray((self.room >= self.shapes[kind, :, None]).all(axis=0))

    def _most(self, kind: int, row: int) -> int:
        pairs = zip(self.room[:, row].tolist(), self.shapes[kind].tolist(), strict=True)
        return min([int(self.left[kind]), *(int(room // units) for room, units in pairs if units)])

    def _largest_first(self) -> list[int]:
        return list(np.argsort(-self.sizes, kind="stable").tolist())
