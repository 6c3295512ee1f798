"""Records as rows, and back. A record that is written and read again is equal to the original."""

import contextlib
import functools
import json
import sys
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import attrs

from vmplan import values
from vmplan.cluster.facts import Facts, booked_size
from vmplan.cluster.host import Host, HostBook
from vmplan.cluster.host_status import HostStatus, Stray
from vmplan.cluster.record import VMRecord, VMState
from vmplan.cluster.resources import shape_of
from vmplan.cluster.vm import VM, options_of
from vmplan.errors import InputError
from vmplan.plan.action import Action, Cause
from vmplan.plan.plans import PlanRecord
from vmplan.plan.states import ActionRecord, ActionState, Claim, record_of
from vmplan.state.persistence.codec import decode
from vmplan.state.persistence.tables import Row
from vmplan.tenants.application import Application, ApplicationState
from vmplan.tenants.queues import Queue, Quota, Tree
from vmplan.tenants.record import ApplicationRecord, Placeholder

dump = json.JSONEncoder(separators=(",", ":"), default=attrs.asdict).encode


def shown_fields(value: Any) -> dict[str, Any]:
    """An attrs object as plain data for output, without the fields that its repr hides."""
    return attrs.asdict(value, filter=lambda field, _: bool(field.repr), value_serializer=_shown)


def _shown(_: object, field: "attrs.Attribute[Any] | None", cell: object) -> object:
    """The `vm` of a prefetch is shown as null, like any other name that is missing."""
    return None if field is not None and field.name == "vm" and cell == "" else cell


_STATES = {state.value: state for state in ActionState}
_VM_STATES = {state.value: state for state in VMState}
_CAUSES: dict[str | None, Cause | None] = {None: None, **{cause.value: cause for cause in Cause}}
_CAUSE_NAMES = {cause: name for name, cause in _CAUSES.items()}
_VM_DATA = list(attrs.fields_dict(VM)).index("data")
_PROGRESS = (
    *("detail", "deadline", "group", "tracked", "whole", "started", "removed"),
    *("gang_until", "replaced", "timed_out", "regrouped"),
    *("reserved_limit", "reserved_until", "reserved_lack", "lapses"),
)
"""The fields of an `ApplicationRecord` that are stored together, as one JSON object."""
_trusted_host = values.unchecked(Host)
_trusted_vm = values.unchecked(VM)


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Report any row that cannot be decoded as damage to the database."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"it is damaged: {error!r}") from error


# A cloud has few kinds of VM, and each needs checking only once.
@functools.lru_cache(maxsize=1024)
def _vm_template(resources: str, priority: int, cluster: str | None, options: str | None) -> Any:
    """A VM's shape, its fields in order, and the indexes of those that are dictionaries."""
    fields = {"resources": json.loads(resources), "priority": priority, "cluster": cluster}
    vm = decode({"id": "of a row", **fields, **json.loads(options or "{}")}, VM)
    cells = list(attrs.astuple(vm, recurse=False))
    return shape_of(vm.resources), cells, [i for i, cell in enumerate(cells) if type(cell) is dict]


@functools.lru_cache(maxsize=1024)
def _dump_claim(claim: Claim) -> str:
    return dump(dict(claim))


@functools.lru_cache(maxsize=1024, typed=True)  # Typed, or 2 would be stored as 2.0.
def _dump_amounts(**amounts: float) -> str:
    return dump(amounts)


def _action_cells(record: ActionRecord) -> Row:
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
        record.detail and values.printable(record.detail),
    )


def open_action_row(keepers: Container[int], record: ActionRecord) -> Row:
    action = record.action
    keeps, cause = int(action.id in keepers), _CAUSE_NAMES[action.cause]
    data = "" if action.data is None else dump(action.data)
    claim = _dump_claim(record.claim) if record.claim else ""
    image, aborting = action.image or "", 1 if record.aborting else 0
    return *_action_cells(record), keeps, data, cause, claim, image, aborting, record.progress


def history_row(entry: int, record: ActionRecord) -> Row:
    action, aborting = record.action, 1 if record.aborting else 0
    return entry, *_action_cells(record), _CAUSE_NAMES[action.cause], action.image or "", aborting


def history_record(row: Row) -> ActionRecord:
    return _action_record(row[1:], *row[-3:])


def open_action_record(row: Row) -> tuple[ActionRecord, bool]:
    """An action that is not settled, and whether its hosts keep their slots for it."""
    keeps, data, cause, claim, image, aborting, progress = row[-7:]
    rest = _load_data(data), _load_claim(claim), progress
    return _action_record(row, cause, image, aborting, *rest), bool(keeps)


@functools.lru_cache(maxsize=1024)
def _load_claim(text: str) -> Claim:
    return tuple((name, int(units)) for name, units in json.loads(text or "{}").items())


def _dump_data(data: object) -> str | None:
    return None if data is None else dump(data)


def _load_data(text: str | None) -> Any:
    return json.loads(text) if text else None


def _action_record(
    row: Row,
    cause: str | None,
    image: str,
    aborting: int,
    data: object = None,
    claim: Claim = (),
    progress: str = "",
) -> ActionRecord:
    action_id, plan, operation, vm, host, source, cluster, priority, name, follows = row[:10]
    state, submitted_at, changed_at, sent_at, sends, deadline, detail = row[10:17]
    action = Action(
        operation,
        vm,
        host,
        source=source,
        cluster=cluster,
        priority=priority,
        name=name,
        after=json.loads(follows) if follows else (),
        id=action_id,
        cause=_CAUSES[cause],
        data=data,
        image=image or None,
    )
    times = submitted_at, changed_at, sent_at
    rest = sends, deadline, detail, "host", claim, bool(aborting), progress
    return record_of(action, plan, _STATES[state], *times, *rest)


def history_records(entries: Iterable[Row]) -> list[ActionRecord]:
    with reading():
        return [history_record(row) for row in entries]


def plan_row(plan: PlanRecord) -> Row:
    tally = dump({state: count for state, count in plan.tally.items() if count})
    times = plan.created_at, plan.expires_at, plan.ended_at
    return plan.id, plan.optimizes, *times, tally, plan.approved_at


def plan_record(row: Row) -> PlanRecord:
    plan_id, optimizes, created_at, expires_at, ended_at, tally, approved_at = row
    return PlanRecord(
        id=plan_id,
        optimizes=optimizes,
        created_at=created_at,
        expires_at=expires_at,
        approved_at=approved_at,
        ended_at=ended_at,
        tally=Counter({_STATES[state]: count for state, count in json.loads(tally).items()}),
    )


def host_row(book: HostBook) -> Row:
    host, usual = book.host, HostStatus._field_defaults
    status = {key: v for key, v in book.status._asdict().items() if v != usual[key]}
    parts = host.resources, host.overcommit, host.labels, host.occupied, host.images, status
    hardware = host.cells, host.devices
    return host.id, host.cluster, *map(dump, parts), host.max_images, *map(dump, hardware)


def host_record(row: Row) -> tuple[Host, dict[str, Any]]:
    """A host, and the fields of its status that are not at their default."""
    host_id, cluster, *texts, status_text, max_images, cells, devices = row
    status = {} if status_text == "{}" else json.loads(status_text)
    for name in status.keys() & ("fetched", "evicted", "unseen"):
        status[name] = tuple(status[name])
    if "strays" in status:
        status["strays"] = tuple(Stray(*_with_shapes(cells)) for cells in status["strays"])
    # Callers can reach a host's dictionaries, so each host gets its own.
    template = _host_template(cluster, max_images, *texts, cells, devices)
    fields = [cell.copy() if type(cell) is dict else cell for cell in template]
    if cells != "[]":
        fields = list(map(values.private, template))
    return _trusted_host(values.name(host_id, "a host's id"), *fields), status


@functools.lru_cache(maxsize=1024)
def _host_template(cluster: str, max_images: int | None, *texts: str) -> Any:
    """The checked fields of a host, except its ID."""
    keys = "resources", "overcommit", "labels", "occupied", "images", "cells", "devices"
    fields = dict(zip(keys, map(json.loads, texts), strict=True))
    host = Host("of a row", cluster=cluster, max_images=max_images, **fields)
    return attrs.astuple(host, recurse=False)[1:]


def vm_row(record: VMRecord) -> Row:
    vm = record.vm
    return (
        vm.id,
        _dump_amounts(**vm.resources),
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
        record.detail and values.printable(record.detail),
        record.veto and values.printable(record.veto),
        dump(options) if (options := options_of(vm)) else None,
        "preempt" if record.evicting else "restart" if record.restarting else "",
        record.reserved,
        record.reserved_until,
        record.lapses,
        record.moved_at,
        record.breach and values.printable(record.breach),
        int(record.preempted),
        record.last_cluster,
        record.seen_at,
        record.missing_at,
        record.refused_at,
        record.changed_at,
        record.reason,
        record.started_at,
        record.release_reason,
        dump(record.resizing) if record.resizing else "",
        int(record.resized),
        record.reserved_limit,
        record.reserved_lack,
        _dump_claim(record.parts) if record.parts else "",
        dump(record.guessed) if record.guessed else "",
        record.retried_at,
        record.why_paused and values.printable(record.why_paused),
        dump(record.dismissed) if record.dismissed else "",
    )


def vm_data_row(record: VMRecord) -> Row | None:
    """None for a VM that has neither data nor facts."""
    if record.vm.data is None and record.facts is None:
        return None
    return record.vm.id, _dump_data(record.vm.data), _dump_data(record.facts), record.facts_at


def vm_record(row: Row, data_row: Row | None = None) -> VMRecord:
    (
        vm_id, resources, priority, cluster, state, host, requested_at, order, released,
        failures, failed_on, retry_at, detail, veto, options, errand,
        reserved, reserved_until, lapses, moved_at, breach, preempted, last_cluster, seen_at,
        missing_at, refused_at, changed_at, reason, started_at, release_reason, resizing,
        resized, reserved_limit, reserved_lack, parts, guessed, retried_at, why_paused, dismissed,
    ) = row  # fmt: skip
    shape, template, dictionaries = _vm_template(resources, priority, cluster, options)
    vm_id = values.name(vm_id, "a VM's id")
    data, facts, facts_at = None, None, 0
    if data_row is not None:
        data, facts_at = _load_data(data_row[1]), data_row[3]
        facts = None if data_row[2] is None else Facts(**json.loads(data_row[2]))
    cells = template.copy()
    cells[0], cells[_VM_DATA] = vm_id, data
    for index in dictionaries:  # Callers can reach these, so each VM gets its own.
        cells[index] = cells[index].copy()
    vm = _trusted_vm(*cells)
    if started_at is None and state in ("running", "off"):  # Format 1 did not store it.
        started_at = requested_at
    return VMRecord(
        vm,
        shape if facts is None else booked_size(vm, facts),
        _VM_STATES[state],
        host,
        requested_at,
        order,
        bool(released),
        errand == "preempt",
        failures,
        tuple(json.loads(failed_on)) if failed_on else (),
        retry_at,
        detail and values.printable(detail),
        veto and values.printable(veto),
        reserved,
        reserved_until,
        lapses,
        moved_at,
        breach and values.printable(breach),
        bool(preempted),
        last_cluster,
        seen_at,
        facts,
        facts_at,
        missing_at,
        refused_at,
        changed_at,
        sys.intern(reason),
        started_at,
        sys.intern(release_reason),
        json.loads(resizing) if resizing else None,
        bool(resized),
        errand == "restart",
        reserved_limit,
        reserved_lack,
        _load_claim(parts) if parts else (),
        tuple(json.loads(guessed)) if guessed else (),
        retried_at,
        why_paused and values.printable(why_paused),
        tuple(json.loads(dismissed)) if dismissed else (),
    )


def tree_data(tree: Tree) -> Any:
    return json.loads(dump({"queues": tree.given, "quotas": tree.quotas}))


def queue_tree(stored: Mapping[str, Any]) -> Tree:
    queues = [decode(queue, Queue) for queue in stored["queues"]]
    return Tree(queues, [decode(quota, Quota) for quota in stored["quotas"]])


def application_row(app: ApplicationRecord) -> Row:
    return (
        app.application.id,
        dump(app.application),
        app.order,
        app.added_at,
        str(app.state),
        dump({name: getattr(app, name) for name in _PROGRESS}),
        dump(list(app.placeholders.items())),
    )


def application_record(row: Row) -> ApplicationRecord:
    _, description, order, added_at, state, progress, placeholders = row
    return ApplicationRecord(
        application=decode(json.loads(description), Application),
        order=order,
        added_at=added_at,
        state=ApplicationState(state),
        placeholders={
            index: Placeholder(*_with_shapes(cells)) for index, cells in json.loads(placeholders)
        },
        **json.loads(progress),
    )


def _with_shapes(cells: list[Any]) -> list[Any]:
    """Turn the shapes among some cells, which JSON made into lists, back into tuples."""
    return [tuple(map(tuple, cell)) if isinstance(cell, list) else cell for cell in cells]
