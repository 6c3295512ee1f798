"""Events as rows, and back.

Every action has three events or more, so they must be cheap to store. One row, a *page*, holds the
events of one commit, or a part of them. Each is a JSON list: its kind, state and reason, and then
the cells of its kind. Live events are read from the same pages, so they equal the replayed ones.
"""

import functools
import json
from collections.abc import Iterable
from typing import Any

from vmplan.cluster.host_status import HostState
from vmplan.cluster.record import VMState
from vmplan.cluster.resources import amounts_of
from vmplan.errors import InputError
from vmplan.plan.action import DEFAULT_CLUSTER, Action, Cause
from vmplan.plan.plans import PlanState
from vmplan.plan.states import ActionRecord, ActionState
from vmplan.state.persistence.rows import reading
from vmplan.state.persistence.tables import Row
from vmplan.state.queries.events import Event, EventKind, Journal
from vmplan.tenants.application import ApplicationState

PAGE_SIZE = 250
"""The most events in one row."""

_USUAL = DEFAULT_CLUSTER, None, (), 0, None, None, ""
"""The default last cells of an action's event. They are left out when all are at the default."""
_dump = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Page:
    """A row of the events table. It is decoded once, when the first reader comes to it."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.last: int = row[0]
        self.first: int = row[1]

    @functools.cached_property
    def events(self) -> list[Event]:
        _, _, time, text = self.row
        with reading():
            numbers = range(self.first, self.last + 1)
            return [
                _event(seq, time, *cells)
                for seq, cells in zip(numbers, json.loads(text), strict=True)
            ]

    def mentions(self, words: Iterable[str]) -> bool:
        """Whether some event may have one of the words as its state or reason. It decodes none."""
        return any(f'"{word}"' in self.row[3] for word in words)


def check_pages(rows: Iterable[Row]) -> None:
    """Raise `InputError` unless the events can all be read, and have no gap."""
    last = None
    for page in map(Page, rows):
        if not page.events or last not in (None, page.first - 1):
            raise InputError(f"it is damaged: events before number {page.first} are lost")
        last = page.last


def pages_of(journal: Journal, after: int) -> list[Page]:
    """A batch's events, numbered from `after + 1`."""
    events: list[Row] = [
        ("host", c.state, c.reason, c.host, c.change, c.detail, c.vm) for c in journal.hosts
    ]
    events += map(_action_cells, journal.actions)
    events += (
        ("vm", r.state, r.reason, r.vm.id, r.host, r.shape, r.vm.application, r.remark)
        for r in journal.vms
    )
    events += (("plan", new, _plan_reason(old, new), plan) for plan, old, new in journal.plans)
    events += (
        ("application", c.state, c.reason, c.application, c.detail) for c in journal.applications
    )
    events += (("drain", c.state, c.reason, c.host, c.detail) for c in journal.drains)
    pages = []
    for start in range(0, len(events), PAGE_SIZE):
        part, before = events[start : start + PAGE_SIZE], after + start
        pages.append(Page((before + len(part), before + 1, journal.time, _dump(part))))
    return pages


def _action_cells(record: ActionRecord) -> Row:
    a = record.action
    cells = "action", record.state, a.cause, a.id, record.plan, a.operation, a.vm, a.host
    rare = record.detail or a.source or a.after or a.priority or a.name or a.image
    if rare or a.cluster != DEFAULT_CLUSTER:
        return *cells, a.cluster, a.source, a.after, a.priority, a.name, a.image, record.detail
    return cells


def _plan_reason(old: PlanState | None, new: PlanState) -> str:
    if new is PlanState.APPLYING and old is PlanState.PROPOSED:
        return "approved"
    if new in (PlanState.APPLYING, PlanState.PROPOSED):
        return "opened"
    return "settled" if old is PlanState.TIMEOUT else "ended"


def _event(seq: int, time: float, kind: EventKind, state: Any, reason: str, *cells: Any) -> Event:
    fields: dict[str, Any]
    match kind:
        case "action":
            state, fields = ActionState(state), _action_fields(Cause(reason), *cells)
        case "vm":
            vm, host, shape, app, why = cells
            state, size = VMState(state), amounts_of(shape)
            fields = {"vm": vm, "host": host, "resources": size, "application": app, "detail": why}
        case "host":
            host, change, detail, vm = cells
            state = HostState(state)
            fields = {"host": host, "change": change, "detail": detail, "vm": vm}
        case "plan":
            state, fields = PlanState(state), {"plan": cells[0]}
        case "application":
            state, fields = ApplicationState(state), {"application": cells[0], "detail": cells[1]}
        case "drain":
            fields = {"host": cells[0], "detail": cells[1]}
        case _:
            raise ValueError(f"an event of the unknown kind {kind!r}")
    return Event(seq=seq, time=time, kind=kind, state=state, reason=reason, **fields)


def _action_fields(
    cause: Cause, action_id: int, plan: int, operation: str, vm: str, host: str, *rare: Any
) -> dict[str, Any]:
    cluster, source, after, priority, name, image, detail = rare or _USUAL
    action = Action(
        operation,
        vm,
        host,
        source=source,
        cluster=cluster,
        priority=priority,
        name=name,
        after=after,
        id=action_id,
        cause=cause,
        image=image,
    )
    return {"vm": vm or None, "host": host, "plan": plan, "action": action, "detail": detail}
