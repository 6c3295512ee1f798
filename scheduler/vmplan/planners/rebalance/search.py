"""Mending broken rules and emptying hosts: both give a VM a new host, and make room if need be."""

import numpy as np

from vmplan.cluster.columns import Floats, Mask
from vmplan.cluster.rules.rule import Moment
from vmplan.planners.rebalance.model import RebalanceModel, Unit

_PATIENCE = 24
_HOSTS_TRIED = 4
_EVICTIONS = 3
"""How many others may move to make room for one VM."""


def repair(model: RebalanceModel) -> None:
    """Move each VM that breaks a rule to where it breaks fewest, and relieve overfull hosts."""
    for index in np.flatnonzero(~model.plain).tolist():
        record = model.records[index]
        if broken := next(model.snapshot.broken(record, record.host or "", Moment.STAY), None):
            units = dict.fromkeys([model.move_group(index), (index,)])
            any(_repair(model, unit, broken[1].text) for unit in units)
    for row in np.flatnonzero(model.open & (model.free + model.held < 0).any(axis=0)).tolist():
        why = f"{model.snapshot.hosts.ids[row]} is over its capacity"
        while (excess := np.maximum(-(model.free + model.held)[:, [row]], 0)).any():
            if not _evict(model, model.units(row), excess, model.open, -model.load, why):
                break


def empty_hosts(model: RebalanceModel) -> None:
    """Empty hosts into others that are in use, small and idle ones first, each wholly."""
    while _sweep(model, patience=0) or _sweep(model, patience=_PATIENCE):
        pass


def _sweep(model: RebalanceModel, patience: int) -> bool:
    """Try each host. Others make room, which is dear, until that has failed `patience` times."""
    hosts, count = model.snapshot.hosts, len(model.steps)
    # Hosts are filled from the other end of the order in which they are emptied, equal ones too.
    worth = (_unit(model) * (2 * model.capacity - model.free)).sum(axis=0)
    keep = -np.argsort(np.argsort(-worth, kind="stable")).astype(np.float64)
    making_room = patience > 0
    for row in np.argsort(keep, kind="stable").tolist():
        if model.open[row] and 0 < hosts.vms[row] <= model.budget and model.can_be_emptied(row):
            patience -= not _empty(model, row, keep, making_room)
            if making_room and not patience:
                break
    return len(model.steps) > count


def _repair(model: RebalanceModel, unit: Unit, reason: str) -> bool:
    faults = model.faults(unit)
    for level in np.unique(faults[faults < faults[model.where[unit[0]]]]):
        targets, liking = faults == level, -model.load
        if _send(model, unit, targets, liking, reason):
            return True
        if _make_room(model, unit, targets, model.open, liking, reason):
            return True
    return False


def _empty(model: RebalanceModel, row: int, keep: Floats, making_room: bool) -> bool:
    hosts, count = model.snapshot.hosts, len(model.steps)
    others = model.open & model.in_use()
    others[row] = False
    units, why = model.units(row), f"empties {hosts.ids[row]}"
    need = model.total(model.need, units)
    if (need.sum(axis=1) > (np.maximum(model.free, 0) * others).sum(axis=1)).any():
        return False
    for column in np.argsort(-(need * _unit(model)).sum(axis=0), kind="stable"):
        unit = units[column]
        if not _send(model, unit, others, keep, why) and not (
            making_room and _make_room(model, unit, others, others, keep, why)
        ):
            model.rewind(count)
            return False
    return True


def _send(model: RebalanceModel, unit: Unit, targets: Mask, liking: Floats, reason: str) -> bool:
    targets = model.options(unit, targets)
    best = int(np.where(targets, liking, -np.inf).argmax())
    return bool(targets[best]) and model.move(unit, best, reason)


def _make_room(
    model: RebalanceModel, unit: Unit, targets: Mask, refuges: Mask, liking: Floats, reason: str
) -> bool:
    """Move a unit to one of some targets that are full, after others there have gone to refuges."""
    count, scale = len(model.steps), _unit(model)
    need = model.total(model.need, [unit])
    lacks = np.maximum(need - model.free, 0) * (need > 0)
    possible = targets & model.lawful(unit) & (model.capacity >= need).all(axis=0)
    rows = np.flatnonzero(possible & lacks.any(axis=0))
    nearest = np.argsort((lacks[:, rows] * scale).sum(axis=0), kind="stable")
    why = f"makes room for {model.records[unit[0]].vm.id}"
    for row in rows[nearest[:_HOSTS_TRIED]].tolist():
        only = np.arange(len(targets)) == row
        for _ in range(_EVICTIONS):
            lack = np.maximum(need - model.free[:, [row]], 0) * (need > 0)
            # A tied VM may be the very reason why this host is the target.
            bystanders = [other for other in model.units(row) if not model.tied[other[0]]]
            if not _evict(model, bystanders, lack, refuges, liking, why):
                break
            if _send(model, unit, only, liking, reason):
                return True
        model.rewind(count)
    return False


def _evict(
    model: RebalanceModel, units: list[Unit], lack: Floats, refuges: Mask, liking: Floats, why: str
) -> bool:
    """Move the smallest unit that frees what a host lacks, or else the one that frees most."""
    if not units:
        return False
    need, scale = model.total(model.need, units), _unit(model)
    relief = (np.minimum(need, lack) * scale).sum(axis=0)
    room = ((model.free[:, None] >= need[:, :, None]) | (need == 0)[:, :, None]).all(axis=0)
    relief *= (room & refuges).any(axis=1)
    return any(
        relief[column] and _send(model, units[column], refuges, liking, why)
        for column in np.lexsort(((need * scale).sum(axis=0), -relief))
    )


def _unit(model: RebalanceModel) -> Floats:
    """What makes resources comparable: each as a share of the cluster's capacity."""
    return np.asarray(1 / np.maximum((model.capacity * model.open).sum(axis=1, keepdims=True), 1))
