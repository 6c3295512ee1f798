"""Moves that repair a cluster's broken rules and then even out or pack its load.

The search makes one move at a time, each valid after those before it, and stops only where no
move helps. What helps depends on where the VMs are and not on how they got there, so a second run
on the result moves nothing, unless a budget cut the first one short.
"""

from collections.abc import Mapping

import numpy as np

from vmplan.cluster.columns import Columns, Ints
from vmplan.cluster.resources import Shape
from vmplan.errors import NotFound
from vmplan.plan.limits import Limits
from vmplan.planners.planner import Planner
from vmplan.planners.rebalance.model import RebalanceModel
from vmplan.planners.rebalance.order import admitted_prefix, ordered, shorten
from vmplan.planners.rebalance.pack import empty_hosts
from vmplan.planners.rebalance.preview import HostLoad, Move, Preview, duration
from vmplan.planners.rebalance.repair import repair
from vmplan.planners.rebalance.settings import Rebalancing
from vmplan.planners.rebalance.spread import even_out
from vmplan.planners.snapshot import Snapshot
from vmplan.values import some

_ATTEMPTS = 3
_MAX_PASSES = 50
"""Rules that contradict each other could keep a VM moving for ever."""


def check_cluster(hosts: Columns, cluster: str) -> None:
    if cluster not in (known := {host.cluster for host in hosts.hosts}):
        listed = some(sorted(known), 10) or "none"
        raise NotFound(f"unknown cluster {cluster!r}; known clusters: {listed}")


def rebalance(
    snapshot: Snapshot,
    cluster: str,
    settings: Rebalancing,
    *,
    planner: Planner | None = None,
    now: float = 0,
    usage: Mapping[str, Shape] | None = None,
    limits: Limits | None = None,
    migration_seconds: float = 0,
    obstacle: str = "",
    independent: bool = False,
) -> Preview:
    """Plan for one cluster. This uses up the snapshot.

    `obstacle` is a reason to plan no moves, so that the preview only shows the loads.
    `independent` is for an executor that knows no dependencies: no move then follows another.
    """
    check_cluster(snapshot.hosts, cluster)
    planner = planner or Planner()
    goal = settings.goal or ("pack" if planner.policy == "pack" else "spread")
    scorer = planner.scorer(snapshot, now)
    model = RebalanceModel(scorer, cluster, settings, usage or {}, independent=independent)
    with snapshot.reservations_held():
        host_of, moves, note = (model.host_of, [], obstacle) if obstacle else _solve(model, goal)
    load, vms = model.loads_with(host_of)
    hosts = [
        HostLoad(
            host=snapshot.hosts.ids[row],
            before=round(model.load.item(row), 6),
            after=round(load.item(row), 6),
            vms_before=snapshot.hosts.vms.item(row),
            vms_after=vms.item(row),
            draining=not model.schedulable[row],
        )
        for row in model.rows
    ]
    return Preview(
        cluster=cluster,
        goal=goal,
        hosts=hosts,
        moves=moves,
        seconds=duration(cluster, moves, limits or Limits(), migration_seconds),
        note=note,
    )


def _solve(model: RebalanceModel, goal: str) -> tuple[Ints, list[Move], str]:
    """Where the VMs end up, the moves that take them there, and a note if there is more to do."""
    for _ in range(_ATTEMPTS):
        with model.snapshot.trial():
            if model.fixed_targets:
                _search(model, goal)
                model.fixed_targets = {}
            _search(model, goal)
            found, wanted, spent = model.steps.copy(), model.host_of.copy(), model.budget <= 0
        reached, moves = ordered(model, shorten(model, found))
        if (reached == wanted).all():
            note = f"the budget of migrations, {model.settings.budget}, is used up" if spent else ""
            return reached, moves, note
        # Admission seldom lets tied VMs stop at a host on their way, so send them straight.
        model.fixed_targets = {i: wanted.item(i) for i in np.flatnonzero(model.tied).tolist()}
        if not model.fixed_targets:
            break
    if model.worse_with(reached):  # Later steps counted on one that is left out.
        reached, moves = ordered(model, admitted_prefix(model, found))
    return reached, moves, "some moves cannot be part of the same plan; rebalance again after it"


def _search(model: RebalanceModel, goal: str) -> None:
    repair(model)
    for _ in range(_MAX_PASSES):
        if goal == "pack":
            empty_hosts(model)
        else:
            even_out(model)
        count = len(model.steps)
        repair(model)
        if len(model.steps) == count:
            return
