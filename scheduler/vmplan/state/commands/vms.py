"""Commands that request, adopt, describe and release VMs. Asking twice is harmless."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Annotated

import attrs

from vmplan import fields, values
from vmplan.cluster.facts import Facts
from vmplan.cluster.hardware import Allocation
from vmplan.cluster.parts import allocation_of, describe_allocation
from vmplan.cluster.record import HOSTLESS, VMRecord, VMState
from vmplan.cluster.resources import Shape, shape_of
from vmplan.cluster.vm import VM
from vmplan.errors import Conflict, InputError, NotFound
from vmplan.plan.action import Action, Operation
from vmplan.plan.states import UNSENT, UNSETTLED
from vmplan.state import restores
from vmplan.state.commands.base import (
    Answer,
    Command,
    ConsoleCommand,
    R,
    clause,
    done,
    not_done,
    sentence,
)
from vmplan.state.commands.breaches import breaches
from vmplan.state.commands.finished_applications import check_unfinished
from vmplan.state.commands.harms import harm_of
from vmplan.state.commands.totals import totals
from vmplan.state.releases import check_ttl, release, was_sent
from vmplan.state.state import State
from vmplan.values import some


def vm_list(vms: Iterable[VM]) -> tuple[VM, ...]:
    return values.list_of(vms, VM, "vms")


def vm_ids(vms: Iterable[str]) -> tuple[str, ...]:
    return values.names(vms, "vms")


@attrs.frozen
class Request(ConsoleCommand[list[str]]):
    """Queue VMs for placement. Returns those that are new."""

    kind = "request"
    vms: tuple[VM, ...] = attrs.field(converter=vm_list)

    def run(self, state: State, now: float) -> list[str]:
        inventory = state.inventory
        new = {vm.id: vm for vm in self.vms if vm.id not in inventory.vms}
        if new:
            state.settings.driver.require(Operation.DEPLOY, "no VM can be requested")
        for vm in new.values():
            check_ttl(state, vm)
        state.check_backlog(len(new), "VMs")
        inventory.request(self.vms, now)
        for vm in new.values():
            if vm.image is not None:
                state.images.demand.requested(vm, now)
        return list(new)

    def check_names(self, state: State) -> None:
        check_unfinished(state, self.vms)

    def answer(self, state: State, new: list[str]) -> Answer:
        message, taken = f"requested {some(vm.id for vm in self.vms)}", set(new)
        if known := [vm.id for vm in self.vms if vm.id not in taken]:
            message += f"; known already, and left as it is: {some(known)}"
        return _report(message, self.vms)


@attrs.frozen
class Adopted:
    vms: list[str]
    in_flight: list[Action]
    """The actions whose results must come first. If there are any, nothing was adopted."""


@attrs.frozen(field_transformer=fields.checked())
class Adopt(ConsoleCommand[Adopted]):
    """Record VMs as running, or off, on hosts, and cancel their unsent actions."""

    kind = "adopt"
    host: str | None
    """The host of the VMs that `homes` does not name."""
    vms: tuple[str, ...] = attrs.field(converter=vm_ids)
    """Known VMs, by their IDs."""
    described: tuple[VM, ...] = attrs.field(converter=vm_list)
    """Full descriptions of VMs, known or not."""
    trust_books: bool = False
    """Whether vmplan's record wins for a VM that it already has on a host.

    A program's view may be stale, so the record wins, and a contradiction is an error. An operator
    has looked at the host, and so overrules the record.
    """
    allocations: Mapping[str, Allocation] | None = None
    """The cells and devices that some of the described VMs really have."""
    homes: Mapping[str, str] | None = None
    """By VM, the host that it runs on."""
    power: Annotated[str, fields.either("running", "off")] = "running"
    """The state in which an operator has found the VMs."""

    def __attrs_post_init__(self) -> None:
        ids = [*self.vms, *(vm.id for vm in self.described)]
        if self.homes is None or any(vm not in self.homes for vm in ids):
            values.name(self.host, "host")

    def run(self, state: State, now: float) -> Adopted:
        inventory = state.inventory
        self._check_hosts(state)
        named = [*self.vms, *(vm.id for vm in self.described)]
        kept = restores.unconfirmed_releases(state, named)
        described = inventory.match((self._completed(state, vm) for vm in self.described), kept)
        parts, found = self._parts(state), VMState(self.power)
        if unknown := _unknown_vms(state, self.vms):
            raise NotFound(f"{unknown}; describe a new VM as for `request`")
        if self.trust_books:
            others = ((vm, record) for vm, record in described if vm.id not in kept)
            new = [vm for vm, record in others if not record or self._needs_adopting(state, record)]
            rebooked = sorted(kept)
        else:
            new = [vm for vm, record in described if not record]
            rebooked = [*self.vms, *(vm.id for vm, record in described if record)]
        in_flight = [r.action for vm in rebooked for r in state.chain(vm) if r.state in UNSETTLED]
        if in_flight:
            return Adopted([], in_flight)
        inventory.check_vms(new)
        for vm in new:
            check_ttl(state, vm)
        restores.undo_releases(state, kept)
        why, by_host = "its VM was adopted on {}".format, defaultdict(list)
        for vm in new:
            by_host[host := self._host_of(vm.id)].append(vm)
            if chain := state.chain(vm.id):
                state.ledger.cancel(chain[0].action.id, now, why(host))
        for host, vms in by_host.items():
            if found is VMState.RUNNING:
                inventory.adopt(vms, host, now, parts)
            else:
                for vm in vms:
                    inventory.enter(vm, found, host, now, "adopt")
        inventory.settle_guesses()
        for vm_id in parts.keys() - {vm.id for vm in new}:
            if (record := inventory.vms[vm_id]).home == self._host_of(vm_id) and (
                record.guessed or record.parts != parts[vm_id]
            ):
                inventory.put_observed(record._replace(parts=parts[vm_id], guessed=()))
        for vm_id in rebooked:
            host = self._host_of(vm_id)
            state.rebook(vm_id, found, host, why(host), now, "adopt")
        return Adopted([*rebooked, *(vm.id for vm in new)], [])

    def check_names(self, state: State) -> None:
        check_unfinished(state, self.described)

    def _completed(self, state: State, vm: VM) -> VM:
        """The known VM, if an operator gives only its size: a host's listing shows no more."""
        record = None if self.trust_books else state.inventory.vms.get(vm.id)
        return record.vm if record and vm == VM(vm.id, record.vm.resources) else vm

    def _host_of(self, vm: str) -> str:
        return (self.homes or {}).get(vm) or self.host or ""

    def _check_hosts(self, state: State) -> None:
        inventory = state.inventory
        if self.host is not None:
            inventory.book(self.host)
        a_vm_on = {host: vm for vm, host in (self.homes or {}).items()}
        if unknown := sorted(a_vm_on.keys() - inventory.hosts.keys()):
            named = some(f"{host!r} (of VM {a_vm_on[host]})" for host in unknown)
            raise NotFound(f"unknown host {named}; `add-hosts` comes first")
        if fenced := min(inventory.fenced & {self.host, *a_vm_on}, default=None):
            raise Conflict(
                f"{fenced} is fenced, so its VMs are started elsewhere; undrain it first"
            )

    def _parts(self, state: State) -> dict[str, Shape]:
        vms = {vm.id: vm for vm in self.described}
        found = {}
        for name, allocation in (self.allocations or {}).items():
            if name not in vms:
                raise InputError(f"allocations names {name}, which is not among the VMs")
            layout = state.inventory.hosts[host := self._host_of(name)].layout
            need = shape_of(vms[name].resources), vms[name].cells
            found[name] = parts = layout.given(need, allocation)
            whole = layout.choose(need, lambda _: 0, keep=parts)
            if whole != parts or _counts(allocation_of(parts)) != _counts(allocation):
                given = describe_allocation(allocation) or "nothing"
                raise InputError(
                    f"allocations.{name} is {given}, which does not suit that VM on {host}"
                )
        return found

    def _needs_adopting(self, state: State, record: VMRecord) -> bool:
        """Whether a known VM has no host yet. Raises `Conflict` if it is on another host."""
        host = self._host_of(record.vm.id)
        first = next(iter(state.chain(record.vm.id)), None)
        unsent = first is not None and first.state in UNSENT
        if record.state in HOSTLESS or (record.state is VMState.STARTING and unsent):
            return True
        # An inventory can show a VM on its target before its action's result comes in.
        arriving = first is not None and first.state in UNSETTLED and first.action.host == host
        if record.host != host and not arriving:
            why = f"VM {record.vm.id} is {record.state} on {record.host}, not on {host}"
            raise Conflict(f"{why}; `sync` corrects a known VM's host")
        return False

    def answer(self, state: State, adopted: Adopted) -> Answer:
        if adopted.in_flight:
            return not_done(
                "nothing is adopted while an action is in flight: "
                f"wait for the result of {some(map(str, adopted.in_flight))}, or `resolve` it"
            )
        hosts = some(dict.fromkeys(map(self._host_of, adopted.vms))) or self.host
        how = "adopted as off" if self.power == "off" else "adopted"
        message = f"{how} on {hosts}: {some(adopted.vms)}"
        return _report(message, self.described, breaches(state, adopted.vms))


@attrs.frozen
class KnownVMsCommand(ConsoleCommand[R]):
    """A command on VMs by their IDs. It skips unknown IDs."""

    vms: tuple[str, ...] = attrs.field(converter=vm_ids)

    def check_names(self, state: State) -> None:
        if unknown := _unknown_vms(state, self.vms):
            raise NotFound(unknown)


@attrs.frozen
class Release(KnownVMsCommand[list[str]]):
    """Have VMs terminated, or forgotten if nothing was sent. A deploy in flight is aborted."""

    kind = "release"

    def run(self, state: State, now: float) -> list[str]:
        driver = state.settings.driver
        if Operation.TERMINATE not in driver.operations:
            for vm_id in filter(functools.partial(was_sent, state), self.vms):
                driver.require(Operation.TERMINATE, f"VM {vm_id} cannot be released")
        return [vm_id for vm_id in self.vms if release(state, vm_id, "release", now)]

    def harm(self, state: State) -> str:
        known = state.inventory.vms
        alive = [vm for vm in self.vms if vm in known and not known[vm].released]
        # A VM that has lost its host still has its disks, and only its record tells of them.
        hostless = (
            vm for vm in alive if known[vm].started_at is not None and not was_sent(state, vm)
        )
        return sentence(
            harm_of(Operation.TERMINATE, (vm for vm in alive if was_sent(state, vm))),
            clause(
                hostless,
                "has run before, and is forgotten for good",
                "have run before, and are forgotten for good",
            ),
        )

    def answer(self, state: State, released: list[str]) -> Answer:
        return done(f"released {some(self.vms)}")


@attrs.frozen
class Withdraw(Command[list[str]]):
    """Release only those of the VMs that have no host, and no action that was sent."""

    vms: tuple[str, ...] = attrs.field(converter=vm_ids)

    def run(self, state: State, now: float) -> list[str]:
        return Release(vm for vm in self.vms if not was_sent(state, vm)).run(state, now)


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
            state.redescribe(record._replace(facts=facts, facts_at=as_of), "facts")
            changed.append(vm_id)
    return changed


def _report(message: str, read: Iterable[VM], warning: str = "") -> Answer:
    in_all = totals({vm.id: vm for vm in read}, "VM")
    return done("\n".join(filter(None, [message, in_all, warning])))


def _unknown_vms(state: State, vms: Iterable[str]) -> str:
    """The error message for those of the IDs that name no VM. Empty if all are known."""
    inventory = state.inventory
    return some(inventory.unknown_vm(vm) for vm in vms if vm not in inventory.vms)


def _counts(allocation: Allocation) -> dict[str, int]:
    return {key: len(numbers) for key, numbers in allocation.items()}
