"""The applier's other half: a planner's decisions that change the books, and start no action."""

import operator
from typing import Any, assert_never

from vmplan.cluster.record import VMRecord
from vmplan.cluster.wakeups import Wake
from vmplan.planners.placement.reservations import duration
from vmplan.planners.proposal import (
    Blocked,
    Breach,
    GangHosts,
    GaveUp,
    Note,
    Revisit,
    Unmoved,
    Unplaced,
)
from vmplan.state.state import State

PREEMPTION_PAUSE = 15.0
"""Seconds between two cycles that search for victims in vain."""

_planned_on = operator.attrgetter("vm", "state", "host", "facts", "twin")


def apply_note(state: State, note: Note, now: float) -> None:
    wakeups = state.wakeups
    match note:
        case Unplaced():
            _unplaced(state, note, now)
        case Unmoved(record, why):
            _amend(state, record, veto=why)
        case Breach(record, rule):
            _amend(state, record, breach=rule)
        case GangHosts():
            _place_gang(state, note)
        case Blocked(vms, blockage):
            # As a safety net, no VM stays blocked for longer than the retry time.
            until = min(blockage.until, wakeups.began_at + wakeups.window.retry)
            state.inventory.backlog.block(vms, blockage._replace(until=until))
        case GaveUp.MOVES:
            wakeups.search_at = now + wakeups.window.retry
        case GaveUp.VICTIMS:
            wakeups.preempt_at = now + PREEMPTION_PAUSE
            wakeups.cycle_by(wakeups.preempt_at)
        case Revisit(time):
            wakeups.cycle_by(time)
        case _:
            assert_never(note)


def current(state: State, seen: VMRecord) -> VMRecord | None:
    """A VM's live record, unless it has changed in a way that would matter to the planner."""
    record = state.inventory.vms.get(seen.vm.id)
    if record is None or record is seen:
        return record
    same = _planned_on(record) == _planned_on(seen) and record.retry_at <= seen.retry_at
    return record if same else None


def _amend(state: State, seen: VMRecord, **changes: Any) -> bool:
    """Change fields of a VM's record, unless the planner's copy of that record is out of date."""
    if (record := current(state, seen)) is None:
        state.wakeups.wake(Wake.STALE)
        return False
    if (amended := record._replace(**changes)) != record:
        state.inventory.put(amended)
    return True


def _unplaced(state: State, note: Unplaced, now: float) -> None:
    seen, hosts = note.record, state.inventory.hosts
    if note.reserved and (note.reserved not in hosts or hosts[note.reserved].status.unschedulable):
        return
    changes = {"veto": note.veto, "reserved": note.reserved, "reserved_until": note.reserved_until}
    if not note.lapsed:
        _amend(state, seen, **changes)
    elif _amend(state, seen, lapses=seen.lapses + 1, **changes) and seen.reserved in hosts:
        until = now + duration(state.settings.tuning, seen)
        state.inventory.set_status(seen.reserved, unreserved_until=until)


def _place_gang(state: State, note: GangHosts) -> None:
    tenants = state.tenants
    app = tenants.applications.get(note.application)
    if app is None or app.order != note.order:
        state.wakeups.wake(Wake.STALE)
        return
    for index, host in note.hosts.items():
        placeholder, book = app.placeholders.get(index), state.inventory.hosts.get(host)
        if placeholder is None or not placeholder.pending:
            state.wakeups.wake(Wake.STALE)
            continue
        size = app.size(placeholder.task_group)
        has_room = book is not None and not book.status.unschedulable and book.holds(size)
        if has_room and not app.why_over_limit(size):
            tenants.set_placeholder(app, index, placeholder._replace(host=host))
        else:
            state.wakeups.wake(Wake.STALE)
