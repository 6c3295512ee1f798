"""Evening out load, from the hottest host down, by moves and then by swaps.

A step is between two hosts whose loads differ by more than the tolerance. It must lower the higher
load, narrow the gap between the two and not widen the cluster's range. So the search ends, and a VM
that would overload any host stays where it is.
"""

import numpy as np

from vmplan.cluster.columns import Floats, Ints
from vmplan.planners.rebalance.lookahead import look_ahead
from vmplan.planners.rebalance.model import RebalanceModel

_EPSILON = 1e-9
_COOLEST = 24
"""The hosts that are looked at first for a move, and the only ones for a swap."""
_SWAPS_TRIED = 12
_MAX_SWAP_PAIRS = 50_000
_SWAP_GAIN = 0.02
"""The least by which a swap, which costs two or three migrations, must narrow a gap."""


def even_out(model: RebalanceModel) -> None:
    while _sweep(model, swap=False) or look_ahead(model) or _sweep(model, swap=True):
        pass


class _Gaps:
    """A source host, and as `targets` those cooler by more than the tolerance, coolest first."""

    def __init__(self, model: RebalanceModel, source: int) -> None:
        self.source, self._model = source, model
        load, tolerance = model.load, model.settings.tolerance
        rows = np.flatnonzero(model.schedulable & (load < load[source] - tolerance - _EPSILON))
        self.targets: Ints = rows[np.argsort(load[rows], kind="stable")]
        loads = np.sort(load[model.schedulable])
        self._range, self._mean = loads[-1] - loads[0], loads.sum() / len(loads)
        self._others_top = loads[-2] if loads[-1] == load[source] and rows.size else loads[-1]

    def gains(self, demand: Floats, targets: Ints, least: float) -> Floats:
        """The gain from shifting each `demand[resource, candidate, target]` off the source.

        It is minus infinity where the shift does not help, or narrows the gap by less than `least`.
        """
        model = self._model
        hot, cool = model.load[self.source], model.load[targets]
        hot_after = hot - (demand * model.load_per_unit[:, self.source, None, None]).sum(axis=0)
        cool_after = cool + (demand * model.load_per_unit[:, None, targets]).sum(axis=0)
        high, low = np.maximum(hot_after, cool_after), np.minimum(hot_after, cool_after)
        helps = (high < hot - _EPSILON) & (high - low < hot - cool - least)
        helps &= np.maximum(high, self._others_top) - low <= self._range + _EPSILON
        gains = self._cost(hot) + self._cost(cool) - self._cost(hot_after) - self._cost(cool_after)
        return np.where(helps, gains, -np.inf)

    def _cost(self, load: Floats) -> Floats:
        # Load outside the tolerance around the mean must move later, so overshooting is penalised.
        distance, tolerance = np.abs(load - self._mean), self._model.settings.tolerance
        return np.asarray(np.maximum(distance - tolerance / 2, 0) + distance**2)


def _sweep(model: RebalanceModel, *, swap: bool) -> bool:
    """Keep relieving the hottest host that can be relieved. Returns whether anything moved."""
    count, untried = len(model.steps), model.schedulable.copy()
    while untried.any() and model.budget > 0:
        gaps = _Gaps(model, int(np.where(untried, model.load, -np.inf).argmax()))
        if not gaps.targets.size:
            break
        moved = _swap(model, gaps) if swap else _move_one(model, gaps)
        # After a swap a plain move may help again, and it is cheaper than another swap.
        if swap or not moved:
            untried[gaps.source] = False
    return len(model.steps) > count


def _move_one(model: RebalanceModel, gaps: _Gaps) -> bool:
    """Make the single move off the source that gains most."""
    if not (groups := model.groups_on(gaps.source)):
        return False
    size = model.total(model.size, groups)[:, :, None]
    demand = size if model.demand is model.size else model.total(model.demand, groups)[:, :, None]
    for targets in filter(len, (gaps.targets[:_COOLEST], gaps.targets[_COOLEST:])):
        gains = gaps.gains(demand, targets, _EPSILON)
        gains[((model.free[:, None, targets] < size) & (size > 0)).any(axis=0)] = -np.inf
        # Rules are costly to check, so check only the group that would be the best without them.
        best, checked = gains.max(axis=1), set()
        while best[pick := int(best.argmax())] > -np.inf:
            if pick in checked:
                column = gains[pick].argmax()
                if model.move(groups[pick], targets.item(column), "evens the load"):
                    return True
                gains[pick, column] = -np.inf
            else:
                gains[pick, ~model.targets(groups[pick])[targets]] = -np.inf
                checked.add(pick)
            best[pick] = gains[pick].max()
    return False


def _swap(model: RebalanceModel, gaps: _Gaps) -> bool:
    """Exchange a VM of the source for a VM of a cool host."""
    if model.budget < 2:
        return False
    untied = np.where(model.tied, -1, model.host_of)
    ours = np.flatnonzero(untied == gaps.source)
    theirs = np.concatenate([np.flatnonzero(untied == row) for row in gaps.targets[:_COOLEST]])
    if not ours.size or not theirs.size:
        return False
    theirs = theirs[: _MAX_SWAP_PAIRS // len(ours) + 1]
    targets = model.host_of[theirs]
    size, demand = (t[:, ours, None] - t[:, None, theirs] for t in (model.size, model.demand))
    gains = gaps.gains(demand, targets, _SWAP_GAIN)
    short = (size > 0) & (model.free[:, None, targets] < size)
    short |= (size < 0) & (model.free[:, gaps.source, None, None] < -size)
    cells = np.flatnonzero((gains > -np.inf) & ~short.any(axis=0))
    for cell in cells[np.argsort(-gains.ravel()[cells], kind="stable")[:_SWAPS_TRIED]]:
        pick, column = divmod(int(cell), len(theirs))
        if _exchange(model, ours.item(pick), theirs.item(column)):
            return True
    return False


def _exchange(model: RebalanceModel, one: int, other: int) -> bool:
    """Swap two VMs: directly if either host has room for both, or else through a third."""
    for detour in False, True:
        for first, second in (other, one), (one, other):
            here, there = model.host_of.item(first), model.host_of.item(second)
            moves = [
                ((first,), there, f"swaps with {model.vms[second]}"),
                ((second,), here, f"swaps with {model.vms[first]}"),
            ]
            with model.snapshot.trial() as keep:
                if detour:
                    thirds, why = model.targets((first,)), f"makes room for {model.vms[second]}"
                    thirds[there] = False
                    if not model.move_to_best((first,), thirds, -model.load, why):
                        continue
                    moves.reverse()
                if all(model.try_move(*move) for move in moves):
                    keep()
                    return True
    return False
