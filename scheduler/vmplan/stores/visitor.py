"""A database as another process sees it, whether its owner is alive or not.

A visitor reads in read-only transactions, and writes nothing but rows of the command table.
"""

import contextlib
import os
from typing import Protocol

import attrs

from vmplan.state.tables import HistoryQuery, Owner, Row, Rows
from vmplan.stores import queries
from vmplan.stores.location import Location, is_postgres
from vmplan.stores.queries import Select
from vmplan.stores.sqlite_site import SqliteSite


@attrs.frozen
class Snapshot:
    rows: Rows
    owner: Owner
    commands: list[Row]
    """Those that have no answer yet."""


class _Site(Protocol):
    """What differs between the kinds of database."""

    name: str

    async def shards(self) -> list[str]: ...

    def reading(self) -> contextlib.AbstractAsyncContextManager[Select]: ...

    async def neighbours(self, select: Select) -> Rows: ...

    async def enqueue(self, kind: str, arguments: str, now: float) -> int: ...

    async def owned(self) -> bool: ...

    async def damage(self) -> list[str]: ...


class Visitor:
    def __init__(self, location: Location, shard: str | None = None) -> None:
        self._location = location
        self.shard = shard
        self._site: _Site
        if is_postgres(location, shard):
            from vmplan.stores.postgres_site import PostgresSite

            self._site = PostgresSite(os.fspath(location), shard)
        else:
            self._site = SqliteSite(location)
        self.name = self._site.name

    async def shards(self) -> list["Visitor"]:
        """A visitor for each shard that this one stands for. A file stands for itself."""
        return [Visitor(self._location, shard) for shard in await self._site.shards()] or [self]

    async def snapshot(self, *, whole: bool = False) -> Snapshot:
        """What a start would load; or, `whole`, with all of the history and the commands."""
        async with self._site.reading() as select:
            epoch, process, seen_at = await queries.read_owner(select, self.name)
            owner = Owner(epoch=epoch, process=process, seen_at=seen_at, alive=await self.owned())
            rows: Rows
            if whole:
                rows = {t: await queries.read_table(select, t) for t in queries.ALL_TABLES}
            else:
                rows = {**await queries.read_rows(select), **await self._site.neighbours(select)}
            return Snapshot(rows, owner, await queries.read_commands(select))

    async def history(self, query: HistoryQuery) -> list[Row]:
        async with self._site.reading() as select:
            return await queries.read_history(select, query)

    async def commands(self) -> list[Row]:
        async with self._site.reading() as select:
            return await queries.read_commands(select)

    async def enqueue(self, kind: str, arguments: str, now: float) -> int:
        return await self._site.enqueue(kind, arguments, now)

    async def answer(self, command_id: int) -> str | None:
        async with self._site.reading() as select:
            rows = await select("SELECT answer FROM commands WHERE id = ?", command_id)
            return rows[0][0] if rows else None

    async def owned(self) -> bool:
        """Whether a process holds the owner's lock, or a lease that has yet to run out."""
        return await self._site.owned()

    async def damage(self) -> list[str]:
        """What the database's own check of its pages and indexes finds."""
        return await self._site.damage()
