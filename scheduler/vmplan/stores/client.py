"""Access to a database from a process that does not own it, such as the console.

A client works whether or not the owner is alive. It reads in read-only transactions, and writes
only to the commands table.
"""

import contextlib
import os
import time
from typing import Protocol

import attrs

from vmplan.errors import InputError, at
from vmplan.state.persistence import staleness
from vmplan.state.persistence.tables import SETTINGS, HistoryQuery, Owner, Row, Rows
from vmplan.stores import queries
from vmplan.stores.clock import stored_time
from vmplan.stores.location import Location, is_postgres, store_at
from vmplan.stores.queries import Reader, Select
from vmplan.stores.sqlite_backend import SqliteBackend
from vmplan.stores.store import Store


@attrs.frozen
class StoredState:
    rows: Rows
    owner: Owner
    commands: list[Row]
    """The queued commands that have no answer yet."""
    now: float
    """The time on the owner's clock, which all the stored times are measured by."""
    format: int
    """The database's schema version. `rows` are always in the latest format."""


class _Backend(Protocol):
    """The part of a client that differs between SQLite and PostgreSQL."""

    name: str

    async def shards(self) -> list[str]: ...

    def reading(self) -> contextlib.AbstractAsyncContextManager[Reader]: ...

    async def server_time(self, select: Select) -> float | None: ...

    async def other_shards(self, select: Select) -> Rows: ...

    async def enqueue(self, kind: str, arguments: str, now: float) -> int: ...

    async def owned(self) -> bool: ...

    async def integrity_errors(self) -> list[str]: ...


class DatabaseClient:
    def __init__(self, location: Location, shard: str | None = None) -> None:
        self._location = location
        self.shard = shard
        self._backend: _Backend
        if is_postgres(location, shard):
            from vmplan.stores.postgres_backend import PostgresBackend

            self._backend = PostgresBackend(os.fspath(location), shard)
        else:
            self._backend = SqliteBackend(location)
        self.name = self._backend.name

    async def shards(self) -> list["DatabaseClient"]:
        """A client for each shard that this one covers. A SQLite file is its own only shard."""
        names = await self._backend.shards()
        return [DatabaseClient(self._location, shard) for shard in names] or [self]

    async def store(self) -> Store:
        """A store on the same database, or its only shard, for a caller that will own it."""
        return store_at(self._location, (await self.shards())[0].shard)

    async def snapshot(self, *, whole: bool = False) -> StoredState:
        """The rows that a controller loads. `whole` adds the full history and all commands."""
        async with self._backend.reading() as reader:
            epoch, process, seen_at = await queries.read_owner(reader.select, self.name)
            owner = Owner(epoch=epoch, process=process, seen_at=seen_at, alive=await self.owned())
            rows: Rows
            if whole:
                rows = {table: await reader.table(table) for table in queries.ALL_TABLES}
            else:
                rows = {**await reader.rows(), **await self._backend.other_shards(reader.select)}
            commands = await reader.commands()
            server_time = await self._backend.server_time(reader.select)
        with at(self.name):
            now = stored_time(rows, server_time) or time.time()
        return StoredState(rows, owner, commands, now, reader.format)

    async def history(self, query: HistoryQuery) -> list[Row]:
        async with self._backend.reading() as reader:
            return await reader.history(query)

    async def commands(self) -> list[Row]:
        async with self._backend.reading() as reader:
            return await reader.commands()

    async def check_usable(self) -> None:
        """Refuse a database that `vmplan copy` has retired, since no controller will run on it."""
        async with self._backend.reading() as reader:
            settings = await reader.table(SETTINGS)
        with at(self.name):
            if why := staleness.refusal({SETTINGS: settings}):
                raise InputError(why)

    async def enqueue(self, kind: str, arguments: str, now: float) -> int:
        return await self._backend.enqueue(kind, arguments, now)

    async def answer(self, command_id: int) -> str | None:
        async with self._backend.reading() as reader:
            rows = await reader.select("SELECT answer FROM commands WHERE id = ?", command_id)
            return rows[0][0] if rows else None

    async def owned(self) -> bool:
        """Whether a process holds the owner's lock, or a lease that has yet to run out."""
        return await self._backend.owned()

    async def integrity_errors(self) -> list[str]:
        """The problems that the database's own check of its pages and indexes finds."""
        return await self._backend.integrity_errors()
