"""Fills a state from stored rows. A start loads all of them, and a `Follower` those that change."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vmplan.cluster.wakeups import Timer, Wake
from vmplan.plan.states import FINAL, ActionRecord
from vmplan.state.persistence import format_1, rows, tables
from vmplan.state.persistence.shards import ELSEWHERE
from vmplan.state.persistence.tables import Row, Rows
from vmplan.state.state import State
from vmplan.state.sync.watermarks import Watermarks

Written = Mapping[str, Any]
"""The decoded rows of the settings table."""
OpenAction = tuple[ActionRecord, bool]
"""An action, and whether its hosts keep their slots for it."""


def load(state: State, stored: Rows, written: Written, now: float) -> list[int]:
    """Fill a new state. Returns the actions whose rows are in an older format, to be rewritten."""
    _load_inventory(state, stored, written)
    state.elsewhere = stored.get(ELSEWHERE, ())
    load_notes(state, written)
    load_history(state, stored[tables.HISTORY])
    state.durations.load(written.get("durations", {}))
    state.fences.started_at = now
    if state.places:
        state.fences.review_soon()
    loaded = [rows.open_action_record(row) for row in stored[tables.ACTIONS]]
    upgraded = format_1.completed((r for r, _ in loaded), stored, state.inventory.vms)
    by_id = {record.action.id: record for record in upgraded}
    actions = [(by_id.get(r.action.id, r), keeps) for r, keeps in loaded]
    load_ledger(state, written, stored[tables.PLANS], actions, now)
    return list(by_id)


def load_notes(state: State, written: Written) -> None:
    """Load the settings table, except for `Settings` and the ledger's rows."""
    state.alerts = dict(written.get("alerts", {}))
    state.drains = dict(written.get("drains", {}))
    state.watermarks = Watermarks(
        newest=written.get("inventory_at"),
        behind=written.get("listed_at", {}),
        gone=written.get("gone_at", {}),
        others_gone=written.get("others_gone_at"),
        gone_from=written.get("gone_from", {}),
    )
    state.why_paused = written.get("why_paused", "") if written.get("paused") else ""
    state.paused_clusters = set(written.get("paused_clusters", ()))
    state.restored_below = written.get("restored_below", 0)
    state.restored_releases = set(written.get("restored_releases", ()) if state.why_paused else ())
    state.abandoned = set(written.get("abandoned", ()))


def load_history(state: State, entries: Iterable[Row]) -> None:
    for row in entries:
        if (ended := rows.history_record(row)).state in FINAL:
            state.ledger.recent.add(ended)
            state.durations.observe(ended)


def load_ledger(
    state: State, written: Written, plans: Iterable[Row], actions: Sequence[OpenAction], now: float
) -> None:
    """Fill an empty ledger. The actions are in the order of their IDs."""
    ledger, inventory = state.ledger, state.inventory
    ledger.next_id = written.get("next_action", 1)
    ledger.plans.next_id = written.get("next_plan", 1)
    ledger.paused = written.get("paused", False)
    for host, book in inventory.hosts.items():
        if book.status.out_of_reach:
            ledger.set_unreachable(host, True)
    for cluster in sorted(state.paused_clusters):
        ledger.dispatcher.pause(cluster, True)
    for row in plans:
        ledger.plans.load(rows.plan_record(row))
    for record, _ in actions:
        if record.plan not in ledger.plans.records or record.action.id >= ledger.next_id:
            raise LookupError(f"the plan of {record.action}, or the counter of IDs, is lost")
        if state.places and record.action.vm and record.action.vm not in inventory.vms:
            raise LookupError(f"the VM of {record.action} is lost")
    ledger.load([record for record, _ in actions], now)
    for record, keeps in actions:
        if keeps and record.action.id not in ledger.held:
            ledger.dispatcher.keep(record.action)


def _load_inventory(state: State, stored: Rows, written: Written) -> None:
    inventory = state.inventory
    hosts = [rows.host_record(row) for row in stored[tables.HOSTS]]
    inventory.add_hosts(host for host, _ in hosts)
    inventory.decommissioned = written.get("decommissioned", 0)
    inventory.astray = written.get("astray", {})
    inventory.retired = dict(sorted(stored[tables.RETIRED_HOSTS], key=lambda row: row[1]))
    for host, status in hosts:
        if status:
            inventory.set_status(host.id, **status)
        if "resting_until" in status:
            inventory.wakeups.set_timer(Timer.HOST_REST, host.id, status["resting_until"])
    if tenancy := written.get("tenancy"):
        state.tenants.configure(rows.queue_tree(tenancy))
    for row in stored[tables.APPLICATIONS]:
        state.tenants.load(rows.application_record(row))
    data = {row[0]: row for row in stored[tables.VM_DATA]}
    others = inventory.load(rows.vm_record(row, data.get(row[0])) for row in stored[tables.VMS])
    for vm in sorted(others, key=lambda vm: vm.order):
        inventory.put(vm, allocate=False)
    # The set of VMs to recheck is not stored, so recheck all that could break a rule.
    ruled = filter(inventory.rules().may_breach, inventory.vms.values())
    inventory.to_recheck.update(record.vm.id for record in ruled)
    if inventory.waiting or state.tenants.unplaced_gangs:
        inventory.wakeups.wake(Wake.NOW)
