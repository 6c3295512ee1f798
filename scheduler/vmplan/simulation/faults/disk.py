"""The memory store with a lease, as on PostgreSQL, and each owner's unreliable link to it.

Nothing passes a link whose process is dead, so what the controller does on its way out is lost.
"""

import asyncio
import json
from collections.abc import Callable
from typing import Any

from vmplan.errors import DatabaseInUse, StoreError
from vmplan.simulation.clock import now
from vmplan.simulation.faults.weather import Fault, Weather
from vmplan.state.persistence.rows import dump
from vmplan.state.persistence.tables import (
    ACTIONS,
    COMMANDS,
    HISTORY,
    HOSTS,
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

LEASE = 4.0
Cells = dict[str, Any]


class Disk(MemoryStore):
    def __init__(self, weather: Weather) -> None:
        super().__init__()
        self.holder: Link | None = None
        self.leased_until = 0.0
        self.after_commit: list[Callable[[], None]] = []
        self._weather = weather
        self._answers: dict[int, asyncio.Future[Cells]] = {}

    @property
    def free(self) -> bool:
        return now() >= self.leased_until

    def keys(self, table: Table) -> list[Any]:
        return list(self._tables[table])

    def row(self, table: Table, key: object) -> Cells:
        """Empty if there is none."""
        return dict(zip(table.columns, self._tables[table].get(key, ()), strict=False))

    def rows(self, table: Table) -> list[Cells]:
        return [self.row(table, key) for key in self._tables[table]]

    def standing(self, host: str) -> Cells:
        found: Cells = json.loads(self.row(HOSTS, host).get("standing", "{}"))
        return found

    def occupied(self, host: str) -> Cells:
        found: Cells = json.loads(self.row(HOSTS, host).get("occupied", "{}"))
        return found

    def command(self, kind: str, arguments: Cells) -> asyncio.Future[Cells]:
        """Queue a command as the console does."""
        key = len(self._answers) + 1
        self._tables[COMMANDS][key] = key, kind, dump(arguments), self._weather.clock(), None
        self._answers[key] = answer = asyncio.get_running_loop().create_future()
        return answer

    async def commit(self, changes: Changes, now: float) -> None:
        await super().commit(changes, now)
        if words := _summary(changes):
            self._weather.note(f"commit: {words}")
        for key, *_, answer in changes.put.get(COMMANDS, ()):
            if self._answers[key].done():
                self._weather.fail(f"command {key} ran twice")
            else:
                self._answers[key].set_result(json.loads(answer))
        for check in self.after_commit:
            check()


class Link:
    """One process's `Store`."""

    name = "the simulated store"

    def __init__(self, disk: Disk, weather: Weather) -> None:
        self.lease = Lease(LEASE, now)
        self.dead = False
        self.cut_until = 0.0
        self.on_crash: Callable[[], None] = lambda: None
        self.before_commit: Callable[[], None] = lambda: None
        self._disk = disk
        self._weather = weather
        self._released = False

    def crash(self) -> None:
        self.dead = True
        self.on_crash()

    async def acquire(self, now: float) -> Owner:
        self._check_alive()
        if not self._disk.free:
            raise DatabaseInUse(f"{self.name} is in use")
        await self._disk.release()
        self._disk.holder = self
        self._renew()
        return await self._disk.acquire(now)

    async def release(self) -> None:
        self._released = True
        self.lease.end()
        if self._disk.holder is self and not self.dead and now() >= self.cut_until:
            self._disk.leased_until = 0

    async def load(self) -> Rows:
        await self._read()
        return await self._disk.load()

    async def commands(self) -> list[Row]:
        await self._read()
        return await self._disk.commands()

    async def history(self, query: HistoryQuery) -> list[Row]:
        await self._read()
        return await self._disk.history(query)

    async def commit(self, changes: Changes, now: float) -> None:
        weather = self._weather
        self._check_alive()
        self.before_commit()
        await weather.pause(0, 0.1)
        await self._reach()
        if weather.strikes(Fault.CRASH_BEFORE_COMMIT):
            self.crash()
        self._check_alive()
        if weather.strikes(Fault.COMMIT_LOST):
            raise StoreError("the disk is full")
        await self._disk.commit(changes, now)
        if weather.strikes(Fault.CRASH_AFTER_COMMIT):
            self.crash()
        elif weather.strikes(Fault.COMMIT_LANDED):
            raise StoreError("the connection broke")
        elif weather.strikes(Fault.COMMIT_SLOW):
            # Its success may be heard only when another process has long been the owner.
            self.cut(weather.random.choice((0.2, 0.5, 0.5, 3)) * LEASE)
            await self._sit_out()
        self._check_alive()

    def cut(self, seconds: float) -> None:
        self.cut_until = max(self.cut_until, now() + seconds)

    async def _read(self) -> None:
        await self._reach()
        if self._weather.strikes(Fault.READ_FAILED):
            raise StoreError("the connection broke")

    async def _reach(self) -> None:
        self._check_alive()
        if now() < self.cut_until and self._weather.maybe(0.3):
            raise StoreError("there is no route to the database")
        await self._sit_out()
        self._check_alive()
        if self._disk.holder is not self:
            self.lease.lose()
            raise DatabaseInUse(f"{self.name} has another owner")

    async def _sit_out(self) -> None:
        while (left := self.cut_until - now()) > 0:
            await asyncio.sleep(left + 0.001)

    def _check_alive(self) -> None:
        if self.dead:
            raise StoreError("the process is dead")

    def _renew(self) -> None:
        if self.dead or self._released:
            return
        if now() >= self.cut_until:
            if self._disk.holder is not self:
                self.lease.lose()
                return
            self._disk.leased_until = now() + LEASE
            self.lease.extend(now())
        asyncio.get_running_loop().call_later(LEASE / 2, self._renew)


def _summary(changes: Changes) -> str:
    words = []
    for table in HISTORY, ACTIONS, VMS, HOSTS:
        for row in changes.put.get(table, ()):
            cells = dict(zip(table.columns, row, strict=True))
            words.append(_WORDS[table].format_map(cells).removesuffix(" ()"))
    return "; ".join(words + [f"{vm} forgotten" for vm in changes.delete.get(VMS, ())])


_WORDS = {
    HISTORY: "#{id} {state} ({detail})",
    ACTIONS: "#{id} {operation} {vm} {host} {state}",
    VMS: "{id} {state} on {host} ({errand})",
    HOSTS: "{id} {standing}",
}
