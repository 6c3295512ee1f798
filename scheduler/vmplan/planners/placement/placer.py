"""A host for each waiting VM, by priority and then by age.

A VM that fits nowhere is skipped. It holds up others only by its reservation.
"""

import contextlib
from collections import deque
from collections.abc import Iterator

import numpy as np

from vmplan import values
from vmplan.cluster.columns import Mask
from vmplan.cluster.record import VMRecord, VMState
from vmplan.cluster.resources import Shape
from vmplan.cluster.rules.affinity_index import GROUP, Layer
from vmplan.cluster.rules.anti_affinity import Replaces
from vmplan.cluster.rules.rule import Check
from vmplan.cluster.rules.ruleset import allowed
from vmplan.cluster.rules.terms import BESIDE
from vmplan.plan.action import Cause
from vmplan.planners.moves.search import MigrationSearch
from vmplan.planners.placement.batch import suggestions
from vmplan.planners.placement.reservations import Reservations
from vmplan.planners.placement.wake_conditions import WakeConditionFinder
from vmplan.planners.policy import Veto
from vmplan.planners.proposal import (
    Decision,
    GangHosts,
    Proposal,
    Revisit,
    Unplaced,
    deploy,
    deploy_after,
)
from vmplan.planners.scorer import HostScorer
from vmplan.planners.tenancy.scheduler import TenantScheduler

_HOSTS_TO_CLEAR = 32
_AFTER_ARRIVALS = 1.0
"""Seconds until the VMs that this cycle's arrivals may have helped are tried again."""


class Placer:
    def __init__(self, scorer: HostScorer, search: MigrationSearch) -> None:
        self._scorer = scorer
        self._feasibility = scorer.feasibility
        self._search = search
        self._snapshot = snapshot = scorer.snapshot
        self._reservations = Reservations(scorer.feasibility)
        self._conditions = WakeConditionFinder(scorer.feasibility, self._reservations)
        self._due = {r.vm.id: r for r in snapshot.work.waiting if r.retry_at <= scorer.now}
        """The VMs that are yet to be placed in this cycle."""
        self._no_room: dict[tuple[Shape, str | None], bool] = {}
        """The sizes that fit nowhere in a cluster, each with whether it cannot reserve either."""
        self._batches: dict[tuple[int, str | None], list[VMRecord]] = {}
        """Under `pack`, the VMs that are packed together: those of one priority and cluster."""
        self._suggested: dict[str, int] = {}

    def decide(self) -> Iterator[Decision]:
        """A vetoed VM always yields a note, so a slow filter never delays earlier proposals."""
        tenancy = None
        if (tenants := self._snapshot.tenants) is not None:
            tenancy = TenantScheduler(tenants, self._scorer, self._search, self._conditions)
            yield from tenancy.swaps(self._due)
        order = self._in_order()
        if self._scorer.policy == "pack" and not self._feasibility.filters:
            for record in order:
                self._batches.setdefault((record.vm.priority, record.cluster), []).append(record)
        queue, tried, placed = deque[VMRecord](), set[str](), False
        for item in tenancy.fair_order(order) if tenancy else order:
            if isinstance(item, GangHosts):
                yield item
                continue
            queue.append(item)
            while queue:
                record = queue.popleft()
                if (vm := record.vm.id) in tried:
                    continue
                tried.add(vm)
                decision = tenancy.place(record, self._place) if tenancy else self._place(record)
                if isinstance(decision, Proposal):
                    del self._due[vm]
                    placed = True
                    if vm in self._snapshot.affinity.terms:
                        followers, mates = self._tied_to(record)
                        tried.difference_update(follower.vm.id for follower in followers)
                        queue.extend([*followers, *mates])
                if decision is not None:
                    yield decision
        if tenancy:
            yield from tenancy.notes()
        yield from self._conditions.notes()
        if placed and self._conditions.arrivals_may_help:
            yield Revisit(self._scorer.now + _AFTER_ARRIVALS)

    def _in_order(self) -> list[VMRecord]:
        records, precedence = self._due.values(), self._reservations.precedence
        if self._snapshot.reserving:
            return sorted(records, key=lambda r: (-r.vm.priority, precedence(r), r.order))
        return sorted(records, key=lambda r: (-r.vm.priority, r.order))

    def _tied_to(self, record: VMRecord) -> tuple[list[VMRecord], list[VMRecord]]:
        """A placed VM's followers and group mates. They go next, before others take their room."""
        affinity, vm = self._snapshot.affinity, record.vm
        followers = [other for kind in BESIDE.values() for other in affinity.members((kind, vm.id))]
        groups = self._unplaced_groups(record)
        mates = [other for name in groups for other in affinity.members((GROUP, name))]

        def may_jump_the_queue(names: list[str]) -> list[VMRecord]:
            found = (self._due[name] for name in names if name in self._due)
            return [r for r in found if r.vm.priority >= vm.priority and r.reserved is None]

        return may_jump_the_queue(followers), may_jump_the_queue(mates)

    def _unplaced_groups(self, record: VMRecord) -> dict[str, str | None]:
        """A VM's keep-together groups in which no other member has a host, with their labels."""
        affinity, vm = self._snapshot.affinity, record.vm
        return {
            group.name: group.by
            for group in vm.groups
            if group.keep == "together"
            and not affinity.has_others((GROUP, group.name), Layer.FINAL, vm.id)
        }

    def _place(self, record: VMRecord) -> Proposal | Unplaced | None:
        snapshot, hosts, vm = self._snapshot, self._snapshot.hosts, record.vm
        size, plain = (record.shape, record.cluster), snapshot.plain(record)
        # Within a cycle room only shrinks, so a size that has found none need not look again.
        no_room = size in self._no_room and not (vm.replaces or record.reserved or record.veto)
        if no_room and ((plain and self._no_room[size]) or not self._reservations.due(record)):
            self._conditions.no_host(record)
            return None
        checks = [] if plain and record.cluster is None else self._feasibility.checks(record)
        roomy = hosts.fits(record.shape)
        roomy &= hosts.schedulable
        try:
            if vm.replaces and (proposal := self._replace(record, roomy, checks)):
                return proposal
            mask = self._feasibility.feasible(record, roomy, checks)
            if np.count_nonzero(mask):  # Several times as fast as `any`.
                row = self._best(record, mask, checks)
                snapshot.arrive(record, row)
                return deploy(record, hosts.ids[row])
        except Veto as veto:
            return Unplaced(record, veto=values.remark(veto))
        due = self._reservations.due(record)
        outcome = self._reservations.hold(record, checks) if due else Unplaced(record)
        same = outcome.reserved == record.reserved
        if plain and record.reserved is None:
            self._no_room[size] = due and same
        if same and not record.veto:
            self._conditions.no_host(record, checks)
            return None
        if outcome.reserved is not None:
            host, until = outcome.reserved, outcome.reserved_until
            self._conditions.no_host(record._replace(reserved=host, reserved_until=until), checks)
        return outcome

    def _best(self, record: VMRecord, mask: Mask, checks: list[Check]) -> int:
        snapshot, vm = self._snapshot, record.vm
        if record.reserved is None:
            if self._batches and (batch := self._batches.pop((vm.priority, record.cluster), None)):
                due = (other for other in batch if other.vm.id in self._due)
                self._suggested |= suggestions(self._scorer, due, record.cluster)
            if (row := self._suggested.pop(vm.id, None)) is not None and mask[row]:
                return row
        elif mask[snapshot.hosts.rows[record.reserved]]:
            with contextlib.suppress(Veto):
                return self._scorer.best(record, snapshot.hosts.only([record.reserved]), checks)
        if vm.groups:
            for name, by in self._unplaced_groups(record).items():
                mask = self._scorer.roomiest_places(mask, self._waiting_members(name), by)
        return self._scorer.best(record, mask, checks)

    def _waiting_members(self, group: str) -> list[VMRecord]:
        """The members of a group that want a host now, blocked ones included."""
        snapshot = self._snapshot
        members = (snapshot.vms[vm] for vm in snapshot.affinity.members((GROUP, group)))
        return [r for r in members if r.state is VMState.WAITING and r.retry_at <= self._scorer.now]

    def _replace(self, record: VMRecord, roomy: Mask, checks: list[Check]) -> Proposal | None:
        """Take a host from the VMs that this VM replaces, if it is the best and they can move."""
        hosts = self._snapshot.hosts
        replaces = [check for check in checks if isinstance(check.rule, Replaces)]
        if not replaces:
            return None
        others = [check for check in checks if not isinstance(check.rule, Replaces)]
        contested = hosts.fits(record.shape, hosts.usable) & ~allowed(replaces, hosts.schedulable)
        mask = self._feasibility.feasible(record, roomy | contested, others)
        for _ in range(_HOSTS_TO_CLEAR):
            if not (mask & contested).any():
                return None
            if not contested[row := self._best(record, mask, others)]:
                return None
            if moves := self._search.make_way(record, row):
                return deploy_after(Cause.REPLACE, record, hosts.ids[row], moves)
            mask[row] = False
        return None
