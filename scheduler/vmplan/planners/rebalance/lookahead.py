"""A beam search over short sequences of moves, for when no single move evens the load.

It looks only at the hottest and the coolest hosts, so its cost does not grow with the cluster. A
sequence must narrow the ranges of the resources' loads by enough to be worth each of its
migrations, raise no resource's highest load, and lower the unevenness.
"""

from collections.abc import Iterator

import numpy as np

from vmplan.cluster.columns import Floats, Ints
from vmplan.planners.rebalance.evenness import EPSILON, Evenness
from vmplan.planners.rebalance.model import Members, RebalanceModel

_HOSTS = 8
_GROUPS_PER_HOST = 8
_BEAM_WIDTH = 48
_MAX_DEPTH = 6
_MIGRATION_COST = 0.005
_SEQUENCES_TRIED = 16


def look_ahead(evenness: Evenness) -> bool:
    """Take the best short sequence of moves, if there is one."""
    model = evenness.model
    evenness.refresh()
    if not evenness.beyond_tolerance().any():
        return False
    rows = _extremes(evenness)
    groups = [group for row in rows.tolist() for group in _sample(model, row)]
    if not groups:
        return False
    for *_, moves in sorted(_sequences(evenness, rows, groups))[:_SEQUENCES_TRIED]:
        with model.snapshot.trial() as keep:
            if all(model.try_move(groups[g], rows.item(to), "evens the load") for g, to in moves):
                keep()
                return True
    return False


def _extremes(evenness: Evenness) -> Ints:
    """The hosts that are nearest to either end of the range of some resource."""
    nearness = np.full(evenness.loads.shape[1], np.inf)
    for loads, counted in zip(evenness.loads, evenness.counted, strict=True):
        order = np.flatnonzero(counted)[np.argsort(loads[counted], kind="stable")]
        ranks = np.arange(len(order))
        nearness[order] = np.minimum(nearness[order], np.minimum(ranks, ranks[::-1]))
    rows = np.argsort(nearness, kind="stable")[:_HOSTS]
    return np.sort(rows[nearness[rows] < np.inf])


def _sample(model: RebalanceModel, row: int) -> list[Members]:
    """Some of a host's groups, from the lightest to the heaviest."""
    groups = model.groups_on(row)
    weights = (model.total(model.demand, groups) * model.load_per_unit[:, [row]]).sum(axis=0)
    order = np.argsort(weights, kind="stable")
    picks = np.linspace(0, len(groups) - 1, min(len(groups), _GROUPS_PER_HOST)).round().astype(int)
    return [groups[index] for index in order[picks]]


def _sequences(
    evenness: Evenness, rows: Ints, groups: list[Members]
) -> Iterator[tuple[float, float, list[tuple[int, int]]]]:
    """The sequences that fit and are worth their migrations, each with its cost and its memory.

    A move is a pair of indexes into `groups` and `rows`.
    """
    model = evenness.model
    size = model.total(model.size, groups).T
    memory = model.total(model.memory[None], groups)[0]
    adds = evenness.per_unit.T[rows, :, None] * model.total(evenness.demand, groups)
    feasible = np.array([model.feasible(group)[rows] for group in groups])
    homes = np.searchsorted(rows, model.host_of[[group[0] for group in groups]])
    measure = _Measure(evenness, rows)
    # The beam: for each state its loads, its room, the groups that have not moved, and its moves.
    load, free = evenness.excess.T[rows, :, None], model.free.T[None, rows]
    start, peaks, unevenness = measure(load)
    unmoved = np.ones((1, len(groups)), dtype=np.bool_)
    paths: list[list[tuple[int, int]]] = [[]]
    for _ in range(int(min(_MAX_DEPTH, model.budget))):
        fits = ((free[:, None] >= size[:, None]) | (size[:, None] == 0)).all(axis=3)
        state, group, to = np.nonzero(fits & feasible & unmoved[:, :, None])
        load, each = load.take(state, axis=2), np.arange(len(state))
        load[homes[group], :, each] -= adds[homes[group], :, group]
        load[to, :, each] += adds[to, :, group]
        over, high, squares = measure(load)
        # Equal scores are mostly one state, reached in another order or by VMs of one size.
        scores = (over + np.sqrt((load**2).sum(axis=(0, 1)))).round(9)
        best = np.unique(scores, return_index=True)[1]
        # A heavy VM's move looks bad until others make up for it, so keep each first move's best.
        firsts = np.array([len(rows) * path[0][0] + path[0][1] for path in paths if path])
        distinct = np.unique(firsts[state[best]] if firsts.size else best, return_index=True)[1]
        beam = np.arange(min(len(best), _BEAM_WIDTH))
        best = best[np.union1d(np.sort(distinct)[: 4 * _BEAM_WIDTH], beam)]
        state, group, to, load = state[best], group[best], to[best], load[:, :, best]
        each, free, unmoved = np.arange(len(best)), free[state], unmoved[state]
        free[each, homes[group]] += size[group]
        free[each, to] -= size[group]
        unmoved[each, group] = False
        paths = [[*paths[s], (int(g), int(t))] for s, g, t in zip(state, group, to, strict=True)]
        better = (high[:, best] <= peaks + EPSILON).all(axis=0)
        better &= squares[best] < unevenness - EPSILON
        for index in np.flatnonzero(better).tolist():
            moved, left = [group for group, _ in paths[index]], over.item(best[index])
            cost = left + _MIGRATION_COST * sum(len(groups[group]) for group in moved)
            if cost < start or left < EPSILON:
                yield round(cost, 9), memory[moved].sum(), paths[index]


class _Measure:
    """Judges states of some hosts, given as `Evenness.excess` by `[host, resource, state]`."""

    def __init__(self, evenness: Evenness, rows: Ints) -> None:
        others = evenness.counted.copy()
        others[:, rows] = False
        self._top = evenness.excess.max(axis=1, keepdims=True, where=others, initial=-np.inf)
        self._bottom = evenness.excess.min(axis=1, keepdims=True, where=others, initial=np.inf)
        self._hidden = np.where(evenness.counted.T[rows, :, None], 0, np.inf)
        self._sums = evenness.excess[:, rows].sum(axis=1, keepdims=True)
        self._counts, self._tolerance = evenness.counts, evenness.model.settings.tolerance

    def __call__(self, excess: Floats) -> tuple[Floats, Floats, Floats]:
        """The sum of the ranges over the tolerance, each resource's peak, and the unevenness.

        The last leaves out the other hosts' part, which is the same in every state.
        """
        high = np.maximum((excess - self._hidden).max(axis=0), self._top)
        low = np.minimum((excess + self._hidden).min(axis=0), self._bottom)
        drift = (excess.sum(axis=0) - self._sums) ** 2 / self._counts
        over = np.maximum(high - low - self._tolerance, 0).sum(axis=0)
        return over, high, ((excess**2).sum(axis=0) - drift).sum(axis=0)
