"""Moves that mend a cluster's broken rules and then even out or pack its load.

The search makes one move at a time, each valid after those before it, and stops only where no
move helps. What helps depends on where the VMs are and not on how they got there, so a second run
on the result moves nothing, unless a budget cut the first one short.
"""

from collections.abc import Mapping

import numpy as np

from vmplan.cluster.columns import Columns
from vmplan.cluster.resources import Shape
from vmplan.cluster.view import View
from vmplan.errors import InputError
from vmplan.plan.limits import Limits
from vmplan.planners.chooser import Chooser
from vmplan.planners.placement import Placement
from vmplan.planners.rebalance_board import Board, Step
from vmplan.planners.rebalance_order import ordered, shorten
from vmplan.planners.rebalance_preview import HostLoad, Move, Preview, rounds
from vmplan.planners.rebalance_search import empty_hosts, mend
from vmplan.planners.rebalance_settings import Rebalancing
from vmplan.planners.rebalance_spread import even_out
from vmplan.values import some

MIGRATION_SECONDS = 30.0
"""What a migration is taken to last until some have been seen."""

_ATTEMPTS = 3
_PASSES = 50
"""Soft rules that contradict each other could keep a VM moving for ever."""


def check_cluster(hosts: Columns, cluster: str) -> None:
    if cluster not in (known := {host.cluster for host in hosts.hosts}):
        listed = some(sorted(known), 10) or "none"
        raise InputError(f"unknown cluster {cluster!r}; known clusters: {listed}")


def rebalance(
    view: View,
    cluster: str,
    settings: Rebalancing,
    *,
    placement: Placement | None = None,
    now: float = 0,
    usage: Mapping[str, Shape] | None = None,
    limits: Limits | None = None,
    migration_seconds: float = MIGRATION_SECONDS,
    obstacle: str = "",
    independent: bool = False,
) -> Preview:
    """Plan for one cluster, using up the view. With an obstacle it only measures the loads.

    `independent` is for an executor that knows no dependencies: no move then follows another.
    """
    check_cluster(view.hosts, cluster)
    placement = placement or Placement()
    goal = settings.goal or ("pack" if placement.policy == "pack" else "spread")
    chooser = Chooser(view, placement.policy, placement.filters, placement.tuning, now)
    board = Board(chooser, cluster, settings, usage or {}, independent=independent)
    with board.reservations_held():
        steps, moves, note = ([], [], obstacle) if obstacle else _solve(board, goal, settings)
    _, load, vms = board.outcome(steps)
    hosts = [
        HostLoad(
            host=view.hosts.ids[row],
            before=round(board.load.item(row), 6),
            after=round(load.item(row), 6),
            vms_before=view.hosts.vms.item(row),
            vms_after=vms.item(row),
            draining=not board.open[row],
        )
        for row in board.rows
    ]
    return Preview(
        cluster=cluster,
        goal=goal,
        hosts=hosts,
        moves=moves,
        seconds=rounds(cluster, moves, limits or Limits()) * migration_seconds,
        note=note,
    )


def _solve(board: Board, goal: str, settings: Rebalancing) -> tuple[list[Step], list[Move], str]:
    """The steps, their moves, and a note if there is more to do. The board ends as it began."""
    for _ in range(_ATTEMPTS):
        if board.aims:
            _search(board, goal, settings.tolerance)
            board.aims = {}
        _search(board, goal, settings.tolerance)
        wanted, spent = board.where.copy(), board.budget <= 0
        steps, moves = ordered(board, shorten(board))
        if (board.outcome(steps)[0] == wanted).all():
            note = f"the budget of migrations, {settings.budget}, is used up"
            return steps, moves, note * spent
        # A plan can seldom take tied VMs through a host on their way, so send them straight.
        board.aims = {index: wanted.item(index) for index in np.flatnonzero(board.tied).tolist()}
        if not board.aims:
            break
    return steps, moves, "some moves cannot be part of the same plan; rebalance again after it"


def _search(board: Board, goal: str, tolerance: float) -> None:
    mend(board)
    for _ in range(_PASSES):
        if goal == "pack":
            empty_hosts(board)
        else:
            even_out(board, tolerance)
        count = len(board.steps)
        mend(board)
        if len(board.steps) == count:
            return
