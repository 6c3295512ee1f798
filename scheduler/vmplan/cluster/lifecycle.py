"""What actions do to VMs and to the books: the ledger's guard when there is an inventory.

A deploy or a migration claims its target from the moment it is accepted until it is settled, a
timeout notwithstanding. The source stays allocated until the departure is confirmed. So capacity
is never promised twice, and frees only on confirmation.
"""

import contextlib
from collections.abc import Iterator
from typing import Protocol

from vmplan.backoff import backoff
from vmplan.cluster import admission
from vmplan.cluster.health import Health
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.record import ARRIVALS, EFFECTS, HOSTLESS, RESIDENT, Errand, VMRecord, VMState
from vmplan.cluster.rules.terms import GROUP
from vmplan.cluster.tuning import Tuning
from vmplan.plan.action import Action, Operation
from vmplan.plan.deadlines import Deadlines
from vmplan.plan.states import CANCELLED, DONE, FINAL, READY, UNSETTLED, ActionRecord, ActionState

_AVOIDED = 16


class RoundRobin(Protocol):
    """The order of dispatch among READY actions of one priority."""

    def take(self, action: Action) -> float: ...

    def leave(self, action: Action, sent: bool) -> None: ...


class Lifecycle:
    def __init__(self, inventory: Inventory, retry: float, tuning: Tuning) -> None:
        self._inventory = inventory
        self._retry = retry
        self._tuning = tuning
        self._deliberate = False
        self.health = Health(inventory, tuning)
        self.terminations: Deadlines[str] = Deadlines()
        """When each released VM is to be terminated."""
        self.retries: Deadlines[str] = Deadlines()
        """When each VM's backoff or reservation ends."""
        self.round_robin: RoundRobin | None = None
        self.errand = Errand.NONE
        """Why the plan that is being merged was made."""

    @contextlib.contextmanager
    def deliberately(self) -> Iterator[None]:
        """What an operator cancels inside is not planned again until the retry time."""
        self._deliberate = True
        try:
            yield
        finally:
            self._deliberate = False

    def next_at(self) -> float:
        """When a termination, a retry or the end of a rest next falls due."""
        return min(self.terminations.first(), self.retries.first(), self.health.rests.first())

    def stale(self, action: Action) -> str | None:
        return admission.stale(self._inventory, action)

    def turn(self, action: Action) -> float:
        return self.round_robin.take(action) if self.round_robin else 0

    def observe(self, old: ActionState | None, record: ActionRecord) -> None:
        action, inventory = record.action, self._inventory
        if old is READY and self.round_robin:
            self.round_robin.leave(action, record.state in UNSETTLED)
        vm = inventory.vms.get(action.vm)
        if vm is None:  # A terminate, cancelled because the released VM never started.
            return
        self.book(record)
        if old is None:
            errand = Errand.PREEMPT if _evicted(vm) else self.errand
            if errand is Errand.PREEMPT and action.operation in ARRIVALS:
                errand = Errand.REPLACE
            if action.operation is Operation.DEPLOY:
                self.update(
                    vm._replace(state=VMState.STARTING, host=action.host, veto="", errand=errand)
                )
            elif errand is not vm.errand:
                self.update(vm._replace(errand=errand))
        elif record.state in FINAL:
            self.update((self._success if record.state is DONE else self._setback)(vm, record))
            # Its rivals, its followers and its host's drain may all have waited for this.
            inventory.openings += self._awaited(record)
            # A cycle passes over a VM that has an action, whatever the operation.
            if action.vm in inventory.vms:
                inventory.recheck(
                    action.vm, company=record.state is not DONE or bool(action.source)
                )

    def _awaited(self, record: ActionRecord) -> bool:
        inventory, action = self._inventory, record.action
        terms = inventory.affinity.terms.get(action.vm, ())
        if inventory.draining or not terms:
            return bool(inventory.draining)
        # A VM that only keeps apart from others has, by starting, made way for none of them.
        started = action.operation is Operation.DEPLOY and record.state is DONE
        apart = all(group.keep == "apart" for group in inventory.vms[action.vm].vm.groups)
        return bool(inventory.in_breach) or not (
            started and apart and all(t[0] == GROUP for t in terms)
        )

    def book(self, record: ActionRecord) -> None:
        """Bring an action's claim in line with its state."""
        action, state = record.action, record.state
        if action.operation not in ARRIVALS:
            return
        final = state in FINAL
        if action.after:
            dependent = self._inventory.hosts[action.host].dependent
            if final:
                dependent.pop(action.id, None)
            else:
                dependent[action.id] = action
        self._inventory.claim(action, None if final else state in UNSETTLED)
        self._inventory.openings += final and state is not DONE

    def update(self, vm: VMRecord) -> None:
        """Store a VM's new record, and note when it next needs attention."""
        if vm.released and vm.state in HOSTLESS:
            vm = vm._replace(state=VMState.GONE)
        self._inventory.put(vm)
        if (vm.released and vm.state in RESIDENT) or _evicted(vm):
            self.terminations.set(vm.vm.id, vm.retry_at)
        else:
            self.terminations.clear(vm.vm.id)
        if vm.reserved is not None:
            self.retries.set(vm.vm.id, vm.reserved_until)
        elif (
            vm.detail and not vm.released and (vm.state is VMState.WAITING or vm.state in RESIDENT)
        ):
            self.retries.set(vm.vm.id, vm.retry_at)
        else:
            self.retries.clear(vm.vm.id)

    def again(self, vm: VMRecord) -> None:
        """Forget a VM's failures, so that it is tried at once."""
        state = VMState.WAITING if vm.state is VMState.PARKED else vm.state
        self.update(vm._replace(state=state, failures=0, retry_at=0, refused_at=None))

    def requeue(self, vm: VMRecord, why: str, now: float) -> None:
        """Take a VM that has stopped for certain off its host. One that was off is parked."""
        assert vm.host is not None
        state = VMState.PARKED if vm.state is VMState.OFF and not _evicted(vm) else VMState.WAITING
        cluster = self._inventory.hosts[vm.host].host.cluster
        vm = vm._replace(last_cluster=cluster, host=None, seen_at=now)
        self.update(vm._replace(state=state, retry_at=0, detail=why, breach="", errand=Errand.NONE))

    def _success(self, vm: VMRecord, record: ActionRecord) -> VMRecord:
        action, now = record.action, record.changed_at
        if action.operation in ARRIVALS:
            for host in self.health.succeeded(vm, action.host, now):
                self._forgive(host)
        evicted = vm.errand is Errand.PREEMPT and not vm.released
        if evicted and action.operation is Operation.TERMINATE:
            why = f"it was preempted from {action.host}"
            fresh = VMRecord(vm.vm, vm.shape, VMState.WAITING, None, now, vm.order, detail=why)
            return fresh._replace(facts=vm.facts, facts_at=vm.facts_at)
        return VMRecord(
            vm.vm,
            vm.shape,
            EFFECTS[vm.state, action.operation],
            action.host,
            vm.requested_at,
            vm.order,
            vm.released,
            Errand.PREEMPT if evicted else Errand.NONE,
            moved_at=now if action.source else vm.moved_at,
            breach=vm.breach,
            seen_at=vm.seen_at,
            facts=vm.facts,
            facts_at=vm.facts_at,
        )

    def _forgive(self, host: str) -> None:
        """A host that is proved broken has cost some VMs an attempt that was no fault of theirs."""
        if self._inventory.counts[VMState.PARKED]:
            for vm in list(self._inventory.vms.values()):
                if vm.state is VMState.PARKED and host in vm.failed_on:
                    rest = tuple(other for other in vm.failed_on if other != host)
                    self.update(vm._replace(state=VMState.WAITING, failed_on=rest))

    def _setback(self, vm: VMRecord, record: ActionRecord) -> VMRecord:
        action, now = record.action, record.changed_at
        stopping = vm.errand is Errand.PREEMPT and not vm.released
        arrival, terminate = action.operation in ARRIVALS, action.operation is Operation.TERMINATE
        # A victim that is off already, or may be since its poweroff timed out, is not left there
        # unless an operator wants it so.
        if not (_evicted(vm) or (stopping and terminate)) or self._deliberate:
            vm = vm._replace(errand=Errand.NONE)
        if stopping and record.state is not CANCELLED and action.operation is Operation.POWEROFF:
            return vm._replace(retry_at=now + self._retry)  # No planner tries the same at once.
        if not (arrival or (terminate and (vm.released or _evicted(vm)))):
            return vm
        if action.operation is Operation.DEPLOY:
            # A preemption whose deploy was never sent has not succeeded, and may be tried again.
            preempted = vm.preempted and record.state is not CANCELLED
            vm = vm._replace(state=VMState.WAITING, host=None, preempted=preempted)
        detail = f"{action} ended in {record.state}: {record.detail}"
        if record.state is CANCELLED:
            delay = self._retry if self._deliberate else 0
            # A step that falls with the one before it must not cut that one's backoff short.
            return (
                vm
                if vm.retry_at > now + delay
                else vm._replace(retry_at=now + delay, detail=detail)
            )
        if arrival:
            vm = vm._replace(failed_on=(*vm.failed_on, action.host)[-_AVOIDED:])
        if action.operation is Operation.DEPLOY:
            vm = vm._replace(refused_at=now if record.blame == "nobody" else None)
        if record.blame == "nobody":
            # No attempt is counted, so the pause doubles with the hosts that have refused it.
            delay = backoff(len(vm.failed_on) - 1, longest=self._retry) if arrival else self._retry
            return vm._replace(retry_at=now + delay, detail=detail)
        delay = backoff(vm.failures, longest=self._retry)
        vm = vm._replace(failures=vm.failures + 1, retry_at=now + delay, detail=detail)
        if arrival and record.blame == "host":
            self.health.failed(action.host, record.detail, now)
        if vm.state is VMState.WAITING and vm.failures >= self._tuning.attempts:
            vm = vm._replace(state=VMState.PARKED)
        return vm


def _evicted(vm: VMRecord) -> bool:
    """Whether it was powered off by a preemption, and has yet to be taken off its host."""
    return vm.errand is Errand.PREEMPT and vm.state is VMState.OFF
