"""A console that stays open: its copy follows the commits, and must equal one that is loaded."""

from collections.abc import Iterator
from typing import Any

import attrs

from tests.faults.injector import FaultInjector
from tests.faults.store import Database
from vmplan.state.persistence.follower import Follower
from vmplan.state.persistence.mirror import Mirror
from vmplan.state.persistence.tables import HISTORY, VM_DATA, VMS, Changes, Owner, Row, Table
from vmplan.state.queries import tenancy
from vmplan.state.queries.explain import explain
from vmplan.state.queries.recount import mismatches
from vmplan.state.queries.status import status_of
from vmplan.state.state import State

_LOOK_EVERY, _COMPARE_EVERY = 5, 20
"""In commits."""
_OWNER = Owner(epoch=1, process="", alive=True, seen_at=0)

Tables = dict[Table, dict[Any, Row]]


class ReplicaChecker:
    def __init__(self, db: Database, injector: FaultInjector) -> None:
        self._db = db
        self._injector = injector
        self._commits = 0
        self._follower: Follower | None = None
        self._seen: Tables = {}

    def committed(self) -> None:
        self._commits += 1
        if self._commits % _LOOK_EVERY:
            return
        now, tables = self._db.committed_at, self._db.tables()
        before, self._seen = self._seen, tables
        if self._follower is None or not self._follower.follow(_changes(before, tables), now):
            self._follower = Follower(_loaded(tables), now)
        elif not self._commits % _COMPARE_EVERY:
            self._injector.counts["followed copy"] += 1
            loaded = Mirror(_loaded(tables), now).state
            for fault in differences(self._follower.state, loaded, now):
                self._injector.fail(f"the console's copy has gone astray: {fault}")


def differences(followed: State, loaded: State, now: float) -> Iterator[str]:
    """Where two states would show an operator different things."""
    yield from mismatches(followed)
    yield from contrasts(shown_by(followed, now), shown_by(loaded, now))


def contrasts(ours: dict[str, object], theirs: dict[str, object]) -> Iterator[str]:
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            yield f"{name} is {ours.get(name)}, and not {theirs.get(name)}"


def shown_by(state: State, now: float) -> dict[str, object]:
    inventory = state.inventory
    shown: dict[str, object] = attrs.asdict(status_of(state, _OWNER, now), recurse=False)
    for host, book in inventory.hosts.items():
        shown[f"host {host}"] = book.usage(), book.status, book.vms, +book.images_in_use
    for vm, record in inventory.vms.items():
        shown[f"VM {vm}"] = record, explain(state, vm, now)
    shown["applications"] = tenancy.applications(state)
    shown["usage"] = tenancy.queues(state), tenancy.users_and_groups(state)
    return shown


def _loaded(tables: Tables) -> dict[Table, list[Row]]:
    return {table: sorted(rows.values()) for table, rows in tables.items()}


def _changes(before: Tables, after: Tables) -> Changes:
    changes = Changes()
    for table, rows in after.items():
        if put := [row for key, row in rows.items() if before[table].get(key) != row]:
            changes.put[table] = put
        if table is not HISTORY and (deleted := sorted(before[table].keys() - rows.keys())):
            changes.delete[table] = deleted
    vms = {row[0] for table in (VMS, VM_DATA) for row in changes.put.get(table, ())}
    vms.update(changes.delete.get(VM_DATA, ()))
    for table in (VMS, VM_DATA) if vms else ():
        changes.put[table] = [after[table][vm] for vm in sorted(vms) if vm in after[table]]
    return changes
