"""A beam search over short sequences of moves, for when no single move evens the load.

It looks only at the hottest and the coolest hosts, so its cost does not grow with the cluster. A
sequence must narrow the range of the cluster's loads by enough to be worth each of its migrations.
"""

from collections.abc import Iterator

import numpy as np

from vmplan.cluster.columns import Floats, Ints
from vmplan.planners.rebalance.model import Members, RebalanceModel

_HOSTS_AT_EACH_END = 4
_GROUPS_PER_HOST = 8
_BEAM_WIDTH = 48
_MAX_DEPTH = 6
_MIGRATION_COST = 0.005
_SEQUENCES_TRIED = 16


def look_ahead(model: RebalanceModel) -> bool:
    """Take the best short sequence of moves, if there is one."""
    order = np.flatnonzero(model.schedulable)
    order = order[np.argsort(model.load[order], kind="stable")]
    if not order.size or np.ptp(model.load[order]) <= model.settings.tolerance + 1e-9:
        return False
    rest = order[_HOSTS_AT_EACH_END:-_HOSTS_AT_EACH_END]
    rows = np.setdiff1d(order, rest)
    groups = [group for row in rows.tolist() for group in _sample(model, row)]
    if not groups:
        return False
    for _, moves in sorted(_sequences(model, rows, model.load[rest], groups))[:_SEQUENCES_TRIED]:
        with model.snapshot.trial() as keep:
            if all(model.try_move(groups[g], rows.item(to), "evens the load") for g, to in moves):
                keep()
                return True
    return False


def _sample(model: RebalanceModel, row: int) -> list[Members]:
    """Some of a host's groups, from the lightest to the heaviest."""
    groups = model.groups_on(row)
    weights = (model.total(model.demand, groups) * model.load_per_unit[:, [row]]).sum(axis=0)
    order = np.argsort(weights, kind="stable")
    picks = np.linspace(0, len(groups) - 1, min(len(groups), _GROUPS_PER_HOST)).round().astype(int)
    return [groups[index] for index in order[picks]]


def _sequences(
    model: RebalanceModel, rows: Ints, others: Floats, groups: list[Members]
) -> Iterator[tuple[float, list[tuple[int, int]]]]:
    """The sequences that fit and are worth their migrations, each with its cost.

    A move is a pair of indexes into `groups` and `rows`. `others` are the other hosts' loads.
    """
    size = model.total(model.size, groups).T
    adds = np.einsum("rg,rh->gh", model.total(model.demand, groups), model.load_per_unit[:, rows])
    feasible = np.array([model.feasible(group)[rows] for group in groups])
    homes = np.searchsorted(rows, model.host_of[[group[0] for group in groups]])
    tolerance = model.settings.tolerance
    top, bottom = others.max(initial=-np.inf), others.min(initial=np.inf)
    start, mean = np.ptp(model.load[model.schedulable]), model.load[model.schedulable].mean()
    # The beam: for each state its loads, its room, the groups that have not moved, and its moves.
    load, free = model.load[None, rows], model.free.T[None, rows]
    unmoved = np.ones((1, len(groups)), dtype=np.bool_)
    paths: list[list[tuple[int, int]]] = [[]]
    for _ in range(int(min(_MAX_DEPTH, model.budget))):
        fits = ((free[:, None] >= size[:, None]) | (size[:, None] == 0)).all(axis=3)
        state, group, to = np.nonzero(fits & feasible & unmoved[:, :, None])
        load, each = load[state], np.arange(len(state))
        load[each, homes[group]] -= adds[group, homes[group]]
        load[each, to] += adds[group, to]
        high = np.maximum(load.max(axis=1), top)
        ranges = np.maximum(high - np.minimum(load.min(axis=1), bottom), tolerance)
        # Equal scores are mostly one state, reached in another order or by VMs of one size.
        scores = (ranges + np.sqrt(((load - mean) ** 2).sum(axis=1))).round(9)
        best = np.unique(scores, return_index=True)[1]
        # A heavy VM's move looks bad until others make up for it, so keep each first move's best.
        firsts = np.array([len(rows) * path[0][0] + path[0][1] for path in paths if path])
        distinct = np.unique(firsts[state[best]] if firsts.size else best, return_index=True)[1]
        beam = np.arange(min(len(best), _BEAM_WIDTH))
        best = best[np.union1d(np.sort(distinct)[: 4 * _BEAM_WIDTH], beam)]
        state, group, to, load = state[best], group[best], to[best], load[best]
        each, free, unmoved = np.arange(len(best)), free[state], unmoved[state]
        free[each, homes[group]] += size[group]
        free[each, to] -= size[group]
        unmoved[each, group] = False
        paths = [[*paths[s], (int(g), int(t))] for s, g, t in zip(state, group, to, strict=True)]
        for path, reached, peak in zip(paths, ranges[best], high[best], strict=True):
            cost = reached + _MIGRATION_COST * sum(len(groups[group]) for group, _ in path)
            if (cost < start or reached == tolerance) and peak <= model.load[rows].max() + 1e-9:
                yield float(cost), path
