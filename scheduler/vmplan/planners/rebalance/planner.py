"""Moves that repair a cluster's broken rules and then even out or pack its load.

The search makes one move at a time, each valid after those before it, and stops only where no
move helps. What helps depends on where the VMs are and not on how they got there, so a second run
on the result moves nothing, unless a budget or N+1 cut the first one short.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from vmplan.cluster.columns import Columns, Ints
from vmplan.cluster.parts import allocation_of
from vmplan.cluster.resources import Shape
from vmplan.errors import NotFound
from vmplan.plan.limits import Limits
from vmplan.planners.planner import Planner
from vmplan.planners.rebalance.model import RebalanceModel
from vmplan.planners.rebalance.order import admitted_prefix, hosts_after, ordered, shorten
from vmplan.planners.rebalance.pack import empty_hosts
from vmplan.planners.rebalance.preview import HostLoad, Move, Preview, duration
from vmplan.planners.rebalance.protection import Protection
from vmplan.planners.rebalance.repair import repair
from vmplan.planners.rebalance.settings import Rebalancing
from vmplan.planners.rebalance.spread import even_out
from vmplan.planners.rebalance.stages import Leg, safe_in_any_order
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
        if obstacle:
            legs, note = list[Leg](), obstacle
        elif planner.headroom:
            legs, note = _solve_with_headroom(model, cluster, goal)
        else:
            legs, note = _solve_safely(model, cluster, goal)
    moves = [_move(model, leg) for leg in legs]
    return Preview(
        cluster=cluster,
        goal=goal,
        hosts=list(_host_loads(model, hosts_after(model, legs))),
        moves=moves,
        seconds=duration(cluster, moves, limits or Limits(), migration_seconds),
        note=note,
    )


def _host_loads(model: RebalanceModel, host_of: Ints) -> Iterator[HostLoad]:
    hosts, (used, vms) = model.hosts, model.used_with(host_of)
    means = (used * model.load_per_unit).sum(axis=0)
    before, after = ((each * model.share_per_unit).round(6) for each in (model.used, used))
    for row in model.rows:
        weighted = np.flatnonzero(model.share_per_unit[:, row]).tolist()
        yield HostLoad(
            host=hosts.ids[row],
            before=round(model.load.item(row), 6),
            after=round(means.item(row), 6),
            loads_before={hosts.resources[r]: before.item(r, row) for r in weighted},
            loads_after={hosts.resources[r]: after.item(r, row) for r in weighted},
            vms_before=hosts.vms.item(row),
            vms_after=vms.item(row),
            draining=not model.schedulable[row],
        )


def _move(model: RebalanceModel, leg: Leg) -> Move:
    return Move(
        vm=leg.record.vm.id,
        source=model.hosts.ids[leg.step.source],
        host=model.hosts.ids[leg.step.target],
        reason=leg.step.reason,
        after=tuple(sorted(leg.after)),
        allocation=allocation_of(leg.parts),
    )


def _solve_with_headroom(model: RebalanceModel, cluster: str, goal: str) -> tuple[list[Leg], str]:
    """Also repair the unprotected hosts, and name in the note those that are left."""
    protection = Protection(model.snapshot, model.hosts.in_cluster(cluster), regains=True)
    if protection.unabsorbed():
        model.protection = protection
        legs, note = _solve(model, goal)
    else:
        legs, note = _solve_safely(model, cluster, goal, protection)
    with model.snapshot.trial():
        for leg in legs:
            protection.survival.transfer(model.record(leg.member), leg.step.target, leg.parts)
        left = [model.hosts.ids[row] for row, _ in protection.unabsorbed()]
    if left:
        warning = f"these hosts stay unprotected (N+1): {some(left, 5)}"
        note = f"{note}; {warning}" if note else warning
    return legs, note


def _solve_safely(
    model: RebalanceModel, cluster: str, goal: str, protection: Protection | None = None
) -> tuple[list[Leg], str]:
    """Solve without the costly N+1 check, and again with it if the result endangers a host."""
    legs, note = _solve(model, goal)
    if legs:
        protection = protection or Protection(model.snapshot, model.hosts.in_cluster(cluster))
        if not safe_in_any_order(model, protection, legs):
            model.protection, model.fixed_targets = protection, {}
            return _solve(model, goal)
    return legs, note


def _solve(model: RebalanceModel, goal: str) -> tuple[list[Leg], str]:
    """The migrations, and a note if there is more to do."""
    for _ in range(_ATTEMPTS):
        with model.snapshot.trial():
            if model.fixed_targets:
                _search(model, goal)
                model.fixed_targets = {}
            _search(model, goal)
            found, wanted, note = model.steps.copy(), model.host_of.copy(), _held_back(model)
        legs = ordered(model, shorten(model, found))
        if (hosts_after(model, legs) == wanted).all():
            return legs, note
        # Admission seldom lets tied VMs stop at a host on their way, so send them straight.
        model.fixed_targets = {i: wanted.item(i) for i in np.flatnonzero(model.tied).tolist()}
        if not model.fixed_targets:
            break
    if model.worse_with(hosts_after(model, legs)):  # Later steps counted on one that is left out.
        legs = ordered(model, admitted_prefix(model, found))
    return legs, "some moves cannot be part of the same plan; rebalance again after it"


def _held_back(model: RebalanceModel) -> str:
    if model.budget <= 0:
        return f"the budget of migrations, {model.settings.budget}, is used up"
    if model.protection is not None and model.protection.in_the_way:
        return "further moves would leave too little room to restart a lost host's VMs (N+1)"
    return ""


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
