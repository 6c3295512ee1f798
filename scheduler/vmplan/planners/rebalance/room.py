"""Making room on a host by moving other VMs off it, for repairs and for packing."""

import numpy as np

from vmplan.cluster.columns import Floats, Mask
from vmplan.planners.rebalance.model import Members, RebalanceModel

_HOSTS_TRIED = 4
_MAX_BYSTANDERS = 3

DeadEnds = set[tuple[int, bytes]]
"""Hosts on which no room could be made, each with the size that it was for."""


def make_room(
    model: RebalanceModel,
    group: Members,
    full: Mask,
    others: Mask,
    scores: Floats,
    reason: str,
    dead_ends: DeadEnds | None = None,
) -> bool:
    """Move a group to one of the `full` hosts, after moving bystanders from there to `others`.

    Calls that share `dead_ends` do not try again what has failed.
    """
    dead_ends = set() if dead_ends is None else dead_ends
    size = model.total(model.size, [group])
    lacks = np.maximum(size - model.free, 0) * (size > 0)
    possible = full & model.feasible(group) & (model.hosts.capacity_table >= size).all(axis=0)
    rows = np.flatnonzero(possible & lacks.any(axis=0))
    nearest = np.argsort((lacks[:, rows] * model.scale).sum(axis=0), kind="stable")
    why = f"makes room for {model.vms[group[0]]}"
    for row in rows[nearest[:_HOSTS_TRIED]].tolist():
        if (attempt := (row, size.tobytes())) in dead_ends:
            continue
        only = np.arange(len(full)) == row
        with model.snapshot.trial() as keep:
            for _ in range(_MAX_BYSTANDERS):
                lack = np.maximum(size - model.free[:, [row]], 0) * (size > 0)
                # A tied VM may be the very reason why this host is the target.
                bystanders = [other for other in model.groups_on(row) if not model.tied[other[0]]]
                if not relieve(model, bystanders, lack, others, scores, why):
                    break
                if model.targets(group, only).any() and model.move(group, row, reason):
                    keep()
                    return True
        dead_ends.add(attempt)
    return False


def relieve(
    model: RebalanceModel, groups: list[Members], lack: Floats, to: Mask, scores: Floats, why: str
) -> bool:
    """Move the smallest group that frees what its host lacks, or else the one that frees most."""
    size = model.total(model.size, groups)
    relief = (np.minimum(size, lack) * model.scale).sum(axis=0)
    fits = ((model.free[:, None] >= size[:, :, None]) | (size == 0)[:, :, None]).all(axis=0)
    relief *= (fits & to).any(axis=1)
    for column in np.lexsort(((size * model.scale).sum(axis=0), -relief)):
        group = groups[column]
        if relief[column] and model.move_to_best(group, model.targets(group, to), scores, why):
            return True
    return False
