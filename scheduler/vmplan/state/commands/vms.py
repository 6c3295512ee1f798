"""Commands that request, adopt, describe and release VMs. Asking twice is harmless."""

import functools
from collections.abc import Iterable, Mapping

import attrs

from vmplan import fields, values
from vmplan.cluster.facts import Facts, booked_size
from vmplan.cluster.record import ARRIVALS, HOSTLESS, VMRecord, VMState
from vmplan.cluster.vm import VM
from vmplan.errors import InputError
from vmplan.plan.action import Action, Cause, Operation
from vmplan.plan.plans import PlanState
from vmplan.plan.states import UNSENT, UNSETTLED
from vmplan.state.commands.base import Answer, Command, ConsoleCommand, done, not_done
from vmplan.state.state import State
from vmplan.values import some

_REPLANNED = frozenset(Cause) - {Cause.SUBMIT, Cause.REBALANCE}
"""The causes of the arrivals that a cycle plans anew if they are cancelled."""


def _vms(vms: Iterable[VM]) -> tuple[VM, ...]:
    return values.list_of(vms, VM, "vms")


def _vm_ids(vms: Iterable[str]) -> tuple[str, ...]:
    return values.names(vms, "vms")


@attrs.frozen
class Request(ConsoleCommand[list[str]]):
    """Queue VMs for placement. Returns those that were known already."""

    kind = "request"
    vms: tuple[VM, ...] = attrs.field(converter=_vms)

    def run(self, state: State, now: float) -> list[str]:
        inventory = state.inventory
        known = [vm.id for vm in self.vms if vm.id in inventory.vms]
        new = {vm.id: vm for vm in self.vms if vm.id not in inventory.vms}
        if new:
            state.settings.driver.require(Operation.DEPLOY, "no VM can be requested")
        state.check_backlog(len(new), "VMs")
        inventory.request(self.vms, now)
        for vm in new.values():
            if vm.image is not None:
                state.images.demand.requested(vm, now)
        return known

    def answer(self, state: State, known: list[str]) -> Answer:
        message = f"requested {some(vm.id for vm in self.vms)}"
        if known:
            message += f"; known already, and left as it is: {some(known)}"
        return done(message)


@attrs.frozen
class Adopted:
    vms: list[str]
    in_flight: list[Action]
    """The actions whose results must come first. If there are any, nothing was adopted."""


@attrs.frozen(field_transformer=fields.checked())
class Adopt(ConsoleCommand[Adopted]):
    """Book VMs as running on a host, and cancel the unsent actions that this makes pointless."""

    kind = "adopt"
    host: str
    vms: tuple[str, ...] = attrs.field(converter=_vm_ids)
    """Known VMs, by their IDs."""
    described: tuple[VM, ...] = attrs.field(converter=_vms)
    """VMs in full, known or not."""
    trust_books: bool = False
    """Which side is right about a VM that is booked on a host already.

    A program's view may be stale, so the books win, and a contradiction is an error. An operator
    has looked at the host, and so overrules the books.
    """

    def run(self, state: State, now: float) -> Adopted:
        host, inventory = self.host, state.inventory
        inventory.book(host)
        if host in inventory.fenced:
            raise InputError(
                f"{host} is fenced, so its VMs are started elsewhere; undrain it first"
            )
        described = inventory.match(self.described)
        if unknown := _unknown_vms(state, self.vms):
            raise InputError(f"{unknown}; describe a new VM as for `request`")
        if self.trust_books:
            new = [vm for vm, record in described if not record or self._is_news(state, record)]
            rebooked = []
        else:
            new = [vm for vm, record in described if not record]
            rebooked = [*self.vms, *(vm.id for vm, record in described if record)]
        in_flight = [r.action for vm in rebooked for r in state.chain(vm) if r.state in UNSETTLED]
        if in_flight:
            return Adopted([], in_flight)
        inventory.check_vms(new)
        why = f"its VM was adopted on {host}"
        for vm in new:
            if chain := state.chain(vm.id):
                state.ledger.cancel(chain[0].action.id, now, why)
        inventory.adopt(new, host, now)
        for vm_id in rebooked:
            state.rebook(vm_id, VMState.RUNNING, host, why, now)
        return Adopted([*rebooked, *(vm.id for vm in new)], [])

    def _is_news(self, state: State, record: VMRecord) -> bool:
        """Whether the books have yet to put a known VM on a host. Another host is an error."""
        host = self.host
        first = next(iter(state.chain(record.vm.id)), None)
        unsent = first is not None and first.state in UNSENT
        if record.state in HOSTLESS or (record.state is VMState.STARTING and unsent):
            return True
        # An inventory can show a VM on its target before its action's result comes in.
        arriving = first is not None and first.state in UNSETTLED and first.action.host == host
        if record.host != host and not arriving:
            raise InputError(f"VM {record.vm.id} is {record.state} on {record.host}, not on {host}")
        return False

    def answer(self, state: State, adopted: Adopted) -> Answer:
        if adopted.in_flight:
            return not_done(
                "nothing is adopted while an action is in flight: "
                f"wait for the result of {some(map(str, adopted.in_flight))}, or `resolve` it"
            )
        return done(f"adopted on {self.host}: {some(adopted.vms)}")


@attrs.frozen
class _KnownVMsCommand(ConsoleCommand[None]):
    """A command on VMs that are given by their IDs. `run` passes over an unknown ID."""

    vms: tuple[str, ...] = attrs.field(converter=_vm_ids)

    def check_names(self, state: State) -> None:
        if unknown := _unknown_vms(state, self.vms):
            raise InputError(unknown)


@attrs.frozen
class Release(_KnownVMsCommand):
    """Have VMs terminated, or forgotten if no driver has heard of them. A start is aborted."""

    kind = "release"

    def run(self, state: State, now: float) -> None:
        driver = state.settings.driver
        if Operation.TERMINATE not in driver.operations:
            for vm_id in filter(functools.partial(_was_sent, state), self.vms):
                driver.require(Operation.TERMINATE, f"VM {vm_id} cannot be released")
        for vm_id in self.vms:
            record = state.inventory.vms.get(vm_id)
            if record is None or record.released:
                continue
            state.inventory.put(record._replace(released=True, failures=0, retry_at=0))
            for other in reversed(state.chain(vm_id)):
                # An approved terminate keeps its place in its plan; a release awaits no approval.
                proposed = state.ledger.plans.records[other.plan].state is PlanState.PROPOSED
                if proposed or other.action.operation is not Operation.TERMINATE:
                    state.ledger.cancel(other.action.id, now, "its VM was released")
                if other.action.operation is Operation.DEPLOY and driver.aborts:
                    state.ledger.abort(other.action.id)
            # If a terminate was cancelled with the rest of the chain, the next need not back off.
            if record := state.inventory.vms.get(vm_id):
                state.inventory.put(record._replace(retry_at=0))

    def answer(self, state: State, result: None) -> Answer:
        return done(f"released {some(self.vms)}")


@attrs.frozen
class Retry(_KnownVMsCommand):
    """Forget the failures of VMs that are parked or backing off, and try the VMs at once."""

    kind = "retry"

    def run(self, state: State, now: float) -> None:
        for vm_id in self.vms:
            if record := state.inventory.vms.get(vm_id):
                state.lifecycle.retry(record)

    def answer(self, state: State, result: None) -> Answer:
        return done(f"trying {some(self.vms)} again")


@attrs.frozen
class Withdraw(Command[None]):
    """Release only those of the VMs that have no host, and no action that was sent."""

    vms: tuple[str, ...] = attrs.field(converter=_vm_ids)

    def run(self, state: State, now: float) -> None:
        Release(vm for vm in self.vms if not _was_sent(state, vm)).run(state, now)


@attrs.frozen
class Update(Command[None]):
    """Describe known VMs anew. An unknown or released VM is passed over."""

    vms: tuple[VM, ...] = attrs.field(converter=_vms)

    def run(self, state: State, now: float) -> None:
        inventory = state.inventory
        changed = []
        for vm in values.distinct(self.vms, "VM"):
            record = inventory.vms.get(vm.id)
            if record is None or record.released or record.vm == vm:
                continue
            if (vm.application, vm.task_group) != (record.vm.application, record.vm.task_group):
                raise InputError(f"VM {vm.id} cannot change its application or its task_group")
            # Or the image that it really runs from could be deleted as unused.
            deletes = Operation.PREFETCH in state.ledger.operations
            if deletes and record.vm.image not in (None, vm.image) and _was_sent(state, vm.id):
                raise InputError(f"VM {vm.id} cannot change its image while it is on a host")
            arrivals = [r for r in state.chain(vm.id) if r.action.operation in ARRIVALS]
            ours = all(r.state in UNSENT and r.action.cause in _REPLANNED for r in arrivals)
            if arrivals and not ours and booked_size(vm, record.facts) != record.shape:
                raise InputError(f"VM {vm.id} cannot change its size during {arrivals[0].action}")
            changed.append((vm, arrivals if ours else []))
        inventory.matcher.check([vm for vm, _ in changed])
        for vm, arrivals in changed:
            for other in arrivals:
                state.ledger.cancel(other.action.id, now, "its VM was described anew")
            state.redescribe(inventory.vms[vm.id]._replace(vm=vm))


@attrs.frozen(field_transformer=fields.checked())
class RecordFacts(Command[list[str]]):
    """Store what the back end knows of VMs. Returns the VMs whose facts changed."""

    facts: Mapping[str, Facts]

    def run(self, state: State, now: float) -> list[str]:
        return record_facts(state, self.facts, now)


def record_facts(state: State, found: Mapping[str, Facts], as_of: float) -> list[str]:
    """Store the facts of known VMs, as they were at `as_of`. Returns the VMs that changed.

    No action is cancelled: a claim follows its VM's size, and is checked again before sending.
    """
    changed = []
    for vm_id, facts in found.items():
        record = state.inventory.vms.get(vm_id)
        if record is not None and record.facts != facts:
            state.redescribe(record._replace(facts=facts, facts_at=as_of))
            changed.append(vm_id)
    return changed


def _was_sent(state: State, vm_id: str) -> bool:
    """Whether a VM has a host, or an action that a driver has heard of."""
    record = state.inventory.vms.get(vm_id)
    return bool(record and record.home) or any(action.sends for action in state.chain(vm_id))


def _unknown_vms(state: State, vm_ids: Iterable[str]) -> str:
    """The error message for those of the IDs that name no VM. Empty if all are known."""
    inventory = state.inventory
    return some(inventory.unknown_vm(vm) for vm in vm_ids if vm not in inventory.vms)
