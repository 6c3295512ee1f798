"""What applications change about a cycle: the order of requests, limits, gangs, preemption."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape
from vmplan.cluster.rules.rings import as_one_vm
from vmplan.cluster.rules.ruleset import allowed
from vmplan.cluster.wakeups import Wake, Wakeup
from vmplan.plan.action import Operation
from vmplan.planners.losses.headroom import Headroom
from vmplan.planners.moves.search import MigrationSearch
from vmplan.planners.placement.joint_search import JointSearch
from vmplan.planners.placement.reservations import Reservations
from vmplan.planners.placement.turns import Lines, SortKey
from vmplan.planners.placement.wake_conditions import WakeConditionFinder
from vmplan.planners.proposal import Decision, GaveUp, Proposal, Revisit, Unplaced
from vmplan.planners.tenancy.fairness import Ask
from vmplan.planners.tenancy.gangs import GangPlacer
from vmplan.planners.tenancy.gathering import Gathering
from vmplan.planners.tenancy.limits import Claimant, LimitReservations
from vmplan.planners.tenancy.order import RequestOrder
from vmplan.planners.tenancy.preemption import Preemption
from vmplan.planners.tenancy.swaps import Swaps
from vmplan.tenants.accounts import Account
from vmplan.tenants.record import ApplicationRecord, urgency
from vmplan.tenants.snapshot import TenantSnapshot

_Place = Callable[[VMRecord], Proposal | Unplaced | None]


class _LimitRefusal(NamedTuple):
    ends_at: float
    """The refusal holds for every VM that would end at this time or later."""
    events: frozenset[Wakeup]
    until: float


class TenantScheduler:
    def __init__(
        self,
        tenants: TenantSnapshot,
        search: MigrationSearch,
        joint: JointSearch,
        reservations: Reservations,
        conditions: WakeConditionFinder,
        lines: Lines,
        headroom: Headroom | None,
    ) -> None:
        self._tenants = tenants
        self._scorer = scorer = joint.scorer
        self._reservations = reservations
        self._conditions = conditions
        self._lines = lines
        self._limits = LimitReservations(
            scorer.snapshot, tenants, reservations.forecast, scorer.now
        )
        preempts = tenants.tree.preempts and Operation.TERMINATE in scorer.snapshot.operations
        self._preemption = Preemption(tenants, scorer, search, headroom) if preempts else None
        self._gathering = gathering = Gathering(
            tenants, joint, reservations, self._limits, headroom
        )
        self._gangs = GangPlacer(
            tenants, joint, gathering, self._limits, self._preemption, headroom
        )
        self._swaps = Swaps(tenants, scorer)
        self._charges = 0
        """How often this cycle has charged an account, which changes the order of requests."""
        self._requests: dict[str, list[VMRecord]] = {}
        self._refused: dict[tuple[ApplicationRecord, Shape], _LimitRefusal] = {}
        """What a limit has refused, with what could change that. In a cycle usage only grows."""
        self._cannot_reserve: set[tuple[ApplicationRecord, Shape, int]] = set()
        self._settled: set[str] = set()
        """The gangs that this cycle has dealt with."""

    def swaps(self, due: dict[str, VMRecord]) -> Iterator[Decision]:
        """Start the VMs that have a placeholder. Removes from `due` the VMs that are dealt with."""
        for record in due.values():
            if record.vm.application is not None:
                self._requests.setdefault(record.vm.application, []).append(record)
        for name, gang in self._tenants.applications.items():
            if gang.placeholders:
                self._requests.setdefault(name, []).sort(key=urgency)
                self._limits.note_gang(gang, self._gang_priority(name))
        for name, records in self._requests.items():
            if (app := self._tenants.applications.get(name)) is None or not app.whole:
                for record in records:
                    del due[record.vm.id]
                    if record.reserves:  # Its gang reserves for it.
                        yield Unplaced(record)
                goes_first = name in self._scorer.snapshot.restarting_gangs
                if goes_first and app is not None and app.wanted and app.gang_waits:
                    self._settled.add(name)
                    yield from self._gangs.place(app, records)
                continue
            if app.placeholders:  # Any of them may come to have room for one of these VMs.
                for record in records:
                    self._conditions.keep_active(record)
            if app.gang_waits:
                self._settled.add(name)
                yield from self._gangs.place(app, records)
                for record in records:
                    if not app.whole or record.vm.id in self._scorer.snapshot.busy:
                        del due[record.vm.id]
            elif app.held:
                for record, proposal in self._swaps.swap(app, records):
                    del due[record.vm.id]
                    if proposal is not None:
                        yield proposal
            elif self._preemption is None:
                self._skip_refused(app, records)

    def fair_order(self, order: list[VMRecord], key: SortKey) -> Iterator[VMRecord | Decision]:
        """The VMs of `order`, with those of applications in the order of their queues.

        `order` is sorted by `key`. Gangs are placed along the way.
        """
        gangs = []
        for name, app in self._tenants.applications.items():
            if app.wanted and name not in self._settled:
                stranded = any(record.last_cluster for record in self._requests[name])
                gangs.append(Ask(app, None, self._gang_priority(name), stranded))
        requests = RequestOrder(self._tenants, self._scorer, gangs, order, key, self._lines)
        while (first := requests.next()) is not None:
            charges = self._charges
            if isinstance(first, VMRecord):
                yield first
            else:
                yield from self._place_gang(first.app)
            requests.advance(charged=self._charges != charges)

    def place(self, record: VMRecord, place: _Place) -> Proposal | Unplaced | None:
        """Preempt for a VM if that is called for. Otherwise place it, if its limits allow."""
        if (app := self._tenants.of(record)) and not app.whole:
            return None  # This cycle has preempted its gang.
        searches = self._victim_searches
        decision = self._place_within_limits(app, record, place) if app else place(record)
        if decision is None and self._victim_searches == searches:
            self._lines.left_waiting(record)
        else:
            self._lines.decided()
        return decision

    def place_ring(
        self, record: VMRecord, ring: list[VMRecord], place: _Place
    ) -> Proposal | Unplaced | None:
        """Place a VM with the rest of its ring, if the limits allow them all."""
        self._lines.decided()
        owned = [member for member in ring if member.vm.application is not None]
        members = [(app, r.shape) for r in owned if (app := self._tenants.of(r)) and app.whole]
        app, holds = self._tenants.of(record), ring[0].vm.id == record.vm.id
        if len(members) < len(owned):
            return Unplaced(record)
        if accounts := self._limits.refusing_all(members):
            self._conditions.over_limit(record, *self._eased_by(accounts, accounts))
            if app and holds and not set(accounts).isdisjoint(app.accounts):
                return self._reserve_under_limit(app, as_one_vm(ring))
            return Unplaced(record)
        if not isinstance(decision := place(record), Proposal):
            return self._hold(app, as_one_vm(ring), decision) if app and holds else decision
        self._charge(members)
        return decision

    def notes(self) -> Iterator[GaveUp | Revisit]:
        """Call it once all VMs have been tried."""
        if self._gathering.next_expiry < math.inf:
            yield Revisit(self._gathering.next_expiry)
        if self._preemption is None:
            return
        if self._preemption.found_no_victims:
            yield GaveUp.VICTIMS
        elif self._preemption.next_due is not None:
            yield Revisit(self._preemption.next_due)

    @property
    def _victim_searches(self) -> int:
        return self._preemption.searches if self._preemption else 0

    def _place_gang(self, app: ApplicationRecord) -> Iterator[Decision]:
        self._lines.decided()
        if app.gang_waits:
            yield from self._gangs.place(app, self._requests[app.application.id])
            self._charges += 1
        elif note := self._swaps.replace_lost(app):
            self._charges += 1
            yield note

    def _place_within_limits(
        self, app: ApplicationRecord, record: VMRecord, place: _Place
    ) -> Proposal | Unplaced | None:
        decision: Proposal | Unplaced | None = None
        if self._preemption and self._preemption.is_allowed(app, record):
            decision = self._preemption.attempt(app, record)
            if decision is None and self._may_preempt_later(self._preemption, app, record):
                self._conditions.keep_active(record)
        if decision is None:
            if self._over_limit(app, record):
                return self._reserve_under_limit(app, record)
            decision = place(record)
        if not isinstance(decision, Proposal):
            return self._hold(app, record, decision)
        self._charge([(app, record.shape)])
        return decision

    def _charge(self, placed: Iterable[tuple[ApplicationRecord, Shape]]) -> None:
        for app, shape in placed:
            self._tenants.charge(app, shape)
        self._charges += 1

    def _hold(
        self, app: ApplicationRecord, record: VMRecord, note: Unplaced | None
    ) -> Unplaced | None:
        """Keep room under the limits for a VM that waits for a host."""
        if gap := self._reservations.holders.get(record.vm.id):
            self._limits.book(app, record.shape, gap)
        elif note is not None and record.reserved_limit and not note.veto:
            return self._reserve_under_limit(app, record)
        return note

    def _gang_priority(self, name: str) -> int:
        return next((record.vm.priority for record in self._requests[name]), 0)

    def _skip_refused(self, app: ApplicationRecord, records: list[VMRecord]) -> None:
        """For speed, a backlog that can neither start nor reserve is left out of the order."""
        taken_from: dict[tuple[Shape, int], float] = {}
        if not app.why_over_limit(()):
            shapes = {record.shape for record in records}
            refused = {shape for shape in shapes if self._limits.may_be_taken(app, shape)}
            records = [record for record in records if record.shape in refused]

        def is_taken(record: VMRecord) -> bool:
            priority, since = record.vm.priority, record.waiting_since
            taken = self._limits.is_taken(app, record.shape, priority, since)
            return taken or bool(app.why_over_limit(()))

        # The older members of a line may be able to take a reservation over.
        for record in (part for first in records for part in self._lines.split(first, is_taken)):
            kind, since = (record.shape, record.vm.priority), record.waiting_since
            if since < taken_from.get(kind, math.inf):
                if not is_taken(record):
                    continue
                taken_from[kind] = since
            if not record.reserves and self._over_limit(app, record):
                self._lines.exclude(record)

    def _may_preempt_later(
        self, preemption: Preemption, app: ApplicationRecord, record: VMRecord
    ) -> bool:
        """Whether every cycle must try a VM. No event says that a new victim has started."""
        if not preemption.is_due(app, record):
            return True
        return preemption.is_entitled(app, record) and self._conditions.has_candidates(record)

    def _over_limit(self, app: ApplicationRecord, record: VMRecord) -> bool:
        ends_at = self._reservations.forecast.end_if_started(record) if record.vm.ttl else math.inf
        known = self._refused.get(key := (app, record.shape))
        if known is None or ends_at < known.ends_at:
            if not (accounts := self._limits.refusing(app, record.shape, ends_at)):
                return False
            watched = accounts if self._preemption is None else app.accounts
            known = self._refused[key] = _LimitRefusal(ends_at, *self._eased_by(accounts, watched))
        self._conditions.over_limit(record, known.events, known.until)
        return True

    def _eased_by(
        self, refusing: Iterable[Account], watched: Iterable[Account]
    ) -> tuple[frozenset[Wakeup], float]:
        """The events that may end a refusal, and when a limit next allows a trial reservation."""
        pauses = (a.unreserved_until for a in refusing if a.unreserved_until > self._scorer.now)
        return frozenset((Wake.LIMIT, a.key) for a in watched), min(pauses, default=math.inf)

    def _reserve_under_limit(self, app: ApplicationRecord, record: VMRecord) -> Unplaced | None:
        shape, priority, since = record.shape, record.vm.priority, record.waiting_since
        found = None
        if not record.reserves and (app, shape, priority) in self._cannot_reserve:
            return None
        if not record.reserved_limit and self._limits.is_taken(app, shape, priority, since):
            self._cannot_reserve.add((app, shape, priority))
        elif self._reservations.due(record) and self._some_host_could_take(record):
            claimant = Claimant(
                app,
                shape,
                priority,
                since,
                record.reserved_limit,
                record.expiry,
                may_try=self._reservations.may_try(record),
                has_a_host=bool(record.reserved),
            )
            found = self._limits.reserve(claimant)
            self._cannot_reserve.add((app, shape, priority))
        seen = self._scorer.snapshot.vms[record.vm.id]  # `record` may stand for a whole ring.
        if found is None:
            return Unplaced(seen) if record.reserves else None
        return Unplaced(seen, limit=found[0], expiry=found[1])

    def _some_host_could_take(self, record: VMRecord) -> bool:
        """Whether a host could take a VM once empty. Otherwise room under a limit is no use."""
        snapshot = self._scorer.snapshot
        if snapshot.plain(record):
            return self._conditions.has_candidates(record)
        large_enough = snapshot.hosts.takes(record, snapshot.hosts.usable)
        return bool(allowed(snapshot.checks(record), large_enough).any())
