"""An in-memory database with a lease, as on PostgreSQL, and each process's faulty store on it.

The store of a crashed process lets nothing through, so the controller's clean-up is lost too.
"""

import asyncio
import functools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from tests.faults.cloud import greater
from tests.faults.injector import Fault, FaultInjector
from vmplan.errors import DatabaseInUse, StoreError
from vmplan.plan.limits import Limits
from vmplan.simulation.checker import Resources
from vmplan.state.persistence.rows import dump
from vmplan.state.persistence.tables import (
    ACTIONS,
    APPLICATIONS,
    COMMANDS,
    HISTORY,
    HOSTS,
    LIVE_TABLES,
    VM_DATA,
    VMS,
    Changes,
    HistoryQuery,
    Owner,
    Row,
    Rows,
    Table,
)
from vmplan.stores.lease import Lease
from vmplan.stores.memory import MemoryStore
from vmplan.tenants.record import Placeholder

LEASE = 4.0
RESIDENT = "running", "paused", "off"
RowDict = dict[str, Any]
_CLOSED = "hold", "lost", "disabled", "resting_until"
_DESTRUCTIVE = "release", "stop", "reboot", "fence", "resolve"


@functools.lru_cache(4096)
def parsed(cell: str | None) -> RowDict:
    """A cell of JSON, or {} for an empty one. All callers share the result, and only read it."""
    found: RowDict = json.loads(cell or "{}")
    return found


@functools.lru_cache(256)
def _placeholders(cell: str) -> Sequence[Placeholder]:
    return [Placeholder(*cells) for _, cells in json.loads(cell)]


class Database(MemoryStore):
    def __init__(self, injector: FaultInjector) -> None:
        super().__init__()
        self.holder: FaultyStore | None = None
        self.leased_until = 0.0
        self.loads = 0
        self.committed_at = 0.0
        """The time of the last commit's batch, by its controller's clock."""
        self.after_commit: list[Callable[[], None]] = []
        self._injector = injector
        self._answers: dict[int, asyncio.Future[RowDict]] = {}
        self._named: dict[Table, dict[object, RowDict]] = defaultdict(dict)
        """The rows that have been read by column name since they were written."""
        self._listed: dict[Table, list[RowDict]] = {}
        """The same for whole tables."""

    @property
    def free(self) -> bool:
        return self._injector.now() >= self.leased_until

    def tables(self) -> dict[Table, dict[Any, Row]]:
        """A copy of the live tables and the history, each by its keys."""
        return {table: dict(self._tables[table]) for table in (*LIVE_TABLES, HISTORY)}

    def keys(self, table: Table) -> list[Any]:
        return list(self._tables[table])

    def row(self, table: Table, key: object) -> RowDict:
        """A row by column name. Empty if there is no such row."""
        if key not in self._tables[table]:
            return {}
        if key not in (named := self._named[table]):
            named[key] = dict(zip(table.columns, self._tables[table][key], strict=True))
        return named[key]

    def rows(self, table: Table) -> list[RowDict]:
        if (rows := self._listed.get(table)) is None:
            rows = self._listed[table] = [self.row(table, key) for key in self._tables[table]]
        return rows

    def action(self, key: int) -> RowDict:
        """An action's open row, or else its last in the history."""
        ended = (row for row in reversed(self.rows(HISTORY)) if row["id"] == key)
        return self.row(ACTIONS, key) or next(ended, {})

    def facts(self, vm: str) -> RowDict:
        return parsed(self.row(VM_DATA, vm).get("facts"))

    def size(self, vm: str) -> Resources:
        """A known VM's description, corrected by its facts."""
        return {**parsed(self.row(VMS, vm)["resources"]), **self.facts(vm).get("resources", {})}

    def peak(self, vm: str) -> Resources:
        """The same, with the growth of its open resize."""
        return greater(self.size(vm), parsed(self.row(VMS, vm)["resizing"]))

    def parts(self, vm: str) -> Resources:
        """What a VM is booked with of its host's cells and devices, or of its reserved host's."""
        stored = parsed(self.row(VMS, vm).get("parts"))
        return {part: units / 1000 for part, units in stored.items()}

    def progress(self, application: str) -> RowDict:
        return parsed(self.row(APPLICATIONS, application)["progress"])

    def placeholders(self, application: str) -> Sequence[Placeholder]:
        return _placeholders(self.row(APPLICATIONS, application)["placeholders"])

    def host_status(self, host: str) -> RowDict:
        return parsed(self.row(HOSTS, host).get("standing"))

    def is_in_service(self, host: str) -> bool:
        """Whether a known host takes new VMs."""
        return not any(map(self.host_status(host).get, _CLOSED))

    def occupied(self, host: str) -> RowDict:
        return parsed(self.row(HOSTS, host).get("occupied"))

    async def command(self, kind: str, arguments: RowDict) -> RowDict:
        """Have a command run. Some seem an hour old, and the operator repeats one that expires."""
        age = 3600 if self._injector.maybe(0.2) else 0
        while (answer := await self.queue(kind, arguments, age)).get("expired"):
            self._injector.counts["expired command"] += 1
            age = 0
        return answer

    def queue(self, kind: str, arguments: RowDict, age: float = 0) -> asyncio.Future[RowDict]:
        """Queue a command as the console does."""
        key, queued_at = len(self._answers) + 1, self._injector.clock() - age
        self._tables[COMMANDS][key] = key, kind, dump(arguments), queued_at, None
        self._answers[key] = answer = asyncio.get_running_loop().create_future()
        return answer

    async def commit(self, changes: Changes, now: float) -> None:
        for key, *_, answer in changes.put.get(COMMANDS, ()):
            self._check_expiry(self._tables[COMMANDS][key], json.loads(answer), now)
        await super().commit(changes, now)
        self.committed_at = now
        for table in *changes.put, *changes.delete, *changes.trim:
            self._listed.pop(table, None)
        for table, rows in changes.put.items():
            for row in rows:
                self._named[table].pop(row[0], None)
        if words := _summary(changes):
            self._injector.log(f"commit: {words}")
        for key, *_, answer in changes.put.get(COMMANDS, ()):
            if self._answers[key].done():
                self._injector.fail(f"command {key} ran twice")
            else:
                self._answers[key].set_result(json.loads(answer))
        for check in self.after_commit:
            check()

    def _check_expiry(self, command: Row, answer: RowDict, now: float) -> None:
        key, kind, arguments, queued_at, earlier_answer = command
        destroys = kind in _DESTRUCTIVE or (kind == "apply" and '"poweroff"' in arguments)
        late = destroys and now > queued_at + 600
        if not earlier_answer and late != ("expired" in answer):
            self._injector.fail(f"command {key}, {kind}, {'runs late' if late else 'is dropped'}")


class FaultyStore:
    """One process's connection to the `Database`. It implements `Store`."""

    name = "the simulated store"

    def __init__(self, db: Database, injector: FaultInjector) -> None:
        self.lease = Lease(LEASE, injector.now)
        self.dead = False
        self.partitioned_until = 0.0
        self.limits: list[Limits] = []
        """Those of its process. During a `configure` there are two, and either may be in force."""
        self.on_crash: Callable[[], None] = lambda: None
        self.before_commit: Callable[[], None] = lambda: None
        self._db = db
        self._injector = injector
        self._released = False

    def crash(self) -> None:
        self.dead = True
        self.on_crash()

    async def acquire(self, now: float) -> Owner:
        self._check_alive()
        if not self._db.free:
            raise DatabaseInUse(f"{self.name} is in use")
        await self._db.release()
        self._db.holder = self
        self._renew()
        return await self._db.acquire(now)

    async def release(self) -> None:
        self._released = True
        self.lease.end()
        if (
            self._db.holder is self
            and not self.dead
            and self._injector.now() >= self.partitioned_until
        ):
            self._db.leased_until = 0

    async def load(self) -> Rows:
        await self._read()
        self._db.loads += 1
        return await self._db.load()

    async def commands(self) -> list[Row]:
        await self._read()
        return await self._db.commands()

    async def history(self, query: HistoryQuery) -> list[Row]:
        await self._read()
        return await self._db.history(query)

    async def events(self, after: int, until: int) -> list[Row]:
        await self._read()
        return await self._db.events(after, until)

    async def commit(self, changes: Changes, now: float) -> None:
        injector = self._injector
        self._check_alive()
        self.before_commit()
        await injector.sleep(0, 0.1)
        await self._reach()
        if injector.inject(Fault.CRASH_BEFORE_COMMIT):
            self.crash()
        self._check_alive()
        if injector.inject(Fault.COMMIT_LOST):
            raise StoreError("the disk is full")
        await self._db.commit(changes, now)
        if injector.inject(Fault.CRASH_AFTER_COMMIT):
            self.crash()
        elif injector.inject(Fault.COMMIT_LANDED):
            raise StoreError("the connection broke")
        elif injector.inject(Fault.COMMIT_SLOW):
            # The acknowledgement may arrive long after another process has taken over.
            self.partition(injector.rng.choice((0.2, 0.5, 0.5, 3)) * LEASE)
            await self._wait_for_partition()
        self._check_alive()

    def partition(self, seconds: float) -> None:
        self.partitioned_until = max(self.partitioned_until, self._injector.now() + seconds)

    async def _read(self) -> None:
        await self._reach()
        if self._injector.inject(Fault.READ_FAILED):
            raise StoreError("the connection broke")

    async def _reach(self) -> None:
        self._check_alive()
        if self._injector.now() < self.partitioned_until and self._injector.maybe(0.3):
            raise StoreError("there is no route to the database")
        await self._wait_for_partition()
        self._check_alive()
        if self._db.holder is not self:
            self.lease.lose()
            raise DatabaseInUse(f"{self.name} has another owner")

    async def _wait_for_partition(self) -> None:
        while (left := self.partitioned_until - self._injector.now()) > 0:
            await asyncio.sleep(left + 0.001)

    def _check_alive(self) -> None:
        if self.dead:
            raise StoreError("the process is dead")

    def _renew(self) -> None:
        if self.dead or self._released:
            return
        if self._injector.now() >= self.partitioned_until:
            if self._db.holder is not self:
                self.lease.lose()
                return
            self._db.leased_until = self._injector.now() + LEASE
            self.lease.extend(self._injector.now())
        asyncio.get_running_loop().call_later(LEASE / 2, self._renew)


def _summary(changes: Changes) -> str:
    words = []
    for table in HISTORY, ACTIONS, VMS, HOSTS, APPLICATIONS:
        for row in changes.put.get(table, ()):
            cells = dict(zip(table.columns, row, strict=True))
            words.append(re.sub(r" \((None)?\)", "", _WORDS[table].format_map(cells)))
    return "; ".join(words + [f"{vm} forgotten" for vm in changes.delete.get(VMS, ())])


_WORDS = {
    HISTORY: "#{id} {state} ({detail})",
    ACTIONS: "#{id} {operation} {vm} {host} {state}",
    VMS: "{id} {state} on {host} {resources}{resizing} ({reason}) ({errand}) "
    "({reserved}) ({reserved_limit})",
    HOSTS: "{id} {standing}",
    APPLICATIONS: "{id} {state} {placeholders}",
}
