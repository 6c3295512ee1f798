"""Making room on a host by moving other VMs off it, for repairs and for packing."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Floats, Mask
from vmplan.cluster.parts import Need, resource_of
from vmplan.planners.rebalance.model import Members, RebalanceModel

_HOSTS_TRIED = 4
_MAX_BYSTANDERS = 3

DeadEnds = set[tuple[int, tuple[Need, ...]]]
"""Hosts on which no room could be made, each with the sizes that it was for."""


class Lack(NamedTuple):
    """What must come free on one host."""

    sums: Floats
    """Indexed by `[resource, 0]`."""
    parts: Mapping[str, float]
    """What must come free in each of its cells and devices."""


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
    short = lacks.any(axis=0)
    if any(model.bound[index] for index in group):
        short |= len(group) > 1 or ~model.hosts.takes(model.record(group[0]))
    rows, needs = np.flatnonzero(possible & short), tuple(model.record(i).need for i in group)
    nearest = np.argsort((lacks[:, rows] * model.scale).sum(axis=0), kind="stable")
    why = f"makes room for {model.vms[group[0]]}"
    for row in rows[nearest[:_HOSTS_TRIED]].tolist():
        if (attempt := (row, needs)) in dead_ends:
            continue
        only = np.arange(len(full)) == row
        with model.snapshot.trial() as keep:
            for _ in range(_MAX_BYSTANDERS):
                sums = np.maximum(size - model.free[:, [row]], 0) * (size > 0)
                lack = Lack(sums, _parts_lacking(model, group, row))
                # A tied VM may be the very reason why this host is the target.
                bystanders = [other for other in model.groups_on(row) if not model.tied[other[0]]]
                if not relieve(model, bystanders, lack, others, scores, why):
                    break
                if model.targets(group, only).any() and model.move(group, row, reason):
                    keep()
                    return True
        dead_ends.add(attempt)
    return False


def _parts_lacking(model: RebalanceModel, group: Members, row: int) -> dict[str, float]:
    """What a group lacks of those cells and devices of a host that are nearest to having room."""
    wanted = Counter[str]()
    with model.snapshot.trial():
        for index in group:
            if model.bound[index]:
                wanted.update(dict(model.snapshot.arrive(model.record(index), row)))
    lacks = {part: units - model.hosts.free[part].item(row) for part, units in wanted.items()}
    return {part: units for part, units in lacks.items() if units > 0}


def relieve(
    model: RebalanceModel, groups: list[Members], lack: Lack, to: Mask, scores: Floats, why: str
) -> bool:
    """Move the smallest group that frees what its host lacks, or else the one that frees most."""
    size = model.total(model.size, groups)
    relief = (np.minimum(size, lack.sums) * model.scale).sum(axis=0)
    for part, units in lack.parts.items():
        held = [sum(dict(model.record(i).parts).get(part, 0) for i in group) for group in groups]
        relief += (
            np.minimum(held, units) * model.scale[model.hosts.resources.index(resource_of(part))]
        )
    fits = ((model.free[:, None] >= size[:, :, None]) | (size == 0)[:, :, None]).all(axis=0)
    relief *= (fits & to).any(axis=1)
    for column in np.lexsort(((size * model.scale).sum(axis=0), -relief)):
        group = groups[column]
        if relief[column] and model.move_to_best(group, model.targets(group, to), scores, why):
            return True
    return False
