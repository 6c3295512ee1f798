"""Evening out load, from the hottest host down, by moves and then by swaps.

A step is between two hosts whose loads differ by more than the tolerance. It must lower the higher
load, narrow the gap between the two and not widen the cluster's range. So the search ends, and a VM
that would overload any host stays where it is.
"""

from collections.abc import Callable

import numpy as np

from vmplan.cluster.columns import Floats, Ints
from vmplan.planners.rebalance_board import Board, Unit
from vmplan.planners.rebalance_lookahead import look_ahead

_TINY = 1e-9
_COOLEST = 24
"""The hosts that are looked at first for a move, and the only ones for a swap."""
_SWAPS_TRIED = 12
_SWAP_CELLS = 50_000
_SWAP_GAIN = 0.02
"""The least by which a swap, which costs two or three migrations, must narrow a gap."""


def even_out(board: Board, tolerance: float) -> None:
    while (
        _sweep(board, tolerance, _shed)
        or look_ahead(board, tolerance)
        or _sweep(board, tolerance, _swap)
    ):
        pass


class _Gaps:
    """One host against those that are cooler by more than the tolerance, coolest first."""

    def __init__(self, board: Board, source: int, tolerance: float) -> None:
        self.source, self._board, self._tolerance = source, board, tolerance
        load = board.load
        rows = np.flatnonzero(board.open & (load < load[source] - tolerance - _TINY))
        self.targets: Ints = rows[np.argsort(load[rows], kind="stable")]
        loads = np.sort(load[board.open])
        self._range, self._mean = loads[-1] - loads[0], loads.sum() / len(loads)
        self._others_top = loads[-2] if loads[-1] == load[source] and rows.size else loads[-1]

    def gains(self, draw: Floats, targets: Ints, least: float) -> Floats:
        """The worth of shifting amounts, by resource and two more axes. Minus infinity if none."""
        board = self._board
        hot, cool = board.load[self.source], board.load[targets]
        left = hot - (draw * board.per_unit[:, self.source, None, None]).sum(axis=0)
        right = cool + (draw * board.per_unit[:, None, targets]).sum(axis=0)
        high, low = np.maximum(left, right), np.minimum(left, right)
        helps = (high < hot - _TINY) & (high - low < hot - cool - least)
        helps &= np.maximum(high, self._others_top) - low <= self._range + _TINY
        gains = self._cost(hot) + self._cost(cool) - self._cost(left) - self._cost(right)
        return np.where(helps, gains, -np.inf)

    def _cost(self, load: Floats) -> Floats:
        # What lies outside the band has to be moved sooner or later, so overshooting it is waste.
        distance = np.abs(load - self._mean)
        return np.asarray(np.maximum(distance - self._tolerance / 2, 0) + distance**2)


def _sweep(board: Board, tolerance: float, attempt: Callable[[Board, _Gaps], bool]) -> bool:
    """Work on the hottest host that has not been tried in vain. Returns whether anything moved."""
    count, untried = len(board.steps), board.open.copy()
    while untried.any() and board.budget > 0:
        gaps = _Gaps(board, int(np.where(untried, board.load, -np.inf).argmax()), tolerance)
        if not gaps.targets.size:
            break
        # After a swap a plain move may help again, and it is cheaper than another swap.
        untried[gaps.source] = attempt(board, gaps) and attempt is _shed
    return len(board.steps) > count


def _shed(board: Board, gaps: _Gaps) -> bool:
    if not (units := board.units(gaps.source)):
        return False
    need = board.total(board.need, units)[:, :, None]
    draw = need if board.draw is board.need else board.total(board.draw, units)[:, :, None]
    for targets in filter(len, (gaps.targets[:_COOLEST], gaps.targets[_COOLEST:])):
        gains = gaps.gains(draw, targets, _TINY)
        gains[((board.free[:, None, targets] < need) & (need > 0)).any(axis=0)] = -np.inf
        # Rules are dear, so they are asked only of a unit that would be the best without them.
        best, asked = gains.max(axis=1), set()
        while best[line := int(best.argmax())] > -np.inf:
            if line in asked:
                column = gains[line].argmax()
                if board.move(units[line], targets.item(column), "evens the load"):
                    return True
                gains[line, column] = -np.inf
            else:
                gains[line, ~board.options(units[line])[targets]] = -np.inf
                asked.add(line)
            best[line] = gains[line].max()
    return False


def _swap(board: Board, gaps: _Gaps) -> bool:
    if board.budget < 2:
        return False
    ours = _sample(board, gaps.source)
    theirs = np.concatenate([_sample(board, row) for row in gaps.targets[:_COOLEST]])
    if not ours.size or not theirs.size:
        return False
    theirs = theirs[: _SWAP_CELLS // len(ours) + 1]
    targets = board.where[theirs]
    need, draw = (t[:, ours, None] - t[:, None, theirs] for t in (board.need, board.draw))
    gains = gaps.gains(draw, targets, _SWAP_GAIN)
    short = (need > 0) & (board.free[:, None, targets] < need)
    short |= (need < 0) & (board.free[:, gaps.source, None, None] < -need)
    cells = np.flatnonzero((gains > -np.inf) & ~short.any(axis=0))
    for cell in cells[np.argsort(-gains.ravel()[cells], kind="stable")[:_SWAPS_TRIED]]:
        line, column = divmod(int(cell), len(theirs))
        if _exchange(board, (ours.item(line),), (theirs.item(column),)):
            return True
    return False


def _sample(board: Board, row: int) -> Ints:
    """A host's VMs that can move alone."""
    return np.flatnonzero((board.where == row) & ~board.tied)


def _exchange(board: Board, one: Unit, other: Unit) -> bool:
    """Swap two VMs: directly if either host has room for both, or else through a third."""
    count = len(board.steps)
    for detour in False, True:
        for first, second in (other, one), (one, other):
            here, there = board.where.item(first[0]), board.where.item(second[0])
            ours, theirs = (board.records[unit[0]].vm.id for unit in (first, second))
            if detour:
                refuges = board.options(first)
                refuges[there] = False
                third = int(np.where(refuges, board.load, np.inf).argmin())
                done = refuges[third] and board.move(first, third, f"makes room for {theirs}")
                done = done and board.send(second, here, f"swaps with {ours}")
                done = done and board.send(first, there, f"swaps with {theirs}")
            else:
                done = board.send(first, there, f"swaps with {theirs}")
                done = done and board.send(second, here, f"swaps with {ours}")
            if done:
                return True
            board.rewind(count)
    return False
