"""What applications change about a cycle: the order of requests, limits, gangs, preemption."""

from collections import deque
from collections.abc import Callable, Iterator

from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape
from vmplan.planners.choice import Choice
from vmplan.planners.chooser import Chooser
from vmplan.planners.fairness import Fairness, Turn
from vmplan.planners.gangs import Gangs
from vmplan.planners.moves import Mover
from vmplan.planners.preemption import Preemption
from vmplan.planners.reservations import UNRESERVED
from vmplan.tenants.tenant import Tenant
from vmplan.tenants.view import TenantView


class Sharing:
    def __init__(self, view: TenantView, chooser: Chooser, mover: Mover) -> None:
        self._view = view
        self._gangs = Gangs(view, chooser)
        preempts = view.tree.preempts and view.tenants
        self._preemption = Preemption(view, chooser, mover) if preempts else None
        self._charges = 0
        self._requests: dict[str, list[VMRecord]] = {}
        self._over: set[tuple[Tenant, Shape]] = set()
        """What a limit has refused. Within a cycle usage only grows, so that stands."""

    def swaps(self, due: dict[str, VMRecord]) -> Iterator[Choice]:
        """Start the VMs that have a placeholder. Takes from `due` all that are not to compete."""
        for record in due.values():
            if record.vm.application is not None:
                self._requests.setdefault(record.vm.application, []).append(record)
        for name, records in self._requests.items():
            if (tenant := self._view.tenants.get(name)) is None or not tenant.whole:
                for record in records:
                    del due[record.vm.id]
                continue
            if tenant.held:
                records.sort(key=lambda record: (-record.vm.priority, record.order))
                for choice in self._gangs.swaps(tenant, records):
                    del due[choice.record.vm.id]
                    yield from [choice] * (choice.host is not None)
            for record in () if self._preemption else records:
                if record.reserved is None and self._over_limit(tenant, record):
                    due.pop(record.vm.id, None)

    def turns(self, order: list[VMRecord]) -> Iterator[VMRecord | Choice]:
        """The requests of `order`, those of applications in the order of their queues.

        The rest are merged in by priority and then by age.
        """
        view, others = self._view, deque[VMRecord]()
        turns: dict[str, list[Turn]] = {}
        for name, tenant in view.tenants.items():
            if tenant.wanted:
                priorities = (record.vm.priority for record in self._requests.get(name, ()))
                turns[name] = [Turn(tenant, None, max(priorities, default=0))]
        for record in order:
            if (owner := view.tenant(record)) is None:
                others.append(record)
            else:
                turn = Turn(owner, record, record.vm.priority)
                turns.setdefault(owner.application.id, []).append(turn)
        fairness = Fairness(view, turns)
        while (first := fairness.peek()) is not None:
            while others and self._before(others[0], first):
                yield others.popleft()
            charges = self._charges
            if first.record is not None:
                yield first.record
            elif holding := self._gangs.hold(first.tenant):
                self._charges += 1
                yield holding
            fairness.advance(self._charges != charges)
        yield from others

    def place(self, record: VMRecord, place: Callable[[VMRecord], Choice | None]) -> Choice | None:
        """Let a VM be placed if its limits allow, or else preempt for it."""
        if (tenant := self._view.tenant(record)) is None:
            return place(record)
        choice = self._preemption.attempt(tenant, record) if self._preemption else None
        if choice is None and not self._over_limit(tenant, record):
            choice = place(record)
        elif choice is None and record.reserved is not None:
            choice = Choice(record, note=UNRESERVED)
        if choice is not None and choice.host is not None:
            self._view.charge(tenant, record.shape)
            self._charges += 1
        return choice

    def _over_limit(self, tenant: Tenant, record: VMRecord) -> bool:
        if (key := (tenant, record.shape)) not in self._over and self._view.objection(*key):
            self._over.add(key)
        return key in self._over

    def _before(self, record: VMRecord, turn: Turn) -> bool:
        theirs = self._view.tree.priority(turn.tenant.application.queue, turn.priority)
        if record.vm.priority != theirs:
            return record.vm.priority > theirs
        if (record.reserved is not None) != turn.reserved:
            return not turn.reserved
        since = turn.record.requested_at if turn.record else turn.tenant.added_at
        order = turn.record.order if turn.record else 0
        return (record.requested_at, record.order) < (since, order)
