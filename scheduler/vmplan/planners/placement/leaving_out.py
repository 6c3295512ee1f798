"""A packing of a batch that almost fits: the fewest VMs are left out, and then the youngest.

It is a search with a bounded number of steps, and may miss the optimum.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from vmplan.cluster.columns import Ints
from vmplan.planners.placement.packing import Batch, Packing, tightest

_MAX_REPACKS = 32
_MAX_REPACKED_VMS = 5000
"""Summed over all repacks, so a large batch gets fewer."""
_MAX_EXCHANGES = 2000


def leave_out_fewest(batch: Batch, kinds: Sequence[int], most: int) -> Packing | None:
    """None if more than `most` VMs would be left out. `kinds` has each VM's, oldest first.

    Those that are left out of a kind are its youngest.
    """
    search = _Search(batch, kinds)
    if search.at_least > most:
        return None
    if (by_age := search.by_age()).left.sum() > max(len(kinds) // 2, most + 1):
        return None
    best = min(itertools.chain([by_age], search.attempts(most)), key=search.rank)
    if best.left.sum() > most + 1:
        return None
    best = search.repacked(search.exchanged(best))
    return best if best.left.sum() <= most else None


class _Search:
    def __init__(self, batch: Batch, kinds: Sequence[int]) -> None:
        self._batch, self._kinds = batch, kinds
        self._start = start = Packing(batch)
        self._positions: list[list[int]] = [[] for _ in batch.counts]
        """The places in the queue of each kind's VMs."""
        for position, kind in enumerate(kinds):
            self._positions[kind].append(position)
        roomy = functools.reduce(np.logical_or, map(start.fits, range(len(batch.counts))))
        sizes, self._room = start.shapes[kinds], start.room[:, roomy].sum(axis=1)
        room = self._room.clip(1)
        fitting = (np.sort(sizes, axis=0).cumsum(axis=0) <= room).sum(axis=0)
        self.at_least = len(kinds) - int(fitting.min())
        """So many are left out even if the hosts were one."""
        scarcity = (sizes.sum(axis=0) / room) ** 4
        size = (start.shapes / room * scarcity).sum(axis=1)
        self._smallest_first: list[int] = np.argsort(size, kind="stable").tolist()
        self._exchanges_left = _MAX_EXCHANGES

    def rank(self, packing: Packing) -> tuple[int, list[int]]:
        return self._rank(packing.left)

    def by_age(self) -> Packing:
        by_age = self._start.copy()
        for kind in self._kinds:
            by_age.put_anywhere(kind)
        return by_age

    def attempts(self, most: int) -> Iterator[Packing]:
        yield from self._without_the_largest(self._start, most + 1)
        if (patterned := self._start.copy()).follow_patterns(np.ones(len(self._positions))):
            yield patterned.copy().best_fit(self._smallest_first)
            yield from self._without_the_largest(patterned, most + 1)

    def exchanged(self, packing: Packing) -> Packing:
        """Give each VM that is left out the place of a younger one, where that makes room."""
        while True:
            for pair in itertools.islice(self._exchanges(packing.left), self._exchanges_left):
                self._exchanges_left -= 1
                if packing.exchange(*pair):
                    break
            else:
                return packing.best_fit(self._smallest_first)

    def repacked(self, best: Packing) -> Packing:
        """Pack anew without other VMs than `best` leaves out, for as long as that does better."""
        tried: set[bytes] = set()
        for _ in range(min(_MAX_REPACKS, _MAX_REPACKED_VMS // len(self._kinds))):
            untried = (each for each in self._better(best.left) if each.tobytes() not in tried)
            if (out := next(untried, None)) is None:
                break
            tried.add(out.tobytes())
            packing = tightest(self._batch._replace(counts=self._batch.counts - out))
            packing.left += out
            best = min(best, self.exchanged(packing.best_fit(self._smallest_first)), key=self.rank)
        return best

    def _rank(self, left: Ints) -> tuple[int, list[int]]:
        out = (self._positions[kind][-left[kind] :] for kind in np.flatnonzero(left).tolist())
        return int(left.sum()), sorted(
            (-position for positions in out for position in positions), reverse=True
        )

    def _without_the_largest(self, start: Packing, most: int) -> Iterator[Packing]:
        """Bisect for the number of the largest VMs without which the rest fit."""
        largest = self._smallest_first[::-1]
        queue = np.repeat(largest, start.left[largest])
        low, high = self.at_least, min(most, len(queue))
        while low <= high:
            count = (low + high) // 2
            out, whole = np.bincount(queue[:count], minlength=len(largest)), False
            for method in Packing.best_fit, Packing.match_shapes:
                packing = start.copy()
                packing.left -= out
                whole |= not method(packing).left.any()
                packing.left += out
                yield packing.best_fit(self._smallest_first)
            low, high = (low, count - 1) if whole else (count + 1, high)

    def _exchanges(self, left: Ints) -> Iterator[tuple[int, int]]:
        """Pairs of a kind that has a VM left out, oldest first, and one with a younger VM in."""
        placed = (self._batch.counts - left).tolist()
        outs = [
            (self._positions[kind][placed[kind]], kind) for kind in np.flatnonzero(left).tolist()
        ]
        ins = [
            (self._positions[kind][count - 1], kind) for kind, count in enumerate(placed) if count
        ]
        ins.sort(reverse=True)
        for position, old in sorted(outs):
            for later, new in ins:
                if later < position:
                    break
                yield old, new

    def _better(self, left: Ints) -> Iterator[Ints]:
        """Other VMs to leave out that would rank better, if the sums allow them."""
        kinds, count = len(left), int(left.sum())

        def one(kind: int) -> Ints:
            return np.bincount([kind], minlength=kinds)

        youngest = np.array(self._kinds[len(self._kinds) - count :], dtype=np.int64)
        options = itertools.chain(
            (left - one(kind) for kind in self._smallest_first if left[kind]),
            [np.bincount(youngest, minlength=kinds)],
            (left - one(old) + one(new) for old, new in self._exchanges(left)),
        )
        start, rank = self._start, self._rank(left)
        short = np.einsum("k,kr->r", start.left, start.shapes) - self._room
        for out in itertools.islice(options, _MAX_EXCHANGES):
            if (np.einsum("k,kr->r", out, start.shapes) >= short).all() and self._rank(out) < rank:
                yield out
