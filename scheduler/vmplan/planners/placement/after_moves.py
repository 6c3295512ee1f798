"""Deploys for which other VMs migrate first: those that a VM replaces, or that it must be with."""

import functools
from collections.abc import Callable

import numpy as np

from vmplan.cluster.columns import Mask
from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.anti_affinity import Replaces
from vmplan.cluster.rules.rule import Check
from vmplan.cluster.rules.ruleset import allowed
from vmplan.plan.action import Cause
from vmplan.planners.feasibility import Feasibility
from vmplan.planners.losses.headroom import Arrival, Headroom, is_restart
from vmplan.planners.moves.search import MigrationSearch
from vmplan.planners.proposal import Migration, Proposal, deploy_after

_HOSTS_TO_CLEAR = 32

_Best = Callable[[VMRecord, Mask, list[Check]], int]
"""Chooses a VM's row among those of a mask."""


class DeploysAfterMoves:
    def __init__(
        self, feasibility: Feasibility, search: MigrationSearch, headroom: Headroom | None
    ) -> None:
        self._feasibility = feasibility
        self._snapshot = feasibility.snapshot
        self._search = search
        self._headroom = headroom

    def replace(
        self, record: VMRecord, roomy: Mask, checks: list[Check], best: _Best
    ) -> Proposal | None:
        """Take a host from the VMs that this VM replaces, if it is the best and they can move."""
        hosts = self._snapshot.hosts
        replaces = [check for check in checks if isinstance(check.rule, Replaces)]
        if not replaces:
            return None
        others = [check for check in checks if not isinstance(check.rule, Replaces)]
        contested = hosts.takes(record, hosts.usable) & ~allowed(replaces, hosts.schedulable)
        mask = self._feasibility.feasible(record, roomy | contested, others)
        for _ in range(_HOSTS_TO_CLEAR):
            if not (mask & contested).any():
                return None
            if not contested[row := best(record, mask, others)]:
                return None
            make_way = functools.partial(self._search.make_way, record, row)
            if moves := self._with_moves(record, make_way, row):
                return deploy_after(Cause.REPLACE, record, hosts.ids[row], moves)
            mask[row] = False
        return None

    def unite(self, record: VMRecord) -> Proposal | None:
        """Move the VMs that this VM must be with to a host that has room for them all."""
        moves = self._with_moves(record, functools.partial(self._search.unite, record))
        if moves is None:
            return None
        return deploy_after(Cause.REPAIR, record, moves[-1].host, moves[:-1])

    def _with_moves(
        self, record: VMRecord, search: Callable[[], list[Migration] | None], row: int | None = None
    ) -> list[Migration] | None:
        """The moves that a search books for a VM, unless `headroom` is against their outcome.

        Without a `row`, the VM is the last of the moves.
        """
        if self._headroom is None or is_restart(record):
            return search()
        hosts = self._snapshot.hosts
        among = (
            self._feasibility.candidates(record) if row is None else hosts.only([hosts.ids[row]])
        )
        before = self._headroom.before(np.flatnonzero(among).tolist())
        with self._snapshot.trial() as keep:
            if not (moves := search()):
                return None
            arrivals = [Arrival(move.record, hosts.rows[move.host]) for move in moves]
            if row is not None:
                arrivals.insert(0, Arrival(record, row))
            departures = [move.record for move in moves if move.record.host is not None]
            if self._headroom.objection(before, arrivals, departures):
                return None
            keep()
        return moves
