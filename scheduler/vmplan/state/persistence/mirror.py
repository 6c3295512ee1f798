"""The state's mirror in the tables: rebuilt from the rows at a start, then written as changes.

The hosts' usage, slots and queues are never stored. They are summed from the VMs and the actions'
claims at each start, so they cannot disagree with the rows after a restart.
"""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from vmplan.errors import InputError
from vmplan.plan.states import LIVE
from vmplan.planners.planner import Planner
from vmplan.state.persistence import format_1, loading, rows, tables
from vmplan.state.persistence.codec import decode
from vmplan.state.persistence.tables import Changes, Row, Rows, Table
from vmplan.state.state import Settings, State

KEPT_ANSWERS = 100

_Tracked = tuple[Table, set[Any] | dict[Any, Any], Mapping[Any, Any], Callable[[Any], Row | None]]
"""A table, the keys that have changed, the records by key, and how to make a record's row."""


class Mirror:
    def __init__(
        self,
        stored: Rows,
        now: float,
        settings: Settings | None = None,
        planner: Planner | None = None,
    ) -> None:
        """Rebuild the state, under the given settings or else under its last owner's."""
        if settings is not None:
            _check_role(stored, settings)
        with rows.reading():
            self._written = {name: json.loads(value) for name, value in stored[tables.SETTINGS]}
            chosen = settings or decode(self._written.get("settings", {}), Settings)
            self.state = State(chosen, planner)
            outdated = loading.load(self.state, stored, self._written, now)
        self._settings: Settings | None = None
        self._settings_data: object = None
        history = stored[tables.HISTORY]
        self._last_entry: int = history[-1][0] if history else 0
        self._trimmed = 0
        self._tree, self._tenancy = self.state.tenants.tree, self._written.get("tenancy")
        self.forget_changes()
        self.state.ledger.changed.update(outdated)
        self.state.inventory.assign_occupied_devices()
        format_1.allocate(self.state, outdated)

    def flush(self) -> Changes:
        """What has changed since the last call, as one transaction."""
        changes, tracked = Changes(), self._tracked()
        for table, keys, records, to_row in tracked:
            if not keys:
                continue
            put, delete = [], []
            for key in sorted(keys):
                if (record := records.get(key)) is None or (row := to_row(record)) is None:
                    delete.append(key)
                else:
                    put.append(row)
            if put:
                changes.put[table] = put
            if delete:
                changes.delete[table] = delete
        if answered := self.state.answered:
            changes.put[tables.COMMANDS] = answered
            changes.trim[tables.COMMANDS] = answered[0][0] - KEPT_ANSWERS
        self._record_history(changes)
        self._record_settings(changes)
        self._clear_changes(tracked)
        return changes

    def forget_changes(self) -> None:
        """Discard the pending changes, which came from the tables and need not be written."""
        self._clear_changes(self._tracked())

    def _tracked(self) -> list[_Tracked]:
        ledger, inventory, tenants = self.state.ledger, self.state.inventory, self.state.tenants
        action_row = functools.partial(rows.open_action_row, ledger.dispatcher.keepers)
        times, hosts = inventory.retired, inventory.changed_retired
        retired = {host: (host, times[host]) for host in hosts if host in times}
        return [
            (tables.ACTIONS, ledger.changed, ledger.records, action_row),
            (tables.PLANS, ledger.plans.changed, ledger.plans.records, rows.plan_row),
            (tables.HOSTS, inventory.changed_hosts, inventory.hosts, rows.host_row),
            (tables.VMS, inventory.changed_vms, inventory.vms, rows.vm_row),
            (tables.VM_DATA, inventory.changed_data, inventory.vms, rows.vm_data_row),
            (tables.RETIRED_HOSTS, inventory.changed_retired, retired, tuple),
            (tables.APPLICATIONS, tenants.changed, tenants.applications, rows.application_row),
        ]

    def _record_history(self, changes: Changes) -> None:
        ended = [record for record in self.state.ledger.journal if record.state not in LIVE]
        if ended:
            numbered = enumerate(ended, self._last_entry + 1)
            changes.put[tables.HISTORY] = [rows.history_row(entry, r) for entry, r in numbered]
            self._last_entry += len(ended)
        if (excess := self._last_entry - self.state.settings.limits.history) > self._trimmed:
            changes.trim[tables.HISTORY] = self._trimmed = excess

    def _record_settings(self, changes: Changes) -> None:
        state = self.state
        if state.settings is not self._settings:
            self._settings = state.settings
            self._settings_data = json.loads(rows.dump(attrs.asdict(state.settings)))
        if state.tenants.tree is not self._tree:
            self._tree = state.tenants.tree
            self._tenancy = rows.tree_data(self._tree)
        current = {
            "tenancy": self._tenancy,
            "settings": self._settings_data,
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
            current["inventory_at"] = state.watermarks.newest
            current["listed_at"] = state.watermarks.behind
        if state.watermarks.gone:
            current["gone_at"] = state.watermarks.gone
            current["gone_from"] = state.watermarks.gone_from
            current["others_gone_at"] = state.watermarks.others_gone
        if learned := state.durations.learned():
            current["durations"] = learned
        if state.inventory.astray or "astray" in self._written:
            current["astray"] = state.inventory.astray
        if state.restored_releases or "restored_releases" in self._written:
            current["restored_releases"] = sorted(state.restored_releases)
        if state.drains or "drains" in self._written:
            current["drains"] = dict(state.drains)
        if current != self._written:
            changes.put[tables.SETTINGS] = [
                (name, rows.dump(value))
                for name, value in current.items()
                if name not in self._written or self._written[name] != value
            ]
        self._written = current

    def _clear_changes(self, tracked: list[_Tracked]) -> None:
        for _, keys, _, _ in tracked:
            keys.clear()
        # The journals are replaced, not cleared, since the batch's `Journal` still holds them.
        state = self.state
        state.ledger.journal, state.tenants.journal, state.answered = [], [], []
        state.inventory.journal, state.inventory.host_journal = [], []


def _check_role(stored: Rows, settings: Settings) -> None:
    cluster_tables = tables.HOSTS, tables.VMS, tables.APPLICATIONS
    if settings.window is None and any(stored[table] for table in cluster_tables):
        raise InputError("it holds a controller's hosts and VMs; open it with Controller")
    if settings.window is not None and stored[tables.ACTIONS] and not stored[tables.HOSTS]:
        raise InputError("it holds an executor's open actions; let an Executor settle them first")
