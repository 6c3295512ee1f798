"""What applications change about a cycle: the order of requests, limits, gangs, preemption."""

from collections import deque
from collections.abc import Callable, Iterator

from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape
from vmplan.cluster.wakeups import Wake, Wakeup
from vmplan.planners.moves.search import MigrationSearch
from vmplan.planners.placement.wake_conditions import WakeConditionFinder
from vmplan.planners.proposal import GangHosts, GaveUp, Proposal, Revisit, Unplaced
from vmplan.planners.scorer import HostScorer
from vmplan.planners.tenancy.fairness import Ask, FairQueue
from vmplan.planners.tenancy.gangs import GangPlacer
from vmplan.planners.tenancy.preemption import Preemption
from vmplan.tenants.record import ApplicationRecord
from vmplan.tenants.snapshot import TenantSnapshot

_Place = Callable[[VMRecord], Proposal | Unplaced | None]


class TenantScheduler:
    def __init__(
        self,
        tenants: TenantSnapshot,
        scorer: HostScorer,
        search: MigrationSearch,
        conditions: WakeConditionFinder,
    ) -> None:
        self._tenants = tenants
        self._hosts = scorer.snapshot.hosts
        self._conditions = conditions
        self._gangs = GangPlacer(tenants, scorer)
        self._preemption = Preemption(tenants, scorer, search) if tenants.tree.preempts else None
        self._charges = 0
        self._requests: dict[str, list[VMRecord]] = {}
        self._refused: dict[tuple[ApplicationRecord, Shape], frozenset[Wakeup]] = {}
        """What a limit has refused, with what could change that. In a cycle usage only grows."""

    def swaps(self, due: dict[str, VMRecord]) -> Iterator[Proposal]:
        """Start the VMs that have a placeholder. Removes from `due` the VMs that are dealt with."""
        for record in due.values():
            if record.vm.application is not None:
                self._requests.setdefault(record.vm.application, []).append(record)
        for name, records in self._requests.items():
            if (app := self._tenants.applications.get(name)) is None or not app.whole:
                for record in records:
                    del due[record.vm.id]
                continue
            if app.placeholders:  # Any of them may come to have room for one of these VMs.
                for record in records:
                    self._conditions.keep_active(record)
            if app.held:
                records.sort(key=lambda record: (-record.vm.priority, record.order))
                for record, proposal in self._gangs.swaps(app, records):
                    del due[record.vm.id]
                    if proposal is not None:
                        yield proposal
            if self._preemption is None:
                for record in records:
                    if record.reserved is None and self._over_limit(app, record):
                        due.pop(record.vm.id, None)

    def fair_order(self, order: list[VMRecord]) -> Iterator[VMRecord | GangHosts]:
        """The VMs of `order`, with those of applications in the order of their queues.

        The others are merged in by priority and then by age. Gangs are placed along the way.
        """
        others = deque[VMRecord]()
        asks: dict[str, list[Ask]] = {}
        for name, app in self._tenants.applications.items():
            if app.wanted:
                priorities = (record.vm.priority for record in self._requests.get(name, ()))
                asks[name] = [Ask(app, None, max(priorities, default=0))]
        for record in order:
            if (owner := self._tenants.of(record)) is None:
                others.append(record)
            else:
                ask = Ask(owner, record, record.vm.priority)
                asks.setdefault(owner.application.id, []).append(ask)
        queue = FairQueue(self._tenants, self._hosts, asks)
        while (first := queue.peek()) is not None:
            while others and self._goes_before(others[0], first):
                yield others.popleft()
            charges = self._charges
            if first.record is not None:
                yield first.record
            elif gang_hosts := self._gangs.place(first.app):
                self._charges += 1
                yield gang_hosts
            queue.advance(self._charges != charges)
        yield from others

    def place(self, record: VMRecord, place: _Place) -> Proposal | Unplaced | None:
        """Preempt for a VM if that is called for. Otherwise place it, if its limits allow."""
        if (app := self._tenants.of(record)) is None:
            return place(record)
        decision: Proposal | Unplaced | None = None
        if self._preemption and self._preemption.is_allowed(app, record):
            decision = self._preemption.attempt(app, record)
            if decision is None and self._may_preempt_later(self._preemption, app, record):
                self._conditions.keep_active(record)
        if decision is None:
            if not self._over_limit(app, record):
                decision = place(record)
            elif record.reserved is not None:
                decision = Unplaced(record, record.veto)
        if isinstance(decision, Proposal):
            self._tenants.charge(app, record.shape)
            self._charges += 1
        return decision

    def notes(self) -> Iterator[GaveUp | Revisit]:
        if self._preemption is None:
            return
        if self._preemption.found_no_victims:
            yield GaveUp.VICTIMS
        elif self._preemption.next_due is not None:
            yield Revisit(self._preemption.next_due)

    def _may_preempt_later(
        self, preemption: Preemption, app: ApplicationRecord, record: VMRecord
    ) -> bool:
        """A victim can appear at any time, with no event: any VM that starts may be one."""
        if not preemption.is_due(app, record):
            return True
        return preemption.is_entitled(app, record) and self._conditions.has_candidates(record)

    def _over_limit(self, app: ApplicationRecord, record: VMRecord) -> bool:
        key = app, record.shape
        if key not in self._refused:
            if not app.why_over_limit(record.shape):
                return False
            accounts = app.accounts
            if self._preemption is None:
                new = not app.tracked
                accounts = tuple(a for a in accounts if a.why_over_limit(record.shape, new))
            self._refused[key] = frozenset((Wake.LIMIT, account.key) for account in accounts)
        self._conditions.over_limit(record, self._refused[key])
        return True

    def _goes_before(self, record: VMRecord, ask: Ask) -> bool:
        """Whether a VM that has no application goes before an application's next request."""
        theirs = self._tenants.tree.priority(ask.app.application.queue, ask.priority)
        if record.vm.priority != theirs:
            return record.vm.priority > theirs
        if (record.reserved is not None) != ask.reserved:
            return not ask.reserved
        since = ask.record.requested_at if ask.record else ask.app.added_at
        order = ask.record.order if ask.record else 0
        return (record.requested_at, record.order) < (since, order)
