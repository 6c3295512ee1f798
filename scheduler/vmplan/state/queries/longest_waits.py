"""The VMs and actions that have waited longest.

The status is read on the embedder's event loop, and tens of thousands may wait. They are kept
nearly in the order of their waits, so the first few give a bound that rules out most others
without a closer look.
"""

import heapq
import itertools
from collections.abc import Callable
from operator import attrgetter

import attrs

from vmplan.cluster.record import VMRecord
from vmplan.plan.action import Action
from vmplan.plan.states import UNSENT, ActionRecord
from vmplan.planners.snapshot import Snapshot
from vmplan.state.queries.protection import HeldBack
from vmplan.state.queries.waits import waits_since, why_unplaced, why_unsent
from vmplan.state.state import State


@attrs.frozen(kw_only=True)
class Wait:
    """A VM that has no host yet, or an action that is not sent yet."""

    vm: str | None
    """None for a prefetch."""
    action: Action | None
    """None while the VM has no host."""
    since: float
    """When the wait began, in seconds since the epoch."""
    reason: str
    """The main thing that it waits for."""


def longest_waits(
    state: State, now: float, snapshot: Snapshot | None, most: int, *, search: bool = True
) -> list[Wait]:
    """Held actions and prefetches come by the hundred, so they get only the room that is left.

    `search` is as for `HeldBack`.
    """
    held = state.ledger.held

    def of_actions(count: int, wanted: Callable[[Action], object]) -> list[Wait]:
        return [
            Wait(
                vm=record.action.vm or None,
                action=record.action,
                since=waits_since(state, record),
                reason=why_unsent(state, record, now)[0].message,
            )
            for record in _oldest_unsent(state, count, wanted)
        ]

    held_back = None if snapshot is None else HeldBack(state, snapshot, now, search=search)
    waits = of_actions(most, lambda action: action.vm and action.id not in held)
    waits += [
        Wait(
            vm=record.vm.id,
            action=None,
            since=record.waiting_since,
            reason=why_unplaced(state, record, now, snapshot, 1, held_back)[0].message,
        )
        for record in _oldest_waiting(state, most)
    ]
    waits = sorted(waits, key=lambda wait: wait.since)[:most]
    waits += of_actions(most - len(waits), lambda action: action.vm and action.id in held)
    return waits + of_actions(most - len(waits), lambda action: not action.vm)


def _oldest_unsent(
    state: State, count: int, wanted: Callable[[Action], object]
) -> list[ActionRecord]:
    def is_candidate(record: ActionRecord) -> bool:
        return record.state in UNSENT and bool(wanted(record.action))

    def rank(record: ActionRecord) -> tuple[float, int]:
        return waits_since(state, record), record.action.id

    records = state.ledger.records
    found = list(itertools.islice(filter(is_candidate, records.values()), count))
    if found and len(found) == count:
        (bound, _), last = max(map(rank, found)), found[-1].action.id
        # No wait begins before the action's submission, or for a deploy before its VM's request.
        older = {i for i, record in records.items() if record.submitted_at < bound}
        older.update(i for i, time in state.unsent.requested_at.items() if time < bound)
        found += filter(is_candidate, (records[i] for i in older if i > last))
    return heapq.nsmallest(count, found, rank)


def _oldest_waiting(state: State, count: int) -> list[VMRecord]:
    rank, waiting = attrgetter("waiting_since", "order"), iter(state.inventory.waiting.values())
    if found := list(itertools.islice(waiting, count)):
        bound = max(map(rank, found))
        found += (record for record in waiting if (record.requested_at, record.order) < bound)
    return heapq.nsmallest(count, found, rank)
