"""Vector bin packing of a batch of VMs: first leave none out, then open the fewest hosts.

Methods are tried from the cheapest to the costliest, until a result cannot be beaten, and the best
result is kept. Each method is bounded by a count of steps, never by a clock, so equal input gives
equal output. VMs of one size are a *kind*.
"""

import copy
from collections.abc import Iterator

import numpy as np

from vmplan.cluster.columns import Floats, Mask
from vmplan.planners.placement.packing_patterns import Ints, patterns

_SMALL_BATCH = 8
"""Up to this many VMs, best fit is good enough unless it leaves one out."""
_MAX_BEST_FIT_KINDS = 1000
_SPARED = 20
"""One in this many empty hosts is used only as a last resort."""
_LARGE_BATCH = 0.25
"""A batch that needs more than this share of all room spares no hosts for later VMs."""


def pack_sparingly(free: Floats, in_use: Mask, shapes: Floats, counts: Ints) -> list[list[int]]:
    """As `pack`, but the largest empty hosts take only the VMs that find no room elsewhere.

    Using the fewest hosts means using the largest. Over many batches, that would leave no host for
    a large VM that comes late.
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
    # Being overbooked in a resource counts as having none of it free.
    room = np.ascontiguousarray(np.maximum(free.T[wanted], 0))
    return min(_attempts(_Packing(room, in_use, shapes[:, wanted], counts)), key=_Packing.cost).rows


def _attempts(start: "_Packing") -> Iterator["_Packing"]:
    if len(start.left) <= _MAX_BEST_FIT_KINDS:
        yield (first := start.copy().best_fit())
        complete = not any(start.fits(kind).any() for kind in np.flatnonzero(first.left).tolist())
        if complete and (start.left.sum() <= _SMALL_BATCH or not first.opened()):
            return
        # With one kind, every host that fits is full by now.
        if first.left.any() and len(start.left) == 1:
            return
    lower_bound = start.lower_bound()
    yield (second := start.copy().match_shapes())
    if not second.left.any() and second.opened() <= lower_bound:
        return
    if loads := list(patterns(start.room.T, start.in_use, start.shapes, start.left, start.sizes)):
        third = start.copy()
        for row, load in loads:
            for kind in np.flatnonzero(load).tolist():
                third.put(kind, row, int(load[kind]))
        yield third.copy().best_fit()
        yield third.match_shapes()


class _Packing:
    """A partial assignment of a batch to hosts. `room` has a row for each resource."""

    def __init__(self, room: Floats, in_use: Mask, shapes: Floats, counts: Ints) -> None:
        self.room, self.in_use, self.shapes = room.copy(), in_use.copy(), shapes
        self.left = counts.copy()
        self.rows: list[list[int]] = [[] for _ in counts]
        self._were_in_use = np.count_nonzero(in_use)
        # Resources become comparable as shares of all the room there is, so scarce ones weigh more.
        self._unit = 1 / np.maximum(room.sum(axis=1), 1)
        self.sizes: Floats = (shapes * self._unit).sum(axis=1)

    def copy(self) -> "_Packing":
        other = copy.copy(self)
        other.room, other.in_use = self.room.copy(), self.in_use.copy()
        other.left, other.rows = self.left.copy(), [list(rows) for rows in self.rows]
        return other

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

    def lower_bound(self) -> int:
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
                    row = self._host_to_open(fits)
                else:
                    break
                self.put(kind, row, self._how_many_fit(kind, row))
        return self

    def match_shapes(self) -> "_Packing":
        """Choose the hosts first, then give each VM to the host whose room is most like its size.

        This is the dot-product heuristic. A host's resources run out together, and the small VMs,
        which come last, fill the gaps.
        """
        demand = self._demand()
        order = np.lexsort((-self._coverage(demand), ~self.in_use))
        supply = self.room[:, order].cumsum(axis=1)
        chosen = order[: (supply < demand[:, None]).any(axis=0).sum() + 1]
        room = np.ascontiguousarray(self.room[:, chosen])
        weights = self.shapes * self._unit**2
        for kind in self._largest_first():
            shape = self.shapes[kind]
            while left := int(self.left[kind]):
                fits = (room >= shape[:, None]).all(axis=0)
                scores = np.einsum("r,rh->h", weights[kind], room)
                scores += self._unit.min(initial=1) ** 2  # Above zero wherever it fits.
                scores *= fits
                places = [int(scores.argmax())]
                if not fits[places[0]]:
                    if not (fits := self.fits(kind)).any():
                        break
                    used = fits & self.in_use
                    row = int(used.argmax()) if used.any() else self._host_to_open(fits)
                    chosen = np.append(chosen, row)
                    room = np.column_stack((room, self.room[:, row]))
                    continue
                # Equal VMs go to several of the best hosts at once, which saves most scoring.
                if (share := min(left, int(np.count_nonzero(fits)) // 16)) > 8:
                    places = np.argsort(-scores, kind="stable")[:share].tolist()
                for place in places:
                    room[:, place] -= shape
                    self.put(kind, chosen.item(place), 1)
        return self

    def _host_to_open(self, fits: Mask) -> int:
        """The smallest host that holds all remaining VMs, or else the one that holds the most."""
        demand = self._demand()
        if (enough := fits & (self.room >= demand[:, None]).all(axis=0)).any():
            return self._smallest(enough)
        return int(np.where(fits, self._coverage(demand), -1).argmax())

    def _coverage(self, demand: Floats) -> Floats:
        """How much of the demand each host could take, in the batch's mix of resources."""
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

    def _how_many_fit(self, kind: int, row: int) -> int:
        pairs = zip(self.room[:, row].tolist(), self.shapes[kind].tolist(), strict=True)
        return min([int(self.left[kind]), *(int(room // units) for room, units in pairs if units)])

    def _largest_first(self) -> list[int]:
        return list(np.argsort(-self.sizes, kind="stable").tolist())
