"""Moves for VMs that break a rule or prefer another host, and for hosts over their capacity."""

import numpy as np

from vmplan.cluster.rules.rule import Blame, Check, Moment
from vmplan.planners.rebalance.model import Members, RebalanceModel
from vmplan.planners.rebalance.room import DeadEnds, make_room, relieve


def repair(model: RebalanceModel) -> None:
    dead_ends = DeadEnds()  # Thousands of VMs may prefer one full host.
    for index in [index for index, plain in enumerate(model.plain) if not plain]:
        record = model.record(index)
        if unmet := next(model.snapshot.unmet(record, record.host or "", Moment.STAY), None):
            group, rank = model.move_group(index), record.vm.rank
            if not _repair(model, group, rank, unmet, dead_ends) and group != (index,):
                _repair(model, (index,), rank, unmet, dead_ends)
    free, reserved = model.hosts.free_table, model.reserved
    for row in np.flatnonzero(model.schedulable & (free + reserved < 0).any(axis=0)).tolist():
        why = f"{model.hosts.ids[row]} is over its capacity"
        while (excess := np.maximum(-(free + reserved)[:, [row]], 0)).any():
            groups = model.groups_on(row)
            if not relieve(model, groups, excess, model.schedulable, -model.load, why):
                break


def _repair(
    model: RebalanceModel,
    group: Members,
    rank: str | None,
    unmet: tuple[Check, Blame],
    dead_ends: DeadEnds,
) -> bool:
    """Move a group to where it breaks its rules least. Rank breaks ties, and then low load."""
    penalties, scores = model.penalties(group), -model.load
    (check, blame), home = unmet, model.host_of[group[0]]
    for penalty in np.unique(penalties[penalties < penalties[home]]):
        hosts, reason = penalties == penalty, blame.text
        if check.degree is not None and (check.degree[hosts] >= check.degree[home]).all():
            reason = "that breaks soft rules less, its own or other VMs'"
        targets = model.targets(group, hosts)
        if rank is not None and targets.any():
            targets = model.scorer.best_ranked(rank, targets)
        if model.move_to_best(group, targets, scores, reason):
            return True
        if make_room(model, group, hosts, model.schedulable, scores, reason, dead_ends):
            return True
    return False
