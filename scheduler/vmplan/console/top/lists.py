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
from vmplan.console.top.tables import CellType, Column, Entry, entry
from vmplan.console.vm_view import vm_note, vm_rules
from vmplan.plan.action import subject
from vmplan.plan.slots import Scope
from vmplan.plan.states import FINAL, UNSENT, ActionRecord
from vmplan.state.queries.events import Event
from vmplan.state.queries.tenancy import Usage
from vmplan.state.state import State
from vmplan.tenants.queues import ancestry

ACTIONS = (
    Column("id", CellType.NAME),
    Column("plan", CellType.NUMBER, 2),
    Column("operation", CellType.TEXT),
    Column("vm/image", CellType.NAME),
    Column("host", CellType.NAME),
    Column("cause", CellType.TEXT, 1),
    Column("state", CellType.STATE),
    Column("for", CellType.AGE),
    Column("why", CellType.TEXT),
)
QUEUES = (
    Column("queue", CellType.NAME),
    Column("apps", CellType.NUMBER),
    Column("of maximum", CellType.SHARE),
    Column("guarantee", CellType.TEXT, 2),
    Column("maximum", CellType.TEXT, 3),
    Column("pending", CellType.TEXT, 1),
    Column("assumed", CellType.TEXT),
)
EVENTS = (
    Column("time", CellType.CLOCK),
    Column("kind", CellType.TEXT, 1),
    Column("of", CellType.NAME),
    Column("state", CellType.STATE),
    Column("what", CellType.TEXT),
)


def host_columns(resources: Sequence[str]) -> list[Column]:
    return [
        Column("host", CellType.NAME),
        Column("cluster", CellType.NAME, 2),
        Column("state", CellType.STATE),
        Column("VMs", CellType.NUMBER),
        *(
            Column(name, CellType.SHARE, 0 if name in ("cpu", "memory") else 1)
            for name in resources
        ),
        Column("slots", CellType.TEXT, 1),
        Column("queued", CellType.NUMBER, 3),
        Column("labels", CellType.TEXT, 4),
        Column("note", CellType.TEXT),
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
        Column("vm", CellType.NAME),
        Column("state", CellType.STATE),
        Column("for", CellType.AGE),
        Column("host", CellType.NAME),
        *(
            Column(name, CellType.MEMORY if name == "memory" else CellType.NUMBER, 1)
            for name in resources
        ),
        Column("application", CellType.NAME, 2),
        Column("image", CellType.NAME, 3),
        Column("rules", CellType.TEXT, 4),
        Column("note", CellType.TEXT),
    ]


def vm_entry(state: State, record: VMRecord, resources: Sequence[str], why: str = "") -> Entry:
    """A VM's row. `why` is the reason why it waits, if that is known."""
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
    """An action's row. Given `now`, it also says why the action is still open."""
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
    # First those in flight and then the unsent, oldest first. Then the ended, newest first.
    if ended:
        sort_key = 2, -record.changed_at, -action.id
    else:
        sort_key = 1 if record.state in UNSENT else 0, action.id, 0
    return entry(cells, action_subject(state, record), sort_key)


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
