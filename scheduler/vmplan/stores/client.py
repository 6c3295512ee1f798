"""A database as another process sees it, whether its owner is alive or not.

A visitor reads in read-only transactions, and writes nothing but rows of the command table.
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
    """Those that have no answer yet."""
    now: float
    """By the owner's clock, which all the stored times go by."""
    format: int
    """The database's own. The rows are in today's, whatever that is."""


class _Backend(Protocol):
    """What differs between the kinds of database."""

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
        """The same database, or its only shard, for one who is to own it."""
        return store_at(self._location, (await self.shards())[0].shard)

    async def snapshot(self, *, whole: bool = False) -> StoredState:
        """What a start would load; or, `whole`, with all of the history and the commands."""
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
        """Refuse the source of a copy, where no controller will start again."""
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
        """What the database's own check of its pages and indexes finds."""
        return await self._backend.integrity_errors()
