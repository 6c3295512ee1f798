"""Gathers from the state all that a rebalancing needs, so that it can be planned on a thread."""

import functools
from collections.abc import Callable, Mapping

import attrs

from vmplan import values
from vmplan.cluster.resources import Shape
from vmplan.plan.action import Operation
from vmplan.planners.rebalance.planner import rebalance
from vmplan.planners.rebalance.preview import Preview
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
    obstacle, replaced = "", None
    if (plan := state.ledger.plans.open.get(cluster)) and not plan.approved:
        replaced = plan.id
    elif plan:
        obstacle = f"optimisation plan {plan.id} is still being applied"
    # The preview's migrations are never probed, so their timeout stands in for the probes' work.
    limits = state.settings.limits
    longest = limits.longest(Operation.MIGRATE, state.settings.driver.probes)
    return functools.partial(
        rebalance,
        state.snapshot(without_plan=replaced),
        cluster,
        settings,
        planner=state.planner,
        now=now,
        usage=dict(usage),
        limits=attrs.evolve(limits, timeouts={Operation.MIGRATE: longest}),
        migration_seconds=state.durations.estimate(Operation.MIGRATE).seconds,
        obstacle=obstacle,
    )
