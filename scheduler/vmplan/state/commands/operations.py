"""Commands that act on VMs where they are: stop, start, reboot, or a driver's own operation."""

import abc
from typing import Any, ClassVar

import attrs

from vmplan import fields
from vmplan.cluster.admission import projected, unsuitable
from vmplan.cluster.record import VMRecord, VMState, effect_of
from vmplan.errors import InputError
from vmplan.plan.action import Action, Cause, Operation, operation_named, trusted, unsupported
from vmplan.plan.states import UNSENT, ActionRecord
from vmplan.plan.submission import Plan, Reason, Receipt, Refusal
from vmplan.planners.proposal import Proposal
from vmplan.state.apply import apply
from vmplan.state.chains import chain_to_follow, last_to_follow, obstacle, receipt_of
from vmplan.state.commands.base import Answer, ConsoleCommand, clause
from vmplan.state.commands.dismissals import supersede
from vmplan.state.commands.harms import harm_to
from vmplan.state.commands.receipts import call_answer, numbered
from vmplan.state.commands.vms import vm_ids
from vmplan.state.state import State


@attrs.frozen
class _InPlace(ConsoleCommand[Receipt]):
    """Each VM is accepted or refused by itself. An unknown VM is an error for all."""

    vms: tuple[str, ...] = attrs.field(converter=vm_ids)
    _verb: ClassVar[str]
    """What is done to each VM, worded to follow "web is to be"."""
    _overrules: ClassVar[tuple[Operation, ...]] = ()
    """The operations that this one makes irrelevant, so that their failures are cleared."""

    @abc.abstractmethod
    def _what(self) -> tuple[Cause, Operation | str, Any]:
        """The actions' cause, operation and data."""

    def _served_by(self, record: VMRecord, chain: list[ActionRecord]) -> list[ActionRecord] | None:
        """None if the VM needs a new action.

        Otherwise the open action that does the same, if any.
        """
        return None

    def run(self, state: State, now: float) -> Receipt:
        cause, operation, data = self._what()
        records = [state.inventory.record(vm) for vm in self.vms]
        under_way, refused, wanted = list[ActionRecord](), list[Refusal](), list[Action]()
        for record in records:
            chain = chain_to_follow(state, record.vm.id)
            final_state, host = projected(record, chain)
            action = trusted(operation, record.vm.id, host or "")
            if refusal := obstacle(state, record, action):
                refused.append(refusal)
            elif (served := self._served_by(record, chain)) is not None:
                under_way += served
            elif operation not in state.ledger.operations:
                refused.append(Refusal(action, Reason.UNSUPPORTED, unsupported(operation)))
            elif refusal := unsuitable(action, final_state, host):
                refused.append(refusal)
            else:
                priority = state.tenants.priority(record.vm)
                after = last_to_follow(state, action.vm)
                wanted.append(attrs.evolve(action, priority=priority, after=after, data=data))
        state.check_backlog(len(wanted), "actions")
        new, old = apply(state, Proposal(cause, Plan(wanted)), now), receipt_of(under_way)
        turned_down = {refusal.action.vm for refusal in (*refused, *new.refused)}
        for vm in self.vms:
            if vm not in turned_down:
                supersede(state, vm, lambda failed: failed.operation in self._overrules)
        place = {vm: index for index, vm in enumerate(self.vms)}
        return Receipt(
            accepted=sorted([*old.accepted, *new.accepted], key=lambda action: place[action.vm]),
            refused=sorted([*refused, *new.refused], key=lambda refusal: place[refusal.action.vm]),
            plan=new.plan or old.plan,
        )

    def harm(self, state: State) -> str:
        def suffers(record: VMRecord) -> bool:
            final_state, _ = projected(record, chain_to_follow(state, record.vm.id))
            return final_state in effect_of(operation) and not record.released

        known, operation = state.inventory.vms, self._what()[1]
        harmed = [vm for vm in self.vms if vm in known and suffers(known[vm])]
        return harm_to(state, operation, harmed)

    def answer(self, state: State, receipt: Receipt) -> Answer:
        verb, vms = self._verb, state.inventory.vms
        acted = clause((a.vm for a in receipt.accepted), f"is to be {verb}", f"are to be {verb}")
        ids = numbered([action.id for action in receipt.accepted])
        outcome = [f"{acted} ({ids})"] if acted else []
        told = {action.vm for action in (*receipt.accepted, *(r.action for r in receipt.refused))}
        for found in VMState:
            idle = [vm for vm in self.vms if vm not in told and vms[vm].state is found]
            how = "waiting for a host, to start there" if found is VMState.WAITING else found
            outcome.append(clause(idle, f"is already {how}", f"are already {how}"))
        return call_answer(state, receipt, outcome, verb)


def _last(chain: list[ActionRecord], *operations: Operation) -> list[ActionRecord]:
    return [entry for entry in chain if entry.action.operation in operations][-1:]


@attrs.frozen
class Stop(_InPlace):
    """Power VMs off. They keep their hosts and their room."""

    kind = "stop"
    _verb = "powered off"
    _overrules = Operation.RESUME, Operation.REBOOT

    def _what(self) -> tuple[Cause, Operation | str, Any]:
        return Cause.STOP, Operation.POWEROFF, None

    def run(self, state: State, now: float) -> Receipt:
        receipt = super().run(state, now)
        refused = {refusal.action.vm for refusal in receipt.refused}
        for record in map(state.inventory.record, self.vms):
            if record.restarting and record.vm.id not in refused:
                state.inventory.put(record._replace(restarting=False, failures=0, retry_at=0))
        return receipt

    def _served_by(self, record: VMRecord, chain: list[ActionRecord]) -> list[ActionRecord] | None:
        off = projected(record, chain)[0] is VMState.OFF
        return _last(chain, Operation.POWEROFF) if off else None


@attrs.frozen
class Start(_InPlace):
    """Start VMs that are off. A VM that waits for a host is going to start anyway."""

    kind = "start"
    _verb = "started"
    _overrules = (Operation.POWEROFF,)

    def _what(self) -> tuple[Cause, Operation | str, Any]:
        return Cause.START, Operation.RESUME, None

    def _served_by(self, record: VMRecord, chain: list[ActionRecord]) -> list[ActionRecord] | None:
        runs = projected(record, chain)[0] in (VMState.RUNNING, VMState.WAITING)
        return _last(chain, Operation.RESUME, Operation.DEPLOY) if runs else None


@attrs.frozen
class Reboot(_InPlace):
    """Reboot running VMs. If a VM's last action is an unsent reboot, no second one is added."""

    kind = "reboot"
    _verb = "rebooted"

    def _what(self) -> tuple[Cause, Operation | str, Any]:
        return Cause.REBOOT, Operation.REBOOT, None

    def _served_by(self, record: VMRecord, chain: list[ActionRecord]) -> list[ActionRecord] | None:
        return [r for r in _last(chain[-1:], Operation.REBOOT) if r.state in UNSENT] or None


def _own_operation(name: object) -> str:
    if isinstance(operation := operation_named(name), Operation):
        raise InputError(f"{operation} is built in; `perform` is for operations of your own")
    return operation


@attrs.frozen(field_transformer=fields.checked())
class Perform(_InPlace):
    """Do one of the driver's own operations, which leaves a VM's state and size as they are."""

    kind = "perform"
    _verb = "operated on"
    operation: str = attrs.field(converter=_own_operation)
    data: fields.Json = attrs.field(default=None, repr=False)

    def _what(self) -> tuple[Cause, Operation | str, Any]:
        return Cause.PERFORM, self.operation, self.data
