"""The applier's other half: it records those of a planner's decisions that start no action."""

import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, assert_never

from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape, total
from vmplan.cluster.rules.rule import Moment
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
from vmplan.planners.tenancy.gangs import placeholder_vm
from vmplan.state.state import State
from vmplan.tenants.record import ApplicationRecord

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
        case Blocked(vms, condition):
            state.inventory.backlog.block(vms, condition)
        case GaveUp.MOVES:
            wakeups.search_at = now + wakeups.window.retry
        case GaveUp.VICTIMS:
            wakeups.preempt_at = now + PREEMPTION_PAUSE
            wakeups.cycle_by(wakeups.preempt_at)
        case Revisit(time):
            wakeups.cycle_by(time)
        case _:
            assert_never(note)


def live_if_unchanged(state: State, seen: VMRecord) -> VMRecord | None:
    """A VM's live record, unless it has changed in a way that would matter to the planner."""
    record = state.inventory.vms.get(seen.vm.id)
    if record is None or record is seen:
        return record
    same = _planned_on(record) == _planned_on(seen) and record.retry_at <= seen.retry_at
    return record if same else None


def _amend(state: State, seen: VMRecord, **changes: Any) -> bool:
    """Change fields of a VM's record, unless the planner's copy of that record is out of date."""
    if (record := live_if_unchanged(state, seen)) is None:
        state.wakeups.wake(Wake.REFUSED)
        return False
    if (amended := record._replace(**changes)) != record:
        state.inventory.put(amended)
    return True


def _unplaced(state: State, note: Unplaced, now: float) -> None:
    seen, hosts = note.record, state.inventory.hosts
    if note.reserved and (note.reserved not in hosts or hosts[note.reserved].status.unschedulable):
        return  # The host's change has woken the scheduler.
    changes = {"veto": note.veto, "reserved": note.reserved, "reserved_until": note.reserved_until}
    if not note.lapsed:
        _amend(state, seen, **changes)
    elif _amend(state, seen, lapses=seen.lapses + 1, **changes) and seen.reserved in hosts:
        until = now + duration(state.settings.tuning, seen)
        state.inventory.set_status(seen.reserved, unreserved_until=until)


def _place_gang(state: State, note: GangHosts) -> None:
    """Book all the placeholders or none, so that no gang comes to hold a part by accident."""
    app = state.tenants.applications.get(note.application)
    if app is None or app.order != note.order or not _gang_still_fits(state, app, note.hosts):
        state.wakeups.wake(Wake.REFUSED)
        return
    for index, host in note.hosts.items():
        state.tenants.set_placeholder(app, index, app.placeholders[index]._replace(host=host))


def _gang_still_fits(state: State, app: ApplicationRecord, hosts: Mapping[int, str]) -> bool:
    inventory, tenants = state.inventory, state.tenants
    if not all(index in app.placeholders and app.placeholders[index].pending for index in hosts):
        return False
    if len(hosts) < app.wanted and not (app.whole or app.held):
        gangs = (tenants.applications[name] for name in tenants.gangs)
        if any(other.held and other.wanted and not other.whole for other in gangs):
            return False  # Only one gang at a time may hold a part of its room.
    rules, sizes = inventory.rules(), defaultdict[str, list[Shape]](list)
    records = {name: placeholder_vm(group) for name, group in app.task_groups.items()}
    for index, host in hosts.items():
        record = records[app.placeholders[index].task_group]
        if host not in inventory.hosts or rules.forbids(record, host, Moment.PLAN):
            return False
        sizes[host].append(record.shape)
    needs = {host: total(shapes) for host, shapes in sizes.items()}
    has_room = all(inventory.hosts[host].holds(need) for host, need in needs.items())
    return has_room and not app.why_over_limit(total(needs.values()))
