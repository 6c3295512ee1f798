"""Finds the drains whose verdict has changed, so that each change becomes an event.

A verdict may need a snapshot, and a check of each VM on the host. So a batch checks only the drains
whose hosts it has touched, and a tick those that a change elsewhere may have affected.
"""

from typing import NamedTuple

from vmplan.cluster.host_status import Hold
from vmplan.state.queries.drain import DrainView, drain_verdict
from vmplan.state.state import State
from vmplan.values import some

_BLOCKERS_NAMED = 3


class DrainChange(NamedTuple):
    host: str
    state: str
    reason: str
    detail: str = ""


def judge_drains(state: State, now: float, *, ticked: bool) -> list[DrainChange]:
    """Bring `state.drains` up to date at the end of a batch, and return what has changed."""
    inventory, drains = state.inventory, state.drains
    if not (inventory.draining or drains):
        return []
    touched = _touched_hosts(state)
    if touched:
        state.drains_to_recheck.update((h, None) for h in drains if drains[h] == "blocked")
    if ticked:
        touched.update(_due_at_tick(state))
    ended = touched & (drains.keys() - inventory.draining)
    changes = [_end_drain(state, host) for host in sorted(ended)]
    view = DrainView(state)
    for host in sorted(touched & inventory.draining):
        changes += _judge(state, host, now, view)
    return [change for change in changes if change is not None]


def search_size(state: State, *, ticked: bool) -> int:
    """How many VMs `judge_drains` may have to look at. It searches only where nothing moves."""
    inventory = state.inventory
    stalled = {
        h for h in inventory.draining if inventory.hosts[h].vms and h not in state.ledger.by_host
    }
    if not stalled or stalled.isdisjoint(
        [*_touched_hosts(state), *(_due_at_tick(state) if ticked else ())]
    ):
        return 0
    return len(inventory.vms)


def _touched_hosts(state: State) -> set[str]:
    inventory = state.inventory
    hosts: set[str | None] = {*inventory.changed_hosts}
    for record in state.ledger.journal:
        hosts.update((record.action.host, record.action.source))
    hosts.update(record.host for record in inventory.journal)
    hosts.update(r.host for vm in inventory.changed_vms if (r := inventory.vms.get(vm)))
    # The record of a VM that has left without an action no longer names its host.
    unfinished = (host for host, progress in state.drains.items() if progress != "done")
    hosts.update(h for h in unfinished if (book := inventory.hosts.get(h)) and book.is_empty)
    return set(filter(None, hosts))


def _due_at_tick(state: State) -> list[str]:
    """The drains to check at a tick: all that are moving or new, and the next blocked one."""
    due = [h for h in state.inventory.draining if state.drains.get(h, "moving") == "moving"]
    if state.drains_to_recheck:
        due.append(next(iter(state.drains_to_recheck)))
    return due


def _judge(state: State, host: str, now: float, view: DrainView) -> list[DrainChange]:
    state.drains_to_recheck.pop(host, None)
    before = state.drains.get(host)
    after = state.drains[host] = drain_verdict(state, host, now, view, limit=0).progress
    changes = [] if before else [DrainChange(host, "moving", "drain")]
    if after == (before or "moving"):
        return changes
    if after == "blocked":
        blockers = drain_verdict(state, host, now, view).blockers
        detail = some((f"{b.vm} ({b.reason})" for b in blockers), _BLOCKERS_NAMED)
        return [*changes, DrainChange(host, after, "stuck", detail)]
    if after == "done":
        return [*changes, DrainChange(host, after, "empty")]
    return [DrainChange(host, after, "unblocked" if before == "blocked" else "found")]


def _end_drain(state: State, host: str) -> DrainChange | None:
    """Forget the drain of a host that is no longer drained. One that was done needs no event."""
    state.drains_to_recheck.pop(host, None)
    if state.drains.pop(host) == "done":
        return None
    if (book := state.inventory.hosts.get(host)) is None:
        return DrainChange(host, "cancelled", "decommission")
    return DrainChange(host, "cancelled", "fence" if book.status.hold == Hold.FENCED else "undrain")
