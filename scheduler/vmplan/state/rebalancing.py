"""A rebalancing as the state sees it: the work that a planner is handed, on any thread."""

import functools
from collections.abc import Callable, Mapping

import attrs

from vmplan import values
from vmplan.cluster.record import ARRIVALS
from vmplan.cluster.resources import Shape
from vmplan.cluster.rules.affinity_index import Route
from vmplan.cluster.snapshot import Snapshot
from vmplan.plan.action import Operation
from vmplan.plan.ledger import Ledger
from vmplan.plan.plans import PlanState
from vmplan.planners.planner import Planner
from vmplan.planners.rebalance.planner import rebalance
from vmplan.planners.rebalance.preview import Preview
from vmplan.state.cycle import snapshot_of
from vmplan.state.queries.durations import estimate
from vmplan.state.state import State


def prepare(
    state: State,
    cluster: str,
    now: float,
    planner: Planner,
    usage: Mapping[str, Shape],
    *,
    timed: bool = False,
) -> Callable[[], Preview]:
    """The planning, to be called later. It shares nothing with the state."""
    settings, snapshot = state.settings.rebalancing, snapshot_of(state, now)
    if timed and settings.cooldown is None:
        settings = attrs.evolve(settings, cooldown=min(2 * settings.interval, values.MAX_NUMBER))
    obstacle = ""
    if (plan := state.ledger.plans.open.get(cluster)) and plan.state is PlanState.PROPOSED:
        _without(snapshot, state.ledger, plan.id)
    elif plan:
        obstacle = f"optimisation plan {plan.id} is still being applied"
    return functools.partial(
        rebalance,
        snapshot,
        cluster,
        settings,
        planner=planner,
        now=now,
        usage=dict(usage),
        limits=state.settings.limits,
        migration_seconds=estimate(state.ledger, Operation.MIGRATE).seconds,
        obstacle=obstacle,
    )


def _without(snapshot: Snapshot, ledger: Ledger, plan: int) -> None:
    """Take back the claims of a proposal, which the new plan is going to replace."""
    for action in (record.action for record in ledger.records.values() if record.plan == plan):
        record = snapshot.vms[action.vm]
        snapshot.busy.discard(action.vm)
        if action.operation in ARRIVALS:
            snapshot.hosts.take(snapshot.hosts.rows[action.host], record.shape, -1)
        if action.vm in snapshot.affinity.terms:
            home = (record.home,) if record.home else ()
            snapshot.reroute(action.vm, Route(home, home, home))
