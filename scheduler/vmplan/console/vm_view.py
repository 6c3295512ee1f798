"""VMs as a table, and one VM in detail. Neither shows a VM's data."""

import functools
from collections.abc import Iterable, Iterator

from rich.text import Text

from vmplan.cluster.parts import allocation_of, describe_allocation
from vmplan.cluster.record import VMRecord, VMState
from vmplan.cluster.resources import describe
from vmplan.cluster.rules.wording import rules_of
from vmplan.cluster.vm import VM
from vmplan.console.layout import Row, table
from vmplan.console.styles import VM_STYLES
from vmplan.plan.action import verb
from vmplan.state.queries.explain import explain
from vmplan.state.queries.failures import failure_of
from vmplan.state.state import State
from vmplan.values import some, span

_HEADS = "vm", "state", "for", "host", "size", "application", "rules", "note"
"""The heads of the cells of `_vm_row`."""
_HOSTS_NAMED = 10
_RULES_WIDTH = 36
_size = functools.lru_cache(maxsize=1024)(describe)


def vm_table(state: State, records: Iterable[VMRecord], now: float) -> list[Row]:
    """A line for each VM. A column that is empty for all of them has no head, so it is left out."""
    rows = [_vm_row(state, record, now) for record in records]
    heads = (head if any(row[i] for row in rows) else "" for i, head in enumerate(_HEADS))
    return table(heads, rows)


def _vm_row(state: State, record: VMRecord, now: float) -> Row:
    """A VM's row. It leaves out why the VM waits, which is too costly to find for every VM."""
    vm = record.vm
    return (
        Text(vm.id, "bold"),
        Text(record.state, VM_STYLES[record.state]),
        span(now - record.since),
        record.host or "-",
        _size(record.shape),
        vm.application or "",
        vm_rules(vm),
        vm_note(state, record),
    )


def vm_summary(state: State, vm_id: str, now: float) -> Iterator[Text]:
    """One VM in detail, or only its explanation if it is gone. Raises `NotFound` if unknown."""
    found = explain(state, vm_id, now)
    if (record := state.inventory.vms.get(vm_id)) is None:
        yield Text.assemble((vm_id, "bold"), f": {found.summary}")
        yield from (Text(f"  {cause}") for cause in found.causes)
        return
    yield Text.assemble(
        (vm_id, "bold"),
        " is ",
        (record.state, VM_STYLES[record.state]),
        f" on {record.host}" if record.host else "",
        f", for {span(now - record.since)}",
    )
    for label, text in _properties(record):
        if text:
            yield Text.assemble((f"{label}: ", "dim"), text)
    lines = [found.summary, *found.causes]
    if found.summary == f"{record.state} on {record.host}":
        del lines[0]
    for index, line in enumerate(lines):
        yield Text.assemble(("     " if index else "now: ", "dim"), line)


def _properties(record: VMRecord) -> Iterator[tuple[str, str]]:
    vm, facts = record.vm, record.facts
    yield "size", describe(record.shape)
    yield "priority", str(vm.priority)
    yield "image", vm.image or ""
    yield "application", vm.application or ""
    yield "task group", vm.task_group or ""
    yield "deadline", f"{span(vm.deadline)} from its request" if vm.deadline else ""
    yield "ttl", f"{span(vm.ttl)} from its first start" if vm.ttl else ""
    yield "if it is lost", vm.on_lost or ""
    for rule in rules_of(vm, _HOSTS_NAMED).values() or ["none"]:
        yield "rule", rule
    if facts is not None:
        if facts.hosts is not None:
            hosts = f"only to {some(facts.hosts, _HOSTS_NAMED)}" if facts.hosts else "to no host"
            yield "back end", f"it can go {hosts}" + (f": {facts.reason}" if facts.reason else "")
        yield "back end", facts.immovable and f"it cannot be migrated: {facts.immovable}"
        yield "back end", "" if facts.rebalance else "rebalancing leaves it alone"
    yield "allocation", describe_allocation(allocation_of(record.parts)) if record.host else ""


def vm_rules(vm: VM) -> str:
    """A VM's rules, truncated so that they never push the notes off the screen."""
    text = "; ".join(rules_of(vm).values())
    return text if len(text) <= _RULES_WIDTH else text[: _RULES_WIDTH - 3] + "..."


def vm_note(state: State, record: VMRecord) -> str:
    """What is happening to a VM, or what is wrong with it."""
    if record.host and (lost := state.inventory.hosts[record.host].status.out_of_reach):
        return f"{record.host} is {lost}"
    if chain := state.ledger.chains.get(record.vm.id):
        first = state.ledger.records[chain[0]]
        target = f" to {first.action.host}" if first.action.source else ""
        return f"#{first.action.id} {verb(first.action)}{target}: {first.state}"
    if record.released:
        return "released"
    if record.state is VMState.PAUSED:
        return record.why_paused
    if failure := failure_of(state, record.vm.id):
        return f"{verb(failure.action)} failed: {failure.detail}"
    if record.breach:
        return f"breaks a rule: {record.breach}"
    return "" if record.state is VMState.RUNNING else record.detail
