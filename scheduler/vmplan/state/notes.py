"""The applier's other half: it records those of a planner's decisions that start no action."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import assert_never

from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import excess, total
from vmplan.cluster.rules.rule import Moment
from vmplan.cluster.wakeups import Wake
from vmplan.planners.proposal import (
    Blocked,
    Breach,
    GangHosts,
    GaveUp,
    LinedUp,
    Note,
    Revisit,
    Unmoved,
    Unplaced,
)
from vmplan.state.state import State
from vmplan.tenants.record import ApplicationRecord

_PAUSE = 15.0
"""Seconds between two cycles that search in vain for victims, or for room to reserve."""

_planned_on = operator.attrgetter("vm", "state", "host", "facts", "twin")


def apply_note(state: State, note: Note, now: float) -> None:
    wakeups = state.wakeups
    match note:
        case Unplaced():
            _unplaced(state, note, now)
        case Unmoved(record, why):
            _amend(state, record, lambda live: live._replace(veto=why))
        case Breach(record, rule):
            _amend(state, record, lambda live: live._replace(breach=rule))
        case GangHosts():
            _place_gang(state, note, now)
        case LinedUp(line):
            state.inventory.backlog.line_up(line)
        case Blocked(vms, condition, stretches):
            state.inventory.backlog.block(vms, stretches, condition)
        case GaveUp.MOVES:
            wakeups.search_at = now + wakeups.window.retry
        case GaveUp.VICTIMS:
            wakeups.preempt_at = now + _PAUSE
            wakeups.cycle_by(wakeups.preempt_at)
        case GaveUp.ROOM:
            wakeups.survey_at = now + _PAUSE
        case Revisit(time):
            wakeups.revisit(time, now)
        case _:
            assert_never(note)


def live_if_unchanged(state: State, seen: VMRecord) -> VMRecord | None:
    """A VM's live record, unless it has changed in a way that would matter to the planner."""
    record = state.inventory.vms.get(seen.vm.id)
    if record is None or record is seen:
        return record
    same = _planned_on(record) == _planned_on(seen) and record.retry_at <= seen.retry_at
    return record if same else None


def _amend(state: State, seen: VMRecord, change: Callable[[VMRecord], VMRecord]) -> bool:
    """Change a VM's record, unless the planner's copy of that record is out of date."""
    if (record := live_if_unchanged(state, seen)) is None:
        state.wakeups.wake(Wake.REFUSED)
        return False
    if (amended := change(record)) != record:
        state.inventory.put(amended)
    return True


def _unplaced(state: State, note: Unplaced, now: float) -> None:
    seen, hosts = note.record, state.inventory.hosts
    if note.host and (note.host not in hosts or hosts[note.host].status.unschedulable):
        return  # The host's change has woken the scheduler.
    if not _amend(state, seen, note.applied_to) or note.host or note.limit or not note.expiry:
        return
    state.rest_after(seen, now + state.settings.tuning.reserve_for)


def _place_gang(state: State, note: GangHosts, now: float) -> None:
    """Book all the placeholders or none, so that no gang comes to hold a part by accident."""
    app = state.tenants.applications.get(note.application)
    if (
        app is None
        or app.order != note.order
        or not _gang_still_fits(state, app, note)
        or not _claim_spare_room(state, app, note)
    ):
        state.wakeups.wake(Wake.REFUSED)
        return
    for index, placeholder in note.placeholders.items():
        state.tenants.set_placeholder(app, index, placeholder)
    if note.expiry.lapses > app.lapses and not note.limit:
        state.tenants.rest_limit(app, app.reserved_limit, now + state.settings.tuning.reserve_for)
    state.tenants.set_reservation(app, note.limit, note.expiry)
    state.progress.settle(now)  # If the gang is whole now, its deploys follow.


def _claim_spare_room(state: State, app: ApplicationRecord, note: GangHosts) -> bool:
    news = note.placeholders.items()
    takes = any(new.host not in (None, app.placeholders[index].host) for index, new in news)
    return not (takes and state.settings.headroom) or state.spare_room.take_for_request()


def _gang_still_fits(state: State, app: ApplicationRecord, note: GangHosts) -> bool:
    inventory, rules = state.inventory, state.inventory.rules()
    stand_ins = {name: app.stand_in(name) for name in app.task_groups}
    more: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for index, new in note.placeholders.items():
        old = app.placeholders.get(index)
        if old is None or old.taker is not None or old.task_group != new.task_group:
            return False
        if not (old.pending or app.gang_waits):
            return False
        if (host := new.host or new.reserved) and (
            host not in inventory.hosts
            or rules.forbids(stand_ins[new.task_group], host, Moment.PLAN)
        ):
            return False
        if old.host is not None:
            more[old.host].subtract(dict(app.room_of(old)))
        if new.host is not None:
            more[new.host].update(dict(app.room_of(new)))
    if not all(inventory.hosts[host].holds(tuple((+need).items())) for host, need in more.items()):
        return False
    growth = excess(total(tuple(need.items()) for need in more.values()), ())
    return not (growth and app.why_over_limit(growth))
