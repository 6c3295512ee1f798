"""What applications change about a cycle: the order of requests, limits, gangs, preemption."""

from collections import deque
from collections.abc import Callable, Iterator

from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape
from vmplan.planners.moves.search import MigrationSearch
from vmplan.planners.placement.reservations import UNRESERVED
from vmplan.planners.proposal import Choice
from vmplan.planners.scorer import HostScorer
from vmplan.planners.tenancy.fairness import Ask, Fairness
from vmplan.planners.tenancy.gangs import Gangs
from vmplan.planners.tenancy.preemption import Preemption
from vmplan.tenants.record import ApplicationRecord
from vmplan.tenants.snapshot import TenantSnapshot


class TenantScheduler:
    def __init__(
        self, snapshot: TenantSnapshot, scorer: HostScorer, search: MigrationSearch
    ) -> None:
        self._snapshot = snapshot
        self._gangs = Gangs(snapshot, scorer)
        preempts = snapshot.tree.preempts and snapshot.tenants
        self._preemption = Preemption(snapshot, scorer, search) if preempts else None
        self._charges = 0
        self._requests: dict[str, list[VMRecord]] = {}
        self._over: set[tuple[ApplicationRecord, Shape]] = set()
        """What a limit has refused. Within a cycle usage only grows, so that stands."""

    def swaps(self, due: dict[str, VMRecord]) -> Iterator[Choice]:
        """Start the VMs that have a placeholder. Takes from `due` all that are not to compete."""
        for record in due.values():
            if record.vm.application is not None:
                self._requests.setdefault(record.vm.application, []).append(record)
        for name, records in self._requests.items():
            if (app := self._snapshot.tenants.get(name)) is None or not app.whole:
                for record in records:
                    del due[record.vm.id]
                continue
            if app.held:
                records.sort(key=lambda record: (-record.vm.priority, record.order))
                for choice in self._gangs.swaps(app, records):
                    del due[choice.record.vm.id]
                    yield from [choice] * (choice.host is not None)
            for record in () if self._preemption else records:
                if record.reserved is None and self._over_limit(app, record):
                    due.pop(record.vm.id, None)

    def asks(self, order: list[VMRecord]) -> Iterator[VMRecord | Choice]:
        """The requests of `order`, those of applications in the order of their queues.

        The rest are merged in by priority and then by age.
        """
        snapshot, others = self._snapshot, deque[VMRecord]()
        asks: dict[str, list[Ask]] = {}
        for name, app in snapshot.tenants.items():
            if app.wanted:
                priorities = (record.vm.priority for record in self._requests.get(name, ()))
                asks[name] = [Ask(app, None, max(priorities, default=0))]
        for record in order:
            if (owner := snapshot.app(record)) is None:
                others.append(record)
            else:
                ask = Ask(owner, record, record.vm.priority)
                asks.setdefault(owner.application.id, []).append(ask)
        fairness = Fairness(snapshot, asks)
        while (first := fairness.peek()) is not None:
            while others and self._before(others[0], first):
                yield others.popleft()
            charges = self._charges
            if first.record is not None:
                yield first.record
            elif holding := self._gangs.hold(first.app):
                self._charges += 1
                yield holding
            fairness.advance(self._charges != charges)
        yield from others

    def place(self, record: VMRecord, place: Callable[[VMRecord], Choice | None]) -> Choice | None:
        """Let a VM be placed if its limits allow, or else preempt for it."""
        if (app := self._snapshot.app(record)) is None:
            return place(record)
        choice = self._preemption.attempt(app, record) if self._preemption else None
        if choice is None and not self._over_limit(app, record):
            choice = place(record)
        elif choice is None and record.reserved is not None:
            choice = Choice(record, note=UNRESERVED)
        if choice is not None and choice.host is not None:
            self._snapshot.charge(app, record.shape)
            self._charges += 1
        return choice

    def _over_limit(self, app: ApplicationRecord, record: VMRecord) -> bool:
        if (key := (app, record.shape)) not in self._over and self._snapshot.objection(*key):
            self._over.add(key)
        return key in self._over

    def _before(self, record: VMRecord, ask: Ask) -> bool:
        theirs = self._snapshot.tree.priority(ask.app.application.queue, ask.priority)
        if record.vm.priority != theirs:
            return record.vm.priority > theirs
        if (record.reserved is not None) != ask.reserved:
            return not ask.reserved
        since = ask.record.requested_at if ask.record else ask.app.added_at
        order = ask.record.order if ask.record else 0
        return (record.requested_at, record.order) < (since, order)
