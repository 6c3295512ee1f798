"""The columns and the rows of each list."""

from collections.abc import Sequence

from vmplan.cluster.host import HostBook, condition
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import SCALE, describe, shape_of
from vmplan.console.action_view import why_open
from vmplan.console.event_view import event_cells
from vmplan.console.host_view import host_note, load
from vmplan.console.names import natural
from vmplan.console.sections import Subject, subject_of
from vmplan.console.top.tables import Column, Entry, Kind, entry
from vmplan.console.vm_view import vm_note, vm_rules
from vmplan.plan.action import subject
from vmplan.plan.slots import Scope
from vmplan.plan.states import FINAL, UNSENT, ActionRecord
from vmplan.state.queries.events import Event
from vmplan.state.queries.tenancy import Usage
from vmplan.state.state import State
from vmplan.tenants.queues import ancestry

ACTIONS = (
    Column("id", Kind.NAME),
    Column("plan", Kind.NUMBER, 2),
    Column("operation", Kind.TEXT),
    Column("vm/image", Kind.NAME),
    Column("host", Kind.NAME),
    Column("cause", Kind.TEXT, 1),
    Column("state", Kind.STATE),
    Column("for", Kind.AGE),
    Column("why", Kind.TEXT),
)
QUEUES = (
    Column("queue", Kind.NAME),
    Column("apps", Kind.NUMBER),
    Column("of maximum", Kind.SHARE),
    Column("guarantee", Kind.TEXT, 2),
    Column("maximum", Kind.TEXT, 3),
    Column("pending", Kind.TEXT, 1),
    Column("assumed", Kind.TEXT),
)
EVENTS = (
    Column("time", Kind.CLOCK),
    Column("kind", Kind.TEXT, 1),
    Column("of", Kind.NAME),
    Column("state", Kind.STATE),
    Column("what", Kind.TEXT),
)


def host_columns(resources: Sequence[str]) -> list[Column]:
    return [
        Column("host", Kind.NAME),
        Column("cluster", Kind.NAME, 2),
        Column("state", Kind.STATE),
        Column("VMs", Kind.NUMBER),
        *(Column(name, Kind.SHARE, 0 if name in ("cpu", "memory") else 1) for name in resources),
        Column("slots", Kind.TEXT, 1),
        Column("queued", Kind.NUMBER, 3),
        Column("labels", Kind.TEXT, 4),
        Column("note", Kind.TEXT),
    ]


def host_entry(state: State, book: HostBook, resources: Sequence[str]) -> Entry:
    host, cap = book.host, state.ledger.caps.get(Scope.HOST, book.host.id)
    cells = (
        host.id,
        host.cluster,
        condition(book),
        book.vms,
        *(load(book, name) for name in resources),
        f"{len(cap.holders)}/{cap.limit:g}".removesuffix("/inf"),
        cap.wanted or None,
        ", ".join(f"{key}={value}" for key, value in host.labels.items()),
        host_note(state, book),
    )
    return entry(cells, Subject(host=host.id, cluster=host.cluster), natural(host.id))


def vm_columns(resources: Sequence[str]) -> list[Column]:
    return [
        Column("vm", Kind.NAME),
        Column("state", Kind.STATE),
        Column("for", Kind.AGE),
        Column("host", Kind.NAME),
        *(Column(name, Kind.MEMORY if name == "memory" else Kind.NUMBER, 1) for name in resources),
        Column("application", Kind.NAME, 2),
        Column("image", Kind.NAME, 3),
        Column("rules", Kind.TEXT, 4),
        Column("note", Kind.TEXT),
    ]


def vm_entry(state: State, record: VMRecord, resources: Sequence[str], why: str = "") -> Entry:
    """`why` is the reason for which it waits, if that was worked out."""
    vm, size = record.vm, dict(record.shape)
    cells = (
        vm.id,
        str(record.state),
        record.since,
        record.host or "",
        *(size[name] / SCALE if name in size else None for name in resources),
        vm.application or "",
        vm.image or "",
        vm_rules(vm),
        why or vm_note(state, record),
    )
    return entry(cells, vm_subject(state, vm.id), natural(vm.id))


def vm_subject(state: State, vm: str) -> Subject:
    if chain := state.ledger.chains.get(vm):
        return action_subject(state, state.ledger.records[chain[0]])
    return Subject(vm)


def action_subject(state: State, record: ActionRecord) -> Subject:
    found = subject_of(record.action, is_open=record.state not in FINAL)
    proposed = record.state in UNSENT and not state.ledger.plans.records[record.plan].approved
    return found._replace(plan=record.plan) if proposed else found


def action_entry(state: State, record: ActionRecord, now: float | None = None) -> Entry:
    """With `now`, it is worked out why the action is still open. The open ones come first."""
    action, ended = record.action, record.state in FINAL
    cells = (
        f"#{action.id}",
        record.plan,
        str(action.operation),
        subject(action),
        f"{action.source} -> {action.host}" if action.source else action.host,
        str(action.cause or ""),
        str(record.state),
        record.changed_at,
        record.detail if ended or now is None else why_open(state, record, now),
    )
    place = (2, -record.changed_at, -action.id) if ended else (record.state in UNSENT, action.id, 0)
    return entry(cells, action_subject(state, record), place)


def queue_entry(queue: Usage) -> Entry:
    shares = (queue.assumed.get(name, 0) / most for name, most in queue.maximum.items() if most)
    amounts = queue.guarantee, queue.maximum, queue.pending, queue.assumed
    cells = (
        queue.name,
        queue.applications,
        max(shares, default=None),
        *(describe(shape_of(each)) if any(each.values()) else "" for each in amounts),
    )
    return entry(cells, Subject(queue=queue.name), ancestry(queue.name)[::-1])


def event_entry(event: Event) -> Entry:
    about = Subject(event.vm, None if event.vm else event.host)
    return entry((event.time, *event_cells(event)), about, -event.seq)
