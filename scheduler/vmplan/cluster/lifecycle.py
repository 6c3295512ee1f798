"""What actions do to VMs and to the books: the ledger's guard when there is an inventory.

A deploy or a migration claims its target from the moment it is accepted until it is settled, a
timeout notwithstanding. The source stays allocated until the departure is confirmed. So capacity
is never promised twice, and frees only on confirmation.
"""

from collections.abc import Iterator

import attrs

from vmplan.cluster import admission
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.vm import ARRIVALS, EFFECTS, RESIDENT, VMRecord, VMState
from vmplan.plan.action import Action, Operation
from vmplan.plan.deadlines import Deadlines
from vmplan.plan.states import CANCELLED, DONE, FINAL, UNSETTLED, ActionRecord, ActionState

_AVOIDED = 16


class Lifecycle:
    def __init__(self, inventory: Inventory, retry: float) -> None:
        self._inventory = inventory
        self._retry = retry
        self._stale: int | None = None
        self._terminations: Deadlines[str] = Deadlines()
        self.retries: Deadlines[str] = Deadlines()
        """When each VM whose deploy did not succeed may be placed again."""

    def stale(self, action: Action) -> str | None:
        why = admission.stale(self._inventory, action)
        self._stale = action.id if why else None
        return why

    def observe(self, old: ActionState | None, record: ActionRecord) -> None:
        action = record.action
        vm = self._inventory.vms.get(action.vm)
        if vm is None:  # A terminate, cancelled because the released VM never started.
            return
        self.book(old, record)
        if old is None and action.operation is Operation.DEPLOY:
            vm = attrs.evolve(vm, state=VMState.STARTING, host=action.host, veto="")
        elif record.state is DONE:
            state = EFFECTS[vm.state, action.operation]
            vm = attrs.evolve(
                vm, state=state, host=action.host, failures=0, failed_on=(), retry_at=0, detail=""
            )
        elif record.state in FINAL:
            vm = self._setback(vm, record)
        else:
            return
        self.follow(vm)

    def book(self, old: ActionState | None, record: ActionRecord) -> None:
        """Bring an action's claim in line with its state."""
        action, state = record.action, record.state
        if action.operation not in ARRIVALS:
            return
        shape = self._inventory.vms[action.vm].shape
        book = self._inventory.hosts[action.host]
        if action.after and state not in FINAL:
            book.dependent[action.id] = action
        else:
            book.dependent.pop(action.id, None)
        if sign := (old is None) - (state in FINAL):
            self._inventory.claim(action.host, shape, sign)
            self._inventory.openings += sign < 0 and state is not DONE
        if sign := (state in UNSETTLED) - (old in UNSETTLED):
            for name, units in shape:
                book.arriving[name] += sign * units

    def follow(self, vm: VMRecord) -> None:
        """Store a VM's new record, and note when it next needs attention."""
        if vm.released and vm.state is VMState.WAITING:
            vm = attrs.evolve(vm, state=VMState.GONE)
        self._inventory.put(vm)
        if vm.released and vm.state in RESIDENT:
            self._terminations.set(vm.vm.id, vm.retry_at)
        elif vm.state is VMState.WAITING and vm.detail:
            self.retries.set(vm.vm.id, vm.retry_at)
        else:
            self._terminations.clear(vm.vm.id)
            self.retries.clear(vm.vm.id)

    def terminations(self, now: float) -> Iterator[VMRecord]:
        """The released VMs that are due to be terminated."""
        for vm_id in self._terminations.due(now):
            yield self._inventory.vms[vm_id]

    def _setback(self, vm: VMRecord, record: ActionRecord) -> VMRecord:
        action, now = record.action, record.changed_at
        if action.operation is Operation.DEPLOY:
            failed_on = vm.failed_on if record.state is CANCELLED else (*vm.failed_on, action.host)
            vm = attrs.evolve(vm, state=VMState.WAITING, host=None, failed_on=failed_on[-_AVOIDED:])
        elif action.operation is not Operation.TERMINATE or not vm.released:
            return vm
        failures = vm.failures
        if action.id == self._stale:
            delay = 0.0
        elif record.state is CANCELLED:
            delay = self._retry
        else:
            delay = min(self._retry, 2 ** min(failures, 40))
            failures += 1
        detail = f"{action} ended in {record.state}: {record.detail}"
        return attrs.evolve(vm, failures=failures, retry_at=now + delay, detail=detail)
