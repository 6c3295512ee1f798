"""The state's mirror in the tables: rebuilt from rows at a start, and written as changes after.

The hosts' books, slots and queues are never stored. They are summed from the VMs and the actions'
claims at each start, so a restart cannot disagree with them.
"""

import functools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import attrs

from vmplan.cluster.wakeups import Timer, Wake
from vmplan.errors import InputError
from vmplan.plan.states import FINAL, LIVE
from vmplan.state.persistence import format_1, rows, tenant_rows
from vmplan.state.persistence.codec import decode
from vmplan.state.persistence.shards import ELSEWHERE
from vmplan.state.persistence.tables import (
    ACTIONS,
    APPLICATIONS,
    COMMANDS,
    HISTORY,
    HOSTS,
    PLANS,
    RETIRED_HOSTS,
    SETTINGS,
    VM_DATA,
    VMS,
    Changes,
    Row,
    Rows,
    Table,
)
from vmplan.state.state import Settings, State
from vmplan.state.sync.watermarks import Watermarks

KEPT_ANSWERS = 100

K = TypeVar("K", int, str)
R = TypeVar("R")


class Mirror:
    def __init__(self, stored: Rows, now: float, settings: Settings | None = None) -> None:
        """Rebuild the state, under the given settings or else under its last owner's."""
        if settings is not None:
            _check_role(stored, settings)
        with rows.reading():
            self._written = {name: json.loads(value) for name, value in stored[SETTINGS]}
            self.state = State(settings or decode(self._written.get("settings", {}), Settings))
            outdated = self._load(stored, now)
        if settings is not None:
            self.state.alerts.clear()  # A back end that is still in trouble says so again.
        self._settings = json.loads(rows.dump(attrs.asdict(self.state.settings)))
        self._last_entry: int = stored[HISTORY][-1][0] if stored[HISTORY] else 0
        self._trimmed = 0
        self._tree, self._tenancy = self.state.tenants.tree, self._written.get("tenancy")
        self._clear_changes()
        self.state.ledger.changed.update(outdated)

    def flush(self) -> Changes:
        """What has changed since the last call, as one transaction."""
        ledger, inventory = self.state.ledger, self.state.inventory
        keepers = ledger.dispatcher.keepers
        changes = Changes()
        _mirror(
            changes,
            ACTIONS,
            ledger.changed,
            ledger.records,
            functools.partial(rows.open_action_row, keepers),
        )
        _mirror(changes, PLANS, ledger.plans.changed, ledger.plans.records, rows.plan_row)
        _mirror(changes, HOSTS, inventory.changed_hosts, inventory.hosts, rows.host_row)
        _mirror(changes, VMS, inventory.changed_vms, inventory.vms, rows.vm_row)
        _mirror(changes, VM_DATA, inventory.changed_data, inventory.vms, rows.vm_data_row)
        retired = {
            h: (h, at)
            for h in inventory.changed_retired
            if (at := inventory.retired.get(h)) is not None
        }
        _mirror(changes, RETIRED_HOSTS, inventory.changed_retired, retired, tuple)
        tenants = self.state.tenants
        _mirror(
            changes,
            APPLICATIONS,
            tenants.changed,
            tenants.applications,
            tenant_rows.application_row,
        )
        if answered := self.state.answered:
            changes.put[COMMANDS] = answered
            changes.trim[COMMANDS] = answered[0][0] - KEPT_ANSWERS
        self._record_history(changes)
        self._record_settings(changes)
        self._clear_changes()
        return changes

    def _record_history(self, changes: Changes) -> None:
        ended = [record for record in self.state.ledger.journal if record.state not in LIVE]
        if ended:
            numbered = enumerate(ended, self._last_entry + 1)
            changes.put[HISTORY] = [rows.history_row(entry, r) for entry, r in numbered]
            self._last_entry += len(ended)
        if (excess := self._last_entry - self.state.settings.limits.history) > self._trimmed:
            changes.trim[HISTORY] = self._trimmed = excess

    def _record_settings(self, changes: Changes) -> None:
        state = self.state
        if state.tenants.tree is not self._tree:
            self._tree = state.tenants.tree
            self._tenancy = json.loads(tenant_rows.tree_text(self._tree))
        current = {
            "tenancy": self._tenancy,
            "settings": self._settings,
            "next_action": state.ledger.next_id,
            "next_plan": state.ledger.plans.next_id,
            "paused": state.ledger.paused,
            "why_paused": state.why_paused,
            "abandoned": sorted(i for i in state.abandoned if i in state.ledger.records),
            "paused_clusters": sorted(state.paused_clusters),
            "decommissioned": state.inventory.decommissioned,
            "alerts": dict(state.alerts),
        }
        if state.watermarks.newest is not None:
            current |= {
                "inventory_at": state.watermarks.newest,
                "listed_at": state.watermarks.behind,
            }
        if state.inventory.astray or "astray" in self._written:
            current["astray"] = state.inventory.astray
        if current != self._written:
            changes.put[SETTINGS] = [
                (name, rows.dump(value))
                for name, value in current.items()
                if name not in self._written or self._written[name] != value
            ]
        self._written = current

    def _clear_changes(self) -> None:
        ledger, inventory = self.state.ledger, self.state.inventory
        ledger.journal, inventory.journal, self.state.answered = [], [], []
        inventory.host_journal, self.state.tenants.journal = [], []
        self.state.tenants.changed.clear()
        ledger.changed.clear()
        ledger.plans.changed.clear()
        inventory.changed_hosts.clear()
        inventory.changed_vms.clear()
        inventory.changed_data.clear()
        inventory.changed_retired.clear()

    def _load(self, stored: Rows, now: float) -> list[int]:
        """Returns the actions whose rows are in an older format, and must be written again."""
        state, written = self.state, self._written
        ledger = state.ledger
        self._load_inventory(stored)
        state.alerts = dict(written.get("alerts", {}))
        state.watermarks = Watermarks(written.get("inventory_at"), written.get("listed_at", {}))
        state.elsewhere = stored.get(ELSEWHERE, ())
        ledger.next_id = written.get("next_action", 1)
        ledger.plans.next_id = written.get("next_plan", 1)
        ledger.paused = written.get("paused", False)
        state.why_paused = written.get("why_paused", "") if ledger.paused else ""
        state.restored_below = written.get("restored_below", 0)
        state.abandoned = set(written.get("abandoned", ()))
        for cluster in written.get("paused_clusters", ()):
            state.paused_clusters.add(cluster)
            ledger.dispatcher.pause(cluster, True)
        for row in stored[PLANS]:
            ledger.plans.load(rows.plan_record(row))
        for row in stored[HISTORY]:
            if (ended := rows.history_record(row)).state in FINAL:
                ledger.remember(ended)
        return self._load_actions(stored, now)

    def _load_actions(self, stored: Rows, now: float) -> list[int]:
        state, ledger, vms = self.state, self.state.ledger, self.state.inventory.vms
        loaded = [rows.open_action_record(row) for row in stored[ACTIONS]]
        records = {record.action.id: record for record, _ in loaded}
        for record in records.values():
            if record.plan not in ledger.plans.records or record.action.id >= ledger.next_id:
                raise LookupError(f"the plan of {record.action}, or the counter of IDs, is lost")
            if state.places and record.action.vm not in vms:
                raise LookupError(f"the VM of {record.action} is lost")
        upgraded = {r.action.id: r for r in format_1.completed(records.values(), stored, vms)}
        records.update(upgraded)
        ledger.load(list(records.values()), now)
        for record, keeps in loaded:
            if keeps:
                ledger.dispatcher.keep(records[record.action.id].action)
        return list(upgraded)

    def _load_inventory(self, stored: Rows) -> None:
        inventory, lifecycle = self.state.inventory, self.state.lifecycle
        hosts = [rows.host_record(row) for row in stored[HOSTS]]
        inventory.add_hosts(host for host, _ in hosts)
        inventory.decommissioned = self._written.get("decommissioned", 0)
        inventory.astray = self._written.get("astray", {})
        inventory.retired = dict(sorted(stored[RETIRED_HOSTS], key=lambda row: row[1]))
        for host, status in hosts:
            if status:
                inventory.set_status(host.id, **status)
            if "resting_until" in status:
                inventory.wakeups.set_timer(Timer.HOST_REST, host.id, status["resting_until"])
        if tenancy := self._written.get("tenancy"):
            self.state.tenants.configure(tenant_rows.queue_tree(tenancy))
        for row in stored[APPLICATIONS]:
            self.state.tenants.load(tenant_rows.application_record(row))
        data = {row[0]: row for row in stored[VM_DATA]}
        others = inventory.load(rows.vm_record(row, data.get(row[0])) for row in stored[VMS])
        for vm in sorted(others, key=lambda vm: vm.order):
            lifecycle.update(vm)
        # Which VMs the last run had yet to recheck is not stored.
        ruled = filter(inventory.rules().may_be_evicted, inventory.vms.values())
        inventory.to_recheck.update(record.vm.id for record in ruled)
        if inventory.waiting or self.state.tenants.unplaced_gangs:
            inventory.wakeups.wake(Wake.NOW)


def _check_role(stored: Rows, settings: Settings) -> None:
    if settings.window is None and (stored[HOSTS] or stored[VMS] or stored[APPLICATIONS]):
        raise InputError("it holds a controller's hosts and VMs; open it with Controller")
    if settings.window is not None and stored[ACTIONS] and not stored[HOSTS]:
        raise InputError("it holds an executor's open actions; let an Executor settle them first")


def _mirror(
    changes: Changes,
    table: Table,
    keys: Iterable[K],
    records: Mapping[K, R],
    to_row: Callable[[R], Row | None],
) -> None:
    put: list[Row] = []
    delete: list[Any] = []
    for key in sorted(keys):
        if (record := records.get(key)) is None or (row := to_row(record)) is None:
            delete.append(key)
        else:
            put.append(row)
    if put:
        changes.put[table] = put
    if delete:
        changes.delete[table] = delete
