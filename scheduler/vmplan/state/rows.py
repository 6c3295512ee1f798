"""Records as rows, and back. What is written and read again is equal."""

import contextlib
import functools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from vmplan.cluster.host import Host
from vmplan.cluster.vm import VM, VMRecord, VMState
from vmplan.errors import InputError
from vmplan.plan.action import Action, Operation
from vmplan.plan.plans import PlanRecord
from vmplan.plan.states import ActionRecord, ActionState
from vmplan.state.tables import Row

dump = json.JSONEncoder(separators=(",", ":")).encode

_OPERATIONS = {operation.value: operation for operation in Operation}
_STATES = {state.value: state for state in ActionState}
_VM_STATES = {state.value: state for state in VMState}


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Tell of rows that make no sense as damage to the database."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"it is damaged: {error!r}") from error


# A cloud has few sizes of VM, and a VM copies the mapping that it is given.
@functools.lru_cache(maxsize=1024)
def _parse_resources(text: str) -> Any:
    return json.loads(text)


@functools.lru_cache(maxsize=1024)
def _dump_resources(items: tuple[tuple[str, float], ...]) -> str:
    return dump(dict(items))


def action_row(record: ActionRecord) -> Row:
    action = record.action
    return (
        action.id,
        record.plan,
        str(action.operation),
        action.vm,
        action.host,
        action.source,
        action.cluster,
        action.priority,
        action.name,
        dump(action.after) if action.after else None,
        str(record.state),
        record.submitted_at,
        record.changed_at,
        record.sent_at,
        record.sends,
        record.deadline,
        record.detail,
    )


def action_record(row: Row) -> ActionRecord:
    action_id, plan, operation, vm, host, source, cluster, priority, name, follows = row[:10]
    state, submitted_at, changed_at, sent_at, sends, deadline, detail = row[10:17]
    action = Action(
        _OPERATIONS[operation],
        vm,
        host,
        source=source,
        cluster=cluster,
        priority=priority,
        name=name,
        after=json.loads(follows) if follows else (),
        id=action_id,
    )
    return ActionRecord(
        action=action,
        plan=plan,
        state=_STATES[state],
        submitted_at=submitted_at,
        changed_at=changed_at,
        sent_at=sent_at,
        sends=sends,
        deadline=deadline,
        detail=detail,
    )


def history_records(entries: Iterable[Row]) -> list[ActionRecord]:
    with reading():
        return [action_record(row[1:]) for row in entries]


def plan_row(plan: PlanRecord) -> Row:
    tally = dump({state: count for state, count in plan.tally.items() if count})
    return plan.id, plan.optimizes, plan.created_at, plan.expires_at, plan.ended_at, tally


def plan_record(row: Row) -> PlanRecord:
    plan_id, optimizes, created_at, expires_at, ended_at, tally = row
    return PlanRecord(
        id=plan_id,
        optimizes=optimizes,
        created_at=created_at,
        expires_at=expires_at,
        ended_at=ended_at,
        tally=Counter({_STATES[state]: count for state, count in json.loads(tally).items()}),
    )


def host_row(host: Host) -> Row:
    return host.id, host.cluster, dump(host.resources), dump(host.overcommit), dump(host.labels)


def host_record(row: Row) -> Host:
    host_id, cluster, *texts = row
    resources, overcommit, labels = map(json.loads, texts)
    return Host(host_id, resources, cluster=cluster, overcommit=overcommit, labels=labels)


def vm_row(record: VMRecord) -> Row:
    vm = record.vm
    return (
        vm.id,
        _dump_resources(tuple(vm.resources.items())),
        vm.priority,
        vm.cluster,
        str(record.state),
        record.host,
        record.requested_at,
        record.order,
        int(record.released),
        record.failures,
        dump(record.failed_on) if record.failed_on else None,
        record.retry_at,
        record.detail,
        record.veto,
    )


def vm_record(row: Row) -> VMRecord:
    vm_id, resources, priority, cluster, state, host, requested_at, order = row[:8]
    released, failures, failed_on, retry_at, detail, veto = row[8:]
    return VMRecord(
        vm=VM(vm_id, _parse_resources(resources), priority=priority, cluster=cluster),
        state=_VM_STATES[state],
        host=host,
        requested_at=requested_at,
        order=order,
        released=bool(released),
        failures=failures,
        failed_on=tuple(json.loads(failed_on)) if failed_on else (),
        retry_at=retry_at,
        detail=detail,
        veto=veto,
    )
