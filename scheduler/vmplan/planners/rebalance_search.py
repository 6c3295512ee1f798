"""Mending broken rules and emptying hosts: both give a VM a new host, and make room if need be."""

import numpy as np

from vmplan.cluster.columns import Floats, Mask
from vmplan.cluster.rules import Moment
from vmplan.planners.rebalance_board import Board, Unit

_PATIENCE = 24
_HOSTS_TRIED = 4
_EVICTIONS = 3
"""How many others may move to make room for one VM."""


def mend(board: Board) -> None:
    """Move each VM that breaks a rule to where it breaks fewest, and relieve overfull hosts."""
    for index in np.flatnonzero(~board.plain).tolist():
        record = board.records[index]
        if broken := next(board.view.broken(record, record.host or "", Moment.STAY), None):
            units = dict.fromkeys([board.convoy(index), (index,)])
            any(_mend(board, unit, broken[1].text) for unit in units)
    for row in np.flatnonzero(board.open & (board.free + board.held < 0).any(axis=0)).tolist():
        why = f"{board.view.hosts.ids[row]} is over its capacity"
        while (excess := np.maximum(-(board.free + board.held)[:, [row]], 0)).any():
            if not _evict(board, board.units(row), excess, board.open, -board.load, why):
                break


def empty_hosts(board: Board) -> None:
    """Empty hosts into others that are in use, small and idle ones first, each wholly."""
    while _sweep(board, patience=0) or _sweep(board, patience=_PATIENCE):
        pass


def _sweep(board: Board, patience: int) -> bool:
    """Try each host. Others make room, which is dear, until that has failed `patience` times."""
    hosts, count = board.view.hosts, len(board.steps)
    # Hosts are filled from the other end of the order in which they are emptied, equal ones too.
    worth = (_unit(board) * (2 * board.capacity - board.free)).sum(axis=0)
    keep = -np.argsort(np.argsort(-worth, kind="stable")).astype(np.float64)
    making_room = patience > 0
    for row in np.argsort(keep, kind="stable").tolist():
        if board.open[row] and 0 < hosts.vms[row] <= board.budget and board.can_be_emptied(row):
            patience -= not _empty(board, row, keep, making_room)
            if making_room and not patience:
                break
    return len(board.steps) > count


def _mend(board: Board, unit: Unit, reason: str) -> bool:
    faults = board.faults(unit)
    for level in np.unique(faults[faults < faults[board.where[unit[0]]]]):
        targets, liking = faults == level, -board.load
        if _send(board, unit, targets, liking, reason):
            return True
        if _make_room(board, unit, targets, board.open, liking, reason):
            return True
    return False


def _empty(board: Board, row: int, keep: Floats, making_room: bool) -> bool:
    hosts, count = board.view.hosts, len(board.steps)
    others = board.open & board.in_use()
    others[row] = False
    units, why = board.units(row), f"empties {hosts.ids[row]}"
    need = board.total(board.need, units)
    if (need.sum(axis=1) > (np.maximum(board.free, 0) * others).sum(axis=1)).any():
        return False
    for column in np.argsort(-(need * _unit(board)).sum(axis=0), kind="stable"):
        unit = units[column]
        if not _send(board, unit, others, keep, why) and not (
            making_room and _make_room(board, unit, others, others, keep, why)
        ):
            board.rewind(count)
            return False
    return True


def _send(board: Board, unit: Unit, targets: Mask, liking: Floats, reason: str) -> bool:
    targets = board.options(unit, targets)
    best = int(np.where(targets, liking, -np.inf).argmax())
    return bool(targets[best]) and board.move(unit, best, reason)


def _make_room(
    board: Board, unit: Unit, targets: Mask, refuges: Mask, liking: Floats, reason: str
) -> bool:
    """Move a unit to one of some targets that are full, after others there have gone to refuges."""
    count, scale = len(board.steps), _unit(board)
    need = board.total(board.need, [unit])
    lacks = np.maximum(need - board.free, 0) * (need > 0)
    possible = targets & board.lawful(unit) & (board.capacity >= need).all(axis=0)
    rows = np.flatnonzero(possible & lacks.any(axis=0))
    nearest = np.argsort((lacks[:, rows] * scale).sum(axis=0), kind="stable")
    why = f"makes room for {board.records[unit[0]].vm.id}"
    for row in rows[nearest[:_HOSTS_TRIED]].tolist():
        only = np.arange(len(targets)) == row
        for _ in range(_EVICTIONS):
            lack = np.maximum(need - board.free[:, [row]], 0) * (need > 0)
            # A tied VM may be the very reason why this host is the target.
            bystanders = [other for other in board.units(row) if not board.tied[other[0]]]
            if not _evict(board, bystanders, lack, refuges, liking, why):
                break
            if _send(board, unit, only, liking, reason):
                return True
        board.rewind(count)
    return False


def _evict(
    board: Board, units: list[Unit], lack: Floats, refuges: Mask, liking: Floats, why: str
) -> bool:
    """Move the smallest unit that frees what a host lacks, or else the one that frees most."""
    if not units:
        return False
    need, scale = board.total(board.need, units), _unit(board)
    relief = (np.minimum(need, lack) * scale).sum(axis=0)
    room = ((board.free[:, None] >= need[:, :, None]) | (need == 0)[:, :, None]).all(axis=0)
    relief *= (room & refuges).any(axis=1)
    return any(
        relief[column] and _send(board, units[column], refuges, liking, why)
        for column in np.lexsort(((need * scale).sum(axis=0), -relief))
    )


def _unit(board: Board) -> Floats:
    """What makes resources comparable: each as a share of the cluster's capacity."""
    return np.asarray(1 / np.maximum((board.capacity * board.open).sum(axis=1, keepdims=True), 1))
