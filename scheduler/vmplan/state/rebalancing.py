"""Gathers what a rebalancing needs to be planned on a thread, and judges a plan from elsewhere."""

import functools
from collections.abc import Callable, Mapping

import attrs

from vmplan import values
from vmplan.cluster.admission import Wishes
from vmplan.cluster.resources import Shape
from vmplan.plan.action import Operation
from vmplan.plan.submission import Plan
from vmplan.planners.rebalance.planner import rebalance
from vmplan.planners.rebalance.preview import Preview
from vmplan.planners.snapshot import Snapshot
from vmplan.planners.survival import Survival
from vmplan.state.state import State


def prepare(
    state: State,
    cluster: str,
    now: float,
    usage: Mapping[str, Shape],
    *,
    timed: bool = False,
) -> Callable[[], Preview]:
    """Return a function that plans, and shares nothing with the state. The timer sets `timed`."""
    settings = state.settings.rebalancing
    if timed and settings.cooldown is None:
        settings = attrs.evolve(settings, cooldown=min(2 * settings.interval, values.MAX_NUMBER))
    obstacle = ""
    if (plan := state.ledger.plans.open.get(cluster)) and plan.approved:
        obstacle = f"optimisation plan {plan.id} is still being applied"
    # The preview's migrations are never probed, so their timeout stands in for the probes' work.
    limits = state.settings.limits
    longest = limits.longest(Operation.MIGRATE, state.settings.driver.probes)
    return functools.partial(
        rebalance,
        _snapshot(state, cluster),
        cluster,
        settings,
        planner=state.planner,
        now=now,
        usage=dict(usage),
        limits=attrs.evolve(limits, timeouts={Operation.MIGRATE: longest}),
        migration_seconds=state.durations.estimate(Operation.MIGRATE).seconds,
        obstacle=obstacle,
    )


def exposed_by(state: State, plan: Plan, parts: Wishes) -> list[str]:
    """The hosts that are protected (N+1) now, and would not be at the end of a rebalancing."""
    if not plan.actions:
        return []
    snapshot = _snapshot(state, cluster := plan.optimizes or "")
    hosts, survival = snapshot.hosts, Survival(snapshot, state.watch.roster)
    among = hosts.in_cluster(cluster)
    before = {row for row, _ in survival.unprotected(among)}
    for move in plan.actions:
        record = snapshot.vms.get(move.vm)
        if record and record.home == move.source and move.host in hosts.rows:
            survival.transfer(record, hosts.rows[move.host], parts.get((move.vm, move.host)))
    return [hosts.ids[row] for row, _ in survival.unprotected(among) if row not in before]


def _snapshot(state: State, cluster: str) -> Snapshot:
    """A snapshot without the cluster's proposed plan, which a new plan replaces."""
    plan = state.ledger.plans.open.get(cluster)
    return state.snapshot(without_plan=plan.id if plan and not plan.approved else None)
