"""A way on where no single move or swap helps: a beam search over a few moves at once.

It looks at the hottest and the coolest hosts only, so its cost does not grow with the cluster. What
it finds narrows the cluster's range by enough to be worth each of its migrations.
"""

from collections.abc import Iterator

import numpy as np

from vmplan.cluster.columns import Floats, Ints
from vmplan.planners.rebalance.model import RebalanceModel, Unit

_ENDS = 4
_UNITS = 8
"""How many sizes of VM are considered on each host."""
_WIDTH = 48
_DEPTH = 6
_WORTH = 0.005
"""The narrowing that pays for one migration."""
_TRIED = 16


def look_ahead(model: RebalanceModel, tolerance: float) -> bool:
    """Take the best short sequence of moves, if there is one."""
    order = np.flatnonzero(model.open)[np.argsort(model.load[model.open], kind="stable")]
    if not order.size or np.ptp(model.load[order]) <= tolerance + 1e-9:
        return False
    rest = order[_ENDS:-_ENDS]
    rows = np.setdiff1d(order, rest)
    units = [unit for row in rows.tolist() for unit in _varied(model, row)]
    if not units:
        return False
    found = sorted(_sequences(model, rows, model.load[rest], units, tolerance))
    count = len(model.steps)
    for _, moves in found[:_TRIED]:
        if all(model.send(units[unit], rows.item(to), "evens the load") for unit, to in moves):
            return True
        model.rewind(count)
    return False


def _varied(model: RebalanceModel, row: int) -> list[Unit]:
    """Some of a host's units, from the lightest to the heaviest."""
    if not (units := model.units(row)):
        return []
    weights = (model.total(model.draw, units) * model.per_unit[:, [row]]).sum(axis=0)
    order = np.argsort(weights, kind="stable")
    picks = np.unique(np.linspace(0, len(units) - 1, _UNITS).round().astype(np.int64))
    return [units[index] for index in order[picks]]


def _sequences(
    model: RebalanceModel, rows: Ints, others: Floats, units: list[Unit], tolerance: float
) -> Iterator[tuple[float, list[tuple[int, int]]]]:
    """Sequences that fit and pay, each with its cost. A move is a unit and a place in `rows`."""
    need = model.total(model.need, units).T
    adds = np.einsum("ru,rh->uh", model.total(model.draw, units), model.per_unit[:, rows])
    lawful = np.array([model.lawful(unit)[rows] for unit in units])
    homes = np.searchsorted(rows, model.where[[unit[0] for unit in units]])
    top, bottom = others.max(initial=-np.inf), others.min(initial=np.inf)
    start, mean = np.ptp(model.load[model.open]), model.load[model.open].mean()
    # The beam: for each state its loads, its room, the units that have not moved, and its moves.
    load, free = model.load[None, rows], model.free.T[None, rows]
    still = np.ones((1, len(units)), dtype=np.bool_)
    paths: list[list[tuple[int, int]]] = [[]]
    for _ in range(int(min(_DEPTH, model.budget))):
        fits = ((free[:, None] >= need[:, None]) | (need[:, None] == 0)).all(axis=3)
        state, unit, to = np.nonzero(fits & lawful & still[:, :, None])
        load, each = load[state], np.arange(len(state))
        load[each, homes[unit]] -= adds[unit, homes[unit]]
        load[each, to] += adds[unit, to]
        high = np.maximum(load.max(axis=1), top)
        ranges = np.maximum(high - np.minimum(load.min(axis=1), bottom), tolerance)
        # Equal scores are mostly one state, reached in another order or by VMs of one size.
        scores = (ranges + np.sqrt(((load - mean) ** 2).sum(axis=1))).round(9)
        best = np.unique(scores, return_index=True)[1]
        # A heavy VM's move looks bad until others have answered it, so each first move lives on.
        openings = np.array([len(rows) * p[0][0] + p[0][1] for p in paths if p])
        heirs = np.unique(openings[state[best]] if openings.size else best, return_index=True)[1]
        best = best[np.union1d(np.sort(heirs)[: 4 * _WIDTH], np.arange(len(best))[:_WIDTH])]
        state, unit, to, load = state[best], unit[best], to[best], load[best]
        each, free, still = np.arange(len(best)), free[state], still[state]
        free[each, homes[unit]] += need[unit]
        free[each, to] -= need[unit]
        still[each, unit] = False
        paths = [[*paths[s], (int(u), int(t))] for s, u, t in zip(state, unit, to, strict=True)]
        for path, reached, peak in zip(paths, ranges[best], high[best], strict=True):
            cost = reached + _WORTH * sum(len(units[unit]) for unit, _ in path)
            if (cost < start or reached == tolerance) and peak <= model.load[rows].max() + 1e-9:
                yield float(cost), path
