"""What applications change about a cycle: the order of requests, limits, gangs, preemption."""

from collections import deque
from collections.abc import Callable, Iterator

from vmplan.cluster.record import VMRecord
from vmplan.planners.choice import Choice
from vmplan.planners.chooser import Chooser
from vmplan.planners.fairness import Fairness, Turn
from vmplan.planners.gangs import Gangs
from vmplan.planners.moves import Mover
from vmplan.planners.preemption import Preemption
from vmplan.planners.reservations import UNRESERVED
from vmplan.tenants.view import TenantView


class Sharing:
    def __init__(self, view: TenantView, chooser: Chooser, mover: Mover) -> None:
        self._view = view
        self._gangs = Gangs(view, chooser)
        self._preemption = Preemption(view, chooser, mover) if view.tree.preempts else None
        self._charges = 0

    def swaps(self, due: dict[str, VMRecord]) -> Iterator[Choice]:
        """Start the VMs that have a placeholder. Takes from `due` all that are not to compete."""
        view = self._view
        members: dict[str, list[VMRecord]] = {}
        for record in [record for record in due.values() if record.vm.application]:
            if (tenant := view.tenant(record)) is None or not tenant.whole:
                del due[record.vm.id]
            elif tenant.placeholders:
                members.setdefault(tenant.application.id, []).append(record)
        for name, records in members.items():
            records.sort(key=lambda record: (-record.vm.priority, record.order))
            for choice in self._gangs.swaps(view.tenants[name], records):
                del due[choice.record.vm.id]
                yield choice
            for record in records:
                if self._gangs.idle(view.tenants[name], record):
                    due.pop(record.vm.id, None)

    def turns(self, order: list[VMRecord]) -> Iterator[VMRecord | Choice]:
        """The requests of `order`, those of applications in the order of their queues.

        The rest, and those with a reservation, are merged in by priority and then by age.
        """
        view, others = self._view, deque[VMRecord]()
        turns: dict[str, list[Turn]] = {}
        for name, tenant in view.tenants.items():
            if any(placeholder.pending for placeholder in tenant.placeholders.values()):
                waiting = (r.vm.priority for r in view.waiting if r.vm.application == name)
                turns[name] = [Turn(tenant, None, max(waiting, default=0))]
        for record in order:
            if record.reserved or (owner := view.tenant(record)) is None:
                others.append(record)
            else:
                turn = Turn(owner, record, record.vm.priority)
                turns.setdefault(owner.application.id, []).append(turn)
        fairness = Fairness(view, turns)
        while (first := fairness.peek()) is not None:
            while others and _before(others[0], first):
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
        view = self._view
        if (tenant := view.tenant(record)) is None:
            return place(record)
        if not view.objection(tenant, record.shape):
            choice = self._preempt(record) or place(record)
        else:
            unreserved = Choice(record, note=UNRESERVED) if record.reserved else None
            choice = self._preempt(record) or unreserved
        if choice is not None and choice.host is not None:
            view.charge(tenant, record.shape)
            self._charges += 1
        return choice

    def _preempt(self, record: VMRecord) -> Choice | None:
        tenant = self._view.tenant(record)
        return self._preemption.attempt(tenant, record) if self._preemption and tenant else None


def _before(record: VMRecord, turn: Turn) -> bool:
    since = turn.record.requested_at if turn.record else turn.tenant.added_at
    order = turn.record.order if turn.record else 0
    if record.vm.priority != turn.priority:
        return record.vm.priority > turn.priority
    return record.reserved is not None or (record.requested_at, record.order) < (since, order)
