"""A copy of the state that keeps up with the owner's commits, for a console that stays open.

An update costs time only for the changed rows and the open actions. The copy is only for queries:
nothing is planned on it, and nothing is written from it.
"""

import json
from collections.abc import Collection
from typing import Any

from vmplan.cluster.host_accounts import has_claim
from vmplan.cluster.host_status import HostStatus
from vmplan.state.persistence import loading, rows
from vmplan.state.persistence.mirror import Mirror
from vmplan.state.persistence.tables import (
    ACTIONS,
    APPLICATIONS,
    HISTORY,
    HOSTS,
    PLANS,
    SETTINGS,
    VM_DATA,
    VMS,
    Changes,
    Row,
    Rows,
    Table,
)

_NEED_RELOAD = "settings", "tenancy", "decommissioned"
"""The settings whose change forces a full reload. They seldom change, and much depends on them."""
_LEDGER_SETTINGS = "paused", "paused_clusters"


class Follower:
    def __init__(self, stored: Rows, now: float) -> None:
        self._mirror = Mirror(stored, now)
        self.state = self._mirror.state
        self._written = {name: json.loads(value) for name, value in stored[SETTINGS]}
        self._plans = {row[0]: row for row in stored[PLANS]}
        self._applications = {row[0]: row for row in stored[APPLICATIONS]}
        ledger = self.state.ledger
        self._actions = {i: (r, i in ledger.dispatcher.keepers) for i, r in ledger.records.items()}

    def follow(self, changes: Changes, now: float) -> bool:
        """Apply the rows of some commits. Returns False if the state must be reloaded instead.

        A VM's row and the row of its data must come together.
        """
        put, deleted = changes.put, changes.delete
        with rows.reading():
            before = self._written
            written = before | {name: json.loads(value) for name, value in put.get(SETTINGS, ())}
            if any(written.get(name) != before.get(name) for name in _NEED_RELOAD):
                return False
            self._written = written
            loading.load_notes(self.state, written)
            loading.load_history(self.state, put.get(HISTORY, ()))
            vms = {*(row[0] for row in put.get(VMS, ())), *deleted.get(VMS, ())}
            self._unclaim(vms, changes)
            self._load_inventory(vms, changes)
            tables = {*put, *deleted}
            paused = any(written.get(name) != before.get(name) for name in _LEDGER_SETTINGS)
            if paused or tables & {ACTIONS, PLANS, HOSTS} or vms & self.state.ledger.chains.keys():
                self._load_ledger(changes, now)
        self._mirror.forget_changes()
        self.state.wakeups.take_reasons(keep_subjects=False)
        return True

    def _unclaim(self, vms: Collection[str], changes: Changes) -> None:
        """Remove the claims of changed actions, and of changed VMs' actions.

        A VM's claims go together, since they must be made again in the order of its actions.
        """
        state, ledger = self.state, self.state.ledger
        if not state.places:
            return
        ids = {*(row[0] for row in changes.put.get(ACTIONS, ())), *changes.delete.get(ACTIONS, ())}
        vms = {*vms, *(ledger.records[i].action.vm for i in ids if i in ledger.records)}
        ids.update(action_id for vm in vms for action_id in ledger.chains.get(vm, ()))
        for record in (ledger.records[i] for i in sorted(ids) if i in ledger.records):
            if has_claim(record):
                state.inventory.unclaim(record.action)
            state.inventory.release_image(record.action)

    def _load_inventory(self, vms: Collection[str], changes: Changes) -> None:
        inventory, tenants = self.state.inventory, self.state.tenants
        data = {row[0]: row for row in changes.put.get(VM_DATA, ())}
        records = [rows.vm_record(row, data.get(row[0])) for row in changes.put.get(VMS, ())]
        owners = {inventory.vms[vm].vm.application for vm in vms if vm in inventory.vms}
        owners.update(record.vm.application for record in records)
        owners.update(_merge(self._applications, changes, APPLICATIONS))
        # Reload an application with all of its VMs, so that its stored row is what counts.
        members = {
            name: tenants.unload(name) if name in tenants.applications else set()
            for name in owners
            if name is not None
        }
        inventory.watcher = None
        inventory.set_astray(self._written.get("astray", {}))
        hosts = [rows.host_record(row) for row in changes.put.get(HOSTS, ())]
        for host, status in hosts:
            if book := inventory.hosts.get(host.id):
                # With an `occupied_at`, the old amounts would outrank those of the row.
                early = HostStatus(**status)._replace(occupied_at=None, strays=book.status.strays)
                inventory.set_status(host.id, **early._asdict())
        inventory.add_hosts(host for host, _ in hosts)
        for vm in changes.delete.get(VMS, ()):
            if vm in inventory.vms:
                inventory.forget(vm)
        for record in sorted(records, key=lambda record: record.order):
            inventory.put(record, allocate=False)
            if record.vm.application is not None:
                members[record.vm.application].add(record.vm.id)
        # Set the strays last: a copy that a VM has left behind is no stray while the VM is there.
        for host, status in hosts:
            inventory.set_status(host.id, **HostStatus(**status)._asdict())
        inventory.watcher = tenants
        for name in sorted(members.keys() & self._applications.keys()):
            tenants.load(rows.application_record(self._applications[name]))
            for vm in members[name] & inventory.vms.keys():
                if inventory.vms[vm].vm.application == name:
                    tenants.vm_changed(None, inventory.vms[vm])

    def _load_ledger(self, changes: Changes, now: float) -> None:
        """Fill a new ledger as at a start, so that the ledger needs no code for followers."""
        _merge(self._plans, changes, PLANS)
        for action_id in changes.delete.get(ACTIONS, ()):
            self._actions.pop(action_id, None)
        for row in changes.put.get(ACTIONS, ()):
            self._actions[row[0]] = rows.open_action_record(row)
        recent = self.state.ledger.recent
        self.state.begin_ledger()
        self.state.ledger.recent = recent
        plans = [self._plans[key] for key in sorted(self._plans)]
        actions = [self._actions[key] for key in sorted(self._actions)]
        loading.load_ledger(self.state, self._written, plans, actions, now)
        self.state.inventory.assign_occupied_devices()


def _merge(kept: dict[Any, Row], changes: Changes, table: Table) -> list[Any]:
    """Apply the changes of one table to its rows. Returns their keys."""
    deleted, put = changes.delete.get(table, []), changes.put.get(table, [])
    for key in deleted:
        kept.pop(key, None)
    kept.update((row[0], row) for row in put)
    return [*deleted, *(row[0] for row in put)]
