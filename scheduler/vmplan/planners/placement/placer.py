"""A host for each waiting VM, by priority and then by age.

A VM that fits nowhere is skipped. It holds up others only by its reservation. Under `pack`, one
that its batch leaves out is tried after that batch.

Most VMs get their host from a shortlist, or under `pack` from their batch. For the others, and
whenever those have no answer, a *pass* filters and scores all hosts. Both ways choose alike.
"""

import contextlib
import functools
import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from vmplan import values
from vmplan.cluster.columns import Mask, preferring
from vmplan.cluster.parts import Need
from vmplan.cluster.record import VMRecord, VMState
from vmplan.cluster.resources import Shape
from vmplan.cluster.rules.affinity_index import GROUP
from vmplan.cluster.rules.rings import as_one_vm
from vmplan.cluster.rules.rule import Check, EasedBy
from vmplan.cluster.rules.terms import BESIDE
from vmplan.collector import untrack
from vmplan.planners.losses.headroom import Arrival, Headroom, is_restart
from vmplan.planners.losses.refusals import Objection
from vmplan.planners.losses.starvation import Request
from vmplan.planners.moves.search import MigrationSearch
from vmplan.planners.placement.after_moves import DeploysAfterMoves
from vmplan.planners.placement.batch import Batches
from vmplan.planners.placement.joint_search import JointSearch
from vmplan.planners.placement.reservations import Reservations
from vmplan.planners.placement.shortlists import Shortlists
from vmplan.planners.placement.tied_sets import TiedSets
from vmplan.planners.placement.turns import Lines, Turns
from vmplan.planners.placement.wake_conditions import WakeConditionFinder
from vmplan.planners.policy import Veto
from vmplan.planners.proposal import (
    Decision,
    GaveUp,
    Proposal,
    Revisit,
    Unplaced,
    deploy,
    deploy_together,
)
from vmplan.planners.scorer import HostScorer
from vmplan.planners.tenancy.scheduler import TenantScheduler

_AFTER_ARRIVALS = 1.0
"""Seconds until the VMs that this cycle's arrivals may have helped are tried again."""
_AFTER_EFFORT = 1.0
"""Seconds until `headroom` goes on with the requests that it had no effort left for."""


class _NoRoom(NamedTuple):
    """What is known of a size that fits nowhere."""

    ttl: float
    """The shortest `ttl` with which it has also found no gap in a reservation."""
    cannot_reserve: bool


class Placer:
    def __init__(
        self, scorer: HostScorer, search: MigrationSearch, headroom: Headroom | None = None
    ) -> None:
        self._scorer = scorer
        self._feasibility = scorer.feasibility
        self._search = search
        self._snapshot = snapshot = scorer.snapshot
        self._hosts = snapshot.hosts
        self._reservations = Reservations(scorer.feasibility)
        self._conditions = WakeConditionFinder(scorer.feasibility, self._reservations)
        self._joint = JointSearch(scorer)
        self._tied = TiedSets(scorer.feasibility, self._joint)
        self._after_moves = DeploysAfterMoves(scorer.feasibility, search, headroom)
        self._headroom = headroom
        if headroom is not None:
            headroom.reserved = self._reservations.booked
        now, busy = scorer.now, snapshot.busy
        self._due = {
            record.vm.id: record
            for record in snapshot.work.waiting
            if record.retry_at <= now and not (record.last_cluster and record.vm.id in busy)
        }
        """The VMs that are yet to be placed in this cycle."""
        untrack(self._due)
        self._lines = Lines(snapshot, self._due)
        self._tried: set[str] = set()
        """The VMs that `_place_with_followers` has tried, some of them ahead of their order."""
        self._no_room: dict[tuple[Need, str | None], _NoRoom] = {}
        """The sizes that fit nowhere in a cluster. Unlike a line, it also serves VMs that differ in
        age or owner, and every policy."""
        self._batches = Batches(scorer, self._reservations.forecast, self._due)
        self._shortlists = Shortlists(scorer) if scorer.policy == "spread" else None
        self._always_by_a_pass = headroom is not None or bool(scorer.feasibility.filters)

    def decide(self) -> Iterator[Decision]:
        """A vetoed VM always yields a note, so a slow filter never delays earlier proposals."""
        tenancy = None
        if (tenants := self._snapshot.tenants) is not None:
            tenancy = TenantScheduler(
                tenants,
                self._search,
                self._joint,
                self._reservations,
                self._conditions,
                self._lines,
                self._headroom,
            )
            yield from tenancy.swaps(self._due)
        order = self._in_order()
        items: Iterable[VMRecord | Decision] = order
        if tenancy:
            items = tenancy.fair_order(order, self._sort_key)
        elif self._lines:
            items = Turns(order, self._sort_key, self._lines)
        if self._scorer.policy == "pack" and not self._feasibility.filters:
            items = self._batches.reordered(order, items)
        # Most VMs have no tenant, reservation or followers, and skip the handling of those.
        terms, due, lines, placed = self._snapshot.affinity.terms, self._due, self._lines, False
        for item in items:
            if not isinstance(item, VMRecord):
                yield item
            elif (vm := item.vm.id) in terms or tenancy or item.reserved:
                placed |= yield from self._place_with_followers(item, tenancy)
            elif (decision := self._place(item)) is None:
                lines.left_waiting(item)
            else:
                lines.decided()
                if isinstance(decision, Proposal):
                    placed = True
                    del due[vm]
                    yield decision
                elif decision.veto or decision.if_news():
                    yield decision
        if tenancy:
            yield from tenancy.notes()
        yield from lines.notes(self._conditions.notes())
        yield from self._notes(placed)

    def _place_with_followers(
        self, first: VMRecord, tenancy: TenantScheduler | None
    ) -> Generator[Decision, None, bool]:
        """Place a VM, and then its followers and group mates. Returns whether any got a host."""
        queue, tried, placed = deque([first]), self._tried, False
        while queue:
            record = queue.popleft()
            if (vm := record.vm.id) in tried:
                continue
            tried.add(vm)
            if tenancy is None:
                decision = self._place(record)
                self._lines.decided()
            elif record.vm.beside and (ring := self._tied.rings.of(record)):
                decision = tenancy.place_ring(record, ring, self._place)
            else:
                decision = tenancy.place(record, self._place)
            if record.reserved is not None and vm not in self._reservations.holders:
                self._reservations.end(record)
            if isinstance(decision, Proposal):
                placed = True
                if vm not in self._snapshot.affinity.terms:
                    del self._due[vm]
                else:
                    tried.update(each.vm.id for each in decision.deployed)
                    followers, mates = self._after_placing(decision.deployed)
                    tried.difference_update(follower.vm.id for follower in followers)
                    queue.extend([*followers, *mates])
                yield decision
            elif decision is not None and (decision.veto or decision.if_news()):
                yield decision
        return placed

    def _notes(self, placed: bool) -> Iterator[Decision]:
        now, work = self._scorer.now, self._snapshot.work
        if self._reservations.over_bound:
            yield Revisit(now)
        if placed and self._conditions.arrivals_may_help:
            yield Revisit(now + _AFTER_ARRIVALS)
        if self._headroom is not None and self._headroom.put_off:
            yield Revisit(now + _AFTER_EFFORT)
        if self._reservations.forecast.gave_up and now >= work.survey_at:
            yield GaveUp.ROOM
        if now < work.survey_at and self._due:
            yield Revisit(work.survey_at)
        if self._joint.gave_up:
            yield GaveUp.MOVES

    def _sort_key(self, record: VMRecord) -> tuple[int, int, int]:
        precedence = self._reservations.precedence(record) if self._snapshot.reserving else 0
        return -record.vm.priority, precedence, record.order

    def _in_order(self) -> list[VMRecord]:
        """The VMs by `_sort_key`. One stable sort for each of its parts is faster."""
        records = untrack(sorted(self._due.values(), key=attrgetter("order")))
        if self._snapshot.reserving:
            records.sort(key=self._reservations.precedence)
        records.sort(key=attrgetter("vm.priority"), reverse=True)
        return records

    def _after_placing(self, placed: Sequence[VMRecord]) -> tuple[list[VMRecord], list[VMRecord]]:
        """Placed VMs' followers and group mates. They go next, before others take their room."""
        affinity, priority = self._snapshot.affinity, max(r.vm.priority for r in placed)
        followers: list[str] = []
        mates: list[str] = []
        for record in placed:
            self._due.pop(vm := record.vm.id, None)
            self._reservations.end(record)
            followers += [each for kind in BESIDE.values() for each in affinity.members((kind, vm))]
            for group in self._unplaced_groups(record):
                mates += affinity.members((GROUP, group))
        mates += self._tied.take_found()

        def may_jump_the_queue(names: list[str]) -> list[VMRecord]:
            found = (self._due[name] for name in names if name in self._due)
            return [r for r in found if r.vm.priority >= priority and not self._holds_room(r)]

        return may_jump_the_queue(followers), may_jump_the_queue(mates)

    def _holds_room(self, record: VMRecord) -> bool:
        return record.reserves or record.vm.id in self._reservations.holders

    def _unplaced_groups(self, record: VMRecord) -> dict[str, str | None]:
        """A VM's keep-together groups in which no other member has a host, with their labels."""
        affinity, vm = self._snapshot.affinity, record.vm
        return {
            group.name: group.by
            for group in vm.groups
            if group.keep == "together" and not affinity.has_a_host(group.name, but=vm.id)
        }

    def _place(self, record: VMRecord) -> Proposal | Unplaced | None:
        """Find a VM a host, or else see to its reservation. None leaves the VM as it is."""
        snapshot = self._snapshot
        plain = snapshot.plain(record)
        if self._no_room and self._known_not_to_fit(record, plain):
            self._conditions.no_host(record)
            return None
        any_cluster = record.cluster is None
        checks = [] if plain and any_cluster else self._feasibility.checks(record)
        if not plain and record.vm.id in snapshot.affinity.terms:
            checks += self._tied.checks(record)
        elif (row := self._row_without_a_pass(record, checks, any_cluster)) is not None:
            snapshot.arrive(record, row)
            return deploy(record, self._hosts.ids[row])
        try:
            decision = self._place_by_a_pass(record, checks)
        except Veto as veto:
            return Unplaced(record, veto=values.remark(veto))
        return decision or self._leave_waiting(record, checks, plain)

    def _known_not_to_fit(self, record: VMRecord, plain: bool) -> bool:
        """Within a cycle room only shrinks, so a size that has found none need not look again."""
        vm, known = record.vm, self._no_room.get((record.need, record.cluster))
        if known is None or vm.replaces or record.reserves or record.veto:
            return False
        if vm.ttl is not None and vm.ttl < known.ttl and self._reservations.booked:
            return False
        return (plain and known.cannot_reserve) or not self._reservations.due(record)

    def _row_without_a_pass(
        self, record: VMRecord, checks: list[Check], any_cluster: bool
    ) -> int | None:
        """The row that `_place_by_a_pass` would choose, if a shortlist or a batch has it ready."""
        snapshot, vm, shape = self._snapshot, record.vm, record.shape
        if self._always_by_a_pass or record.reserved or record.failed_on or vm.rank is not None:
            return None
        if vm.cells or (self._hosts.parts.devices and self._hosts.binds(record)):
            return None
        masks = []
        for check in checks:
            if not check.hard or check.eased_by is not EasedBy.DESCRIPTION:
                return None
            masks.append(check.allows)
        if self._shortlists is None:
            row = self._batches.planned_row(record)
            if row is None or not self._hosts.fits_on(row, shape):
                return None
        else:
            if vm.image is not None:
                masks.append(snapshot.starts.warm(vm.image))
            row = self._shortlists.cheapest(shape, masks)
            if row is None or not snapshot.starts.slots.is_soonest(row, any_cluster):
                return None
        return None if snapshot.reserved and self._reservations.is_spared(row) else row

    def _place_by_a_pass(self, record: VMRecord, checks: list[Check]) -> Proposal | Unplaced | None:
        """Filter and score all hosts. None if no host takes the VM. It may raise `Veto`."""
        snapshot, hosts, vm = self._snapshot, self._snapshot.hosts, record.vm
        reservations = self._reservations
        roomy = hosts.takes(record)
        roomy &= hosts.schedulable
        if vm.replaces and (moved := self._after_moves.replace(record, roomy, checks, self._best)):
            return moved
        mask = self._feasibility.feasible(record, roomy, checks)
        in_gap = vm.ttl is not None and bool(reservations.booked) and not mask.any()
        if in_gap:
            mask = self._feasibility.feasible(record, reservations.gaps(record), checks)
        if not np.count_nonzero(mask):  # Several times as fast as `any`.
            return None
        row = self._best(record, mask, checks)
        ring = self._tied.rings.of(record) if vm.beside else ()
        headroom = None if is_restart(record) else self._headroom
        if headroom is not None:
            best = functools.partial(self._scorer.best, record, checks=checks)
            found = headroom.host_for(ring or [record], mask, row, best)
            if isinstance(found, Objection):
                return self._hold_back(headroom, record, found)
            row = found
        if ring:
            for member in ring:
                snapshot.arrive(member, row)
            return deploy_together((member, hosts.ids[row]) for member in ring)
        parts = reservations.gap_parts(record, row) if in_gap else self._parts(record, row)
        # The host was allowed with the cells and devices that the snapshot would choose.
        if (
            parts
            and headroom
            and (objection := headroom.objection_to([Arrival(record, row, parts)]))
        ):
            if in_gap:
                return self._hold_back(headroom, record, objection)
            parts = None
        snapshot.arrive(record, row, parts)
        return deploy(record, hosts.ids[row])

    def _leave_waiting(
        self, record: VMRecord, checks: list[Check], plain: bool
    ) -> Proposal | Unplaced:
        """For a VM that fits nowhere: reserve room if that is due, and note what could help."""
        due = self._reservations.due(record)
        outcome = self._reserve(record, checks) if due else Unplaced(record)
        may_unite = not plain and outcome.host is None and self._may_unite(record)
        if may_unite and (proposal := self._after_moves.unite(record)):
            return proposal
        if plain and record.reserved is None:
            size, ttl = (record.need, record.cluster), record.vm.ttl or math.inf
            if known := self._no_room.get(size):
                ttl = min(ttl, known.ttl)
            self._no_room[size] = _NoRoom(ttl, due and outcome.host is None)
        if outcome.host is not None:
            self._conditions.no_host(outcome.applied_to(record), checks)
        elif not (record.reserves or record.veto):
            self._conditions.no_host(record, checks)
        return outcome

    def _hold_back(self, headroom: Headroom, record: VMRecord, objection: Objection) -> Unplaced:
        """Leave a VM waiting that `headroom` objects to, with a reservation if one is due."""
        reservations, outcome = self._reservations, Unplaced(record)
        ring = (self._tied.rings.of(record) if record.vm.beside else ()) or [record]
        if reservations.due(record) and ring[0].vm.id == record.vm.id:
            whole, forecast = as_one_vm(ring), reservations.forecast

            def could_start() -> bool:
                roomy = self._snapshot.hosts.takes(whole)
                return headroom.allows(ring, self._feasibility.candidates(record) & roomy)

            held = record.reserved is not None
            request = Request(record.vm.id, record.expiry, held, record.waiting_since)
            holds, expiry = headroom.reservation(objection, forecast, request, could_start)
            outcome = Unplaced(record, expiry=expiry)
            if holds and expiry is not None:
                outcome = reservations.hold_where_it_fits(whole, objection.target, expiry)
                headroom.keep_for([Arrival(whole, objection.target, outcome.parts)])
                outcome = outcome._replace(record=record)
        self._conditions.no_headroom(outcome.applied_to(record))
        if record.vm.id in headroom.put_off:
            self._conditions.keep_active(record)
        return outcome

    def _reserve(self, record: VMRecord, checks: list[Check]) -> Unplaced:
        if not (record.vm.beside and (ring := self._tied.rings.of(record))):
            return self._reservations.hold(record, checks)
        if ring[0].vm.id == record.vm.id and (check := self._tied.rings.apart_from_room(record)):
            return self._reservations.hold(as_one_vm(ring), [check])._replace(record=record)
        return Unplaced(record)

    def _may_unite(self, record: VMRecord) -> bool:
        """Other VMs move to be with a waiting VM only once it is overdue, and never for a ring."""
        overdue = self._reservations.forecast.is_overdue(record.waiting_since)
        has_terms = record.vm.id in self._snapshot.affinity.terms
        return overdue and has_terms and not self._tied.rings.of(record)

    def _best(self, record: VMRecord, mask: Mask, checks: list[Check]) -> int:
        snapshot, vm = self._snapshot, record.vm
        if vm.id in snapshot.affinity.terms:
            if (ample := self._tied.ample_hosts(record)) is not None:
                mask = preferring(mask, ample)
            elif (tied := self._tied.row_of(record)) is not None and mask[tied]:
                return tied
        suggested = self._batches.row_for(record) if self._scorer.policy == "pack" else None
        if record.reserved is not None and mask[snapshot.hosts.rows[record.reserved]]:
            with contextlib.suppress(Veto):
                return self._scorer.best(record, snapshot.hosts.only([record.reserved]), checks)
        mask = self._reservations.sparing(mask)
        if suggested is not None and mask[suggested]:
            return suggested
        if vm.groups:
            for name, by in self._unplaced_groups(record).items():
                mask = self._scorer.roomiest_places(mask, self._waiting_members(name), by)
        return self._scorer.best(record, mask, checks)

    def _parts(self, record: VMRecord, row: int) -> Shape | None:
        """Under `pack`, a VM's cells and devices. None leaves them to the snapshot."""
        if self._scorer.fragmentation is None or (record.vm.id, row) in self._snapshot.intended:
            return None
        return self._batches.parts_for(record, row) or self._scorer.parts(record, row)

    def _waiting_members(self, group: str) -> list[VMRecord]:
        """The members of a group that want a host now, blocked ones included."""
        snapshot = self._snapshot
        members = (snapshot.vms[vm] for vm in snapshot.affinity.members((GROUP, group)))
        return [r for r in members if r.state is VMState.WAITING and r.retry_at <= self._scorer.now]
