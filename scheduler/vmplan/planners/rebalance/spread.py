"""Evening out load, from the hottest host down, by moves and then by swaps.

A step is between two hosts whose loads differ by more than the tolerance. It must lower the higher
load, narrow the gap between the two and not widen the cluster's range. So the search ends, and a VM
that would overload any host stays where it is.
"""

from collections.abc import Callable

import numpy as np

from vmplan.cluster.columns import Floats, Ints
from vmplan.planners.rebalance.lookahead import look_ahead
from vmplan.planners.rebalance.model import RebalanceModel, Unit

_TINY = 1e-9
_COOLEST = 24
"""The hosts that are looked at first for a move, and the only ones for a swap."""
_SWAPS_TRIED = 12
_SWAP_CELLS = 50_000
_SWAP_GAIN = 0.02
"""The least by which a swap, which costs two or three migrations, must narrow a gap."""


def even_out(model: RebalanceModel, tolerance: float) -> None:
    while (
        _sweep(model, tolerance, _shed)
        or look_ahead(model, tolerance)
        or _sweep(model, tolerance, _swap)
    ):
        pass


class _Gaps:
    """One host against those that are cooler by more than the tolerance, coolest first."""

    def __init__(self, model: RebalanceModel, source: int, tolerance: float) -> None:
        self.source, self._model, self._tolerance = source, model, tolerance
        load = model.load
        rows = np.flatnonzero(model.open & (load < load[source] - tolerance - _TINY))
        self.targets: Ints = rows[np.argsort(load[rows], kind="stable")]
        loads = np.sort(load[model.open])
        self._range, self._mean = loads[-1] - loads[0], loads.sum() / len(loads)
        self._others_top = loads[-2] if loads[-1] == load[source] and rows.size else loads[-1]

    def gains(self, draw: Floats, targets: Ints, least: float) -> Floats:
        """The worth of shifting amounts, by resource and two more axes. Minus infinity if none."""
        model = self._model
        hot, cool = model.load[self.source], model.load[targets]
        left = hot - (draw * model.per_unit[:, self.source, None, None]).sum(axis=0)
        right = cool + (draw * model.per_unit[:, None, targets]).sum(axis=0)
        high, low = np.maximum(left, right), np.minimum(left, right)
        helps = (high < hot - _TINY) & (high - low < hot - cool - least)
        helps &= np.maximum(high, self._others_top) - low <= self._range + _TINY
        gains = self._cost(hot) + self._cost(cool) - self._cost(left) - self._cost(right)
        return np.where(helps, gains, -np.inf)

    def _cost(self, load: Floats) -> Floats:
        # What lies outside the band has to be moved sooner or later, so overshooting it is waste.
        distance = np.abs(load - self._mean)
        return np.asarray(np.maximum(distance - self._tolerance / 2, 0) + distance**2)


def _sweep(
    model: RebalanceModel, tolerance: float, attempt: Callable[[RebalanceModel, _Gaps], bool]
) -> bool:
    """Work on the hottest host that has not been tried in vain. Returns whether anything moved."""
    count, untried = len(model.steps), model.open.copy()
    while untried.any() and model.budget > 0:
        gaps = _Gaps(model, int(np.where(untried, model.load, -np.inf).argmax()), tolerance)
        if not gaps.targets.size:
            break
        # After a swap a plain move may help again, and it is cheaper than another swap.
        untried[gaps.source] = attempt(model, gaps) and attempt is _shed
    return len(model.steps) > count


def _shed(model: RebalanceModel, gaps: _Gaps) -> bool:
    if not (units := model.units(gaps.source)):
        return False
    need = model.total(model.need, units)[:, :, None]
    draw = need if model.draw is model.need else model.total(model.draw, units)[:, :, None]
    for targets in filter(len, (gaps.targets[:_COOLEST], gaps.targets[_COOLEST:])):
        gains = gaps.gains(draw, targets, _TINY)
        gains[((model.free[:, None, targets] < need) & (need > 0)).any(axis=0)] = -np.inf
        # Rules are dear, so they are asked only of a unit that would be the best without them.
        best, asked = gains.max(axis=1), set()
        while best[line := int(best.argmax())] > -np.inf:
            if line in asked:
                column = gains[line].argmax()
                if model.move(units[line], targets.item(column), "evens the load"):
                    return True
                gains[line, column] = -np.inf
            else:
                gains[line, ~model.options(units[line])[targets]] = -np.inf
                asked.add(line)
            best[line] = gains[line].max()
    return False


def _swap(model: RebalanceModel, gaps: _Gaps) -> bool:
    if model.budget < 2:
        return False
    ours = _sample(model, gaps.source)
    theirs = np.concatenate([_sample(model, row) for row in gaps.targets[:_COOLEST]])
    if not ours.size or not theirs.size:
        return False
    theirs = theirs[: _SWAP_CELLS // len(ours) + 1]
    targets = model.where[theirs]
    need, draw = (t[:, ours, None] - t[:, None, theirs] for t in (model.need, model.draw))
    gains = gaps.gains(draw, targets, _SWAP_GAIN)
    short = (need > 0) & (model.free[:, None, targets] < need)
    short |= (need < 0) & (model.free[:, gaps.source, None, None] < -need)
    cells = np.flatnonzero((gains > -np.inf) & ~short.any(axis=0))
    for cell in cells[np.argsort(-gains.ravel()[cells], kind="stable")[:_SWAPS_TRIED]]:
        line, column = divmod(int(cell), len(theirs))
        if _exchange(model, (ours.item(line),), (theirs.item(column),)):
            return True
    return False


def _sample(model: RebalanceModel, row: int) -> Ints:
    """A host's VMs that can move alone."""
    return np.flatnonzero((model.where == row) & ~model.tied)


def _exchange(model: RebalanceModel, one: Unit, other: Unit) -> bool:
    """Swap two VMs: directly if either host has room for both, or else through a third."""
    count = len(model.steps)
    for detour in False, True:
        for first, second in (other, one), (one, other):
            here, there = model.where.item(first[0]), model.where.item(second[0])
            ours, theirs = (model.records[unit[0]].vm.id for unit in (first, second))
            if detour:
                refuges = model.options(first)
                refuges[there] = False
                third = int(np.where(refuges, model.load, np.inf).argmin())
                done = refuges[third] and model.move(first, third, f"makes room for {theirs}")
                done = done and model.send(second, here, f"swaps with {ours}")
                done = done and model.send(first, there, f"swaps with {theirs}")
            else:
                done = model.send(first, there, f"swaps with {theirs}")
                done = done and model.send(second, here, f"swaps with {ours}")
            if done:
                return True
            model.rewind(count)
    return False
