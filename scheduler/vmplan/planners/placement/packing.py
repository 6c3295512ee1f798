"""Vector bin packing of a batch of VMs: first leave none out, then open the fewest hosts.

Methods are tried from the cheapest to the costliest, until a result cannot be beaten, and the best
result is kept. Each method is bounded by a count of steps, never by a clock, so equal input gives
equal output. VMs of one size, on as many cells, are a *kind*.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Floats, Ints, Mask
from vmplan.cluster.hardware import CELLS
from vmplan.planners.banks import Bank, Slots
from vmplan.planners.placement.packing_patterns import Workload, cell_patterns, patterns

SMALL_BATCH = 8
"""Up to this many VMs, best fit is good enough unless it leaves one out."""
_MAX_BEST_FIT_KINDS = 1000
_ROUNDINGS = 3
_SPARED = 20
"""One in this many empty hosts is used only as a last resort."""
_LARGE_BATCH = 0.25
"""A batch that needs more than this share of all room spares no hosts for later VMs."""
_BY_WORTH = 0.8
"""This share of the cost of opening a host is what its room is worth to later VMs."""

Place = tuple[int, tuple[Slots, ...]]
"""A host's row, and the slots that a VM takes there in each bank."""


class Batch(NamedTuple):
    """`free` has a row for each host and `shapes` one for each kind, in whole numbers."""

    free: Floats
    in_use: Mask
    shapes: Floats
    counts: Ints
    banks: Sequence[Bank] = ()
    """The banks that some kind asks for. With cells, every resource must be asked for."""
    worth: Floats | None = None
    """What each host's room is worth to later VMs, if that is known."""


def pack_sparingly(batch: Batch) -> "Packing":
    """As `tightest`, but the largest empty hosts take only the VMs that find no room elsewhere.

    Using the fewest hosts means using the largest. Over many batches, that would leave no host for
    a large VM that comes late. For the same reason, a host costs more to open if it is worth more.
    """
    room = np.maximum(batch.free, 0)
    whole = np.maximum(room.sum(axis=0), 1)
    empty = np.flatnonzero(~batch.in_use & room.any(axis=1))
    large = ((batch.shapes * batch.counts[:, None]).sum(axis=0) > whole * _LARGE_BATCH).any()
    if large or len(empty) < _SPARED:
        return tightest(batch._replace(worth=None))
    by_size = empty[np.argsort((room[empty] / whole).sum(axis=1), kind="stable")]
    spared = by_size[-(len(empty) // _SPARED) :]
    others = room.copy()
    others[spared] = 0
    first = tightest(batch._replace(free=others))
    if not first.left.any():
        return first
    first.give(spared, room[spared])
    second = _best(first)
    return tightest(batch._replace(worth=None)) if second.left.any() else second


def tightest(batch: Batch) -> "Packing":
    """The best packing that is found. If not all VMs fit, it holds as much of them as it can."""
    start = Packing(batch)
    return _best(start) if len(batch.free) and batch.counts.any() else start


def _best(start: "Packing") -> "Packing":
    return min(_attempts(start), key=Packing.cost)


def _attempts(start: "Packing") -> Iterator["Packing"]:
    if len(start.left) <= _MAX_BEST_FIT_KINDS:
        yield (first := start.copy().best_fit())
        complete = not any(start.fits(kind).any() for kind in np.flatnonzero(first.left).tolist())
        if complete and (start.left.sum() <= SMALL_BATCH or not first.opened()):
            return
        # With one kind, every host that fits is full by now.
        if first.left.any() and len(start.left) == 1:
            return
    lower_bound = start.lower_bound()
    yield (second := start.copy().match_shapes())
    if not second.left.any() and second.opened() <= lower_bound and start.costs is None:
        return
    for _ in range(_ROUNDINGS if start.banks else 1):
        if not (third := start.copy()).follow_patterns(start.sizes):
            return
        yield (fourth := third.copy().best_fit())
        yield third.match_shapes()
        if not 0 < min(third.left.sum(), fourth.left.sum()) <= SMALL_BATCH:
            return
        # Rounding has used up the few hosts whose cells could hold some VMs. They now go first.
        start = start.copy()
        for kind in np.repeat(np.arange(len(fourth.left)), fourth.left).tolist():
            start.put_anywhere(kind)


class Packing:
    """A partial assignment of a batch to hosts. `room` has a row for each resource."""

    def __init__(self, batch: Batch) -> None:
        self._wanted = wanted = batch.shapes.any(axis=0)
        # Being overbooked in a resource counts as having none of it free.
        self.room = np.ascontiguousarray(np.maximum(batch.free.T[wanted], 0))
        self.in_use, self.shapes = batch.in_use.copy(), batch.shapes[:, wanted]
        self.banks = [bank.copy() for bank in batch.banks]
        self.costs: Floats | None = None
        """The cost of opening each host. None if they are all the same."""
        if batch.worth is not None and (total := batch.worth[~batch.in_use].sum()) > 0:
            relative = batch.worth * np.count_nonzero(~batch.in_use) / total
            self.costs = 1 - _BY_WORTH + _BY_WORTH * relative
        self.left = batch.counts.copy()
        self.places: list[list[Place]] = [[] for _ in batch.counts]
        self._were_in_use = np.count_nonzero(batch.in_use)
        self._weigh()

    def copy(self) -> "Packing":
        other = copy.copy(self)
        other.room, other.in_use = self.room.copy(), self.in_use.copy()
        other.left, other.places = self.left.copy(), [list(each) for each in self.places]
        other.banks = [bank.copy() for bank in self.banks]
        return other

    def give(self, rows: Ints, free: Floats) -> None:
        """Add the room of some hosts that were held back."""
        self.room[:, rows] = free.T[self._wanted]
        self._weigh()

    def opened(self) -> int:
        return int(np.count_nonzero(self.in_use) - self._were_in_use)

    def cost(self) -> tuple[float, float]:
        hosts = self.opened() if self.costs is None else float(self.costs[self.in_use].sum())
        # A large VM counts for a little more than small ones that add up to it.
        return float((self.left * self.sizes**1.1).sum()), hosts

    def put(self, kind: int, place: Place, count: int = 1) -> None:
        self._hold(kind, place, count)
        self.in_use[place[0]] = True
        self.left[kind] -= count
        self.places[kind] += [place] * count

    def _place_on(self, kind: int, row: int) -> Place:
        """Where a VM goes on a host that has room for it."""
        return row, tuple([bank.choose(kind, row) for bank in self.banks])

    def exchange(self, kind: int, other: int) -> bool:
        """Put a VM in the place of one of another kind, if that makes room for it."""
        places = self.places[other]
        room = self.room[:, [row for row, _ in places]] + self.shapes[other, :, None]
        for index in np.flatnonzero((room >= self.shapes[kind, :, None]).all(axis=0)).tolist():
            self._hold(other, place := places[index], -1)
            if self._fits_on(kind, place[0]):
                del places[index]
                self.left[other] += 1
                self.put(kind, self._place_on(kind, place[0]))
                return True
            self._hold(other, place, 1)
        return False

    def follow_patterns(self, weights: Floats) -> bool:
        """Place VMs as a linear programme says. `weights` is the harm of leaving out each kind."""
        if any(bank.key != CELLS for bank in self.banks):
            return False
        before, unbound = self.left.sum(), np.arange(len(self.left))
        for cells in self.banks:
            # VMs that are not bound to cells can use any room, so they take what the others leave.
            bound, unbound = np.flatnonzero(cells.spans), np.flatnonzero(cells.spans == 0)
            asked = cells._replace(spans=cells.spans[bound], pieces=cells.pieces[bound])
            workload = Workload(self.left[bound], weights[bound], self.in_use, self.costs)
            for kind, row, slots in list(cell_patterns(self.room, asked, workload)):
                self.put(bound.item(kind), (row, (slots,)))
            if len(unbound):
                self.best_fit(kind for kind in self._largest_first() if cells.spans[kind])
        workload = Workload(self.left[unbound], weights[unbound], self.in_use, self.costs)
        for row, load in list(patterns(self.room.T, self.shapes[unbound], workload)):
            for kind in np.flatnonzero(load).tolist():
                self.put(unbound.item(kind), (row, ((),) * len(self.banks)), int(load[kind]))
        return bool(self.left.sum() < before)

    def lower_bound(self) -> int:
        """A lower bound on the hosts to open."""
        short = self._demand() - self.room[:, self.in_use].sum(axis=1)
        supply = np.sort(self.room[:, ~self.in_use], axis=1)[:, ::-1].cumsum(axis=1)
        needed = (supply < short[:, None]).sum(axis=1) + (short > 0)
        return int(needed.max(initial=0))

    def best_fit(self, kinds: Iterable[int] | None = None) -> "Packing":
        """Each VM on the fullest host in use that has room. By default the largest go first."""
        for kind in self._largest_first() if kinds is None else kinds:
            while self.left[kind] and (row := self._best_host(kind)) is not None:
                if self.banks:
                    self.put(kind, self._place_on(kind, row))
                else:
                    self.put(kind, (row, ()), self._how_many_fit(kind, row))
        return self

    def put_anywhere(self, kind: int) -> None:
        """Place one VM by best fit, if it has room."""
        if (row := self._best_host(kind)) is not None:
            self.put(kind, self._place_on(kind, row))

    def _best_host(self, kind: int) -> int | None:
        fits = self.fits(kind)
        if (used := fits & self.in_use).any():
            return self._smallest(used)
        return self._host_to_open(fits) if fits.any() else None

    def match_shapes(self) -> "Packing":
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
                for bank in self.banks:
                    fits &= bank.fits(kind, chosen)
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
                    self.put(kind, self._place_on(kind, chosen.item(place)))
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
        fits = np.asarray((self.room >= self.shapes[kind, :, None]).all(axis=0))
        for bank in self.banks:
            fits &= bank.fits(kind)
        return fits

    def _fits_on(self, kind: int, row: int) -> bool:
        roomy = (self.room[:, row] >= self.shapes[kind]).all()
        return bool(roomy and all(bank.fits(kind, slice(row, row + 1)) for bank in self.banks))

    def _hold(self, kind: int, place: Place, count: int) -> None:
        row, slots = place
        self.room[:, row] -= self.shapes[kind] * count
        for index, bank in enumerate(self.banks):
            bank.take(kind, row, slots[index], count)

    def _how_many_fit(self, kind: int, row: int) -> int:
        pairs = zip(self.room[:, row].tolist(), self.shapes[kind].tolist(), strict=True)
        return min([int(self.left[kind]), *(int(room // units) for room, units in pairs if units)])

    def _largest_first(self) -> list[int]:
        return list(np.argsort(-self.sizes, kind="stable").tolist())

    def _weigh(self) -> None:
        # Resources become comparable as shares of all the room there is, so scarce ones weigh more.
        self._unit = 1 / np.maximum(self.room.sum(axis=1), 1)
        self.sizes: Floats = (self.shapes * self._unit).sum(axis=1)
