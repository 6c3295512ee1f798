"""Access to a database from a process that does not own it, such as the console.

A client works whether or not the owner is alive. It reads in read-only transactions, and writes
only to the commands table.
"""

import abc
import contextlib
import time
from collections.abc import Awaitable, Callable

import attrs

from vmplan.errors import InputError, at
from vmplan.state.persistence import staleness
from vmplan.state.persistence.mirror import Mirror
from vmplan.state.persistence.tables import (
    ALL_TABLES,
    SETTINGS,
    HistoryQuery,
    Owner,
    Row,
    Rows,
    Table,
)
from vmplan.state.state import State
from vmplan.stores.clock import stored_time
from vmplan.stores.queries import Reader, Select, quoted, read_owner


@attrs.frozen(repr=False)
class StoredState:
    """The rows that a client has read. No repr, since `asyncio.run` takes that of its result."""

    rows: Rows
    owner: Owner
    commands: list[Row]
    """The queued commands that have no answer yet."""
    now: float
    """The time on the owner's clock, which all the stored times are measured by."""
    format: int
    """The database's schema version. `rows` are always in the latest format."""


@attrs.frozen(repr=False)
class Replica(StoredState):
    state: State
    """A private copy of the controller's state, as last committed."""


def note_retirement(state: State, stored: Rows) -> None:
    """Raise an alert in a replica if no controller will run on its database again."""
    if refusal := staleness.refusal(stored):
        state.alerts["retired"] = refusal


class DatabaseClient(abc.ABC):
    """Made by `location.client_at`. The defaults suit a database with no shards and no server."""

    location: str
    name: str
    shard: str | None = None

    async def shards(self) -> list["DatabaseClient"]:
        """A client for each shard that this one covers."""
        return [self]

    async def snapshot(self, *, whole: bool = False, events: int = 0) -> StoredState:
        """Read the rows that a controller loads, and the last `events` events.

        `whole` adds all history, events and commands.
        """

        async def tables(reader: Reader) -> Rows:
            if whole:
                return {table: await reader.table(table) for table in ALL_TABLES}
            return {**await reader.rows(events), **await self._other_shards(reader.select)}

        return await self.read(tables)

    async def read(self, tables: Callable[[Reader], Awaitable[Rows]]) -> StoredState:
        """The rows that `tables` chooses, the settings among them, as of one commit."""
        async with self._transaction() as reader:
            epoch, process, seen_at = await read_owner(reader.select, self.name)
            owner = Owner(epoch=epoch, process=process, seen_at=seen_at, alive=await self.owned())
            rows = await tables(reader)
            commands = await reader.commands()
            server_time = await self._server_time(reader.select)
        with at(self.name):
            now = stored_time(rows, server_time) or time.time()
        return StoredState(rows, owner, commands, now, reader.format)

    async def replica(self, *, whole: bool = False) -> Replica:
        """A snapshot, and the state that it holds. A damaged database is refused."""
        snapshot = await self.snapshot(whole=whole)
        with at(self.name):
            state = Mirror(snapshot.rows, snapshot.now).state
            note_retirement(state, snapshot.rows)
        return Replica(**attrs.asdict(snapshot, recurse=False), state=state)

    async def history(self, query: HistoryQuery) -> list[Row]:
        async with self._transaction() as reader:
            return await reader.history(query)

    async def commands(self) -> list[Row]:
        async with self._transaction() as reader:
            return await reader.commands()

    async def check_usable(self) -> None:
        """Refuse a database that `vmplan copy` has retired, since no controller will run on it."""
        async with self._transaction() as reader:
            settings = await reader.table(SETTINGS)
        with at(self.name):
            if why := staleness.refusal({SETTINGS: settings}):
                raise InputError(why)

    async def owners_time(self) -> float:
        """What the owner's clock reads, by which it judges the age of a queued command."""

        async def settings(reader: Reader) -> Rows:
            return {SETTINGS: await reader.table(SETTINGS)}

        stored = await self.read(settings)
        # An embedder's own clock leaves no stamp, and may be ahead of this machine's.
        return max(stored.now, stored.owner.seen_at)

    async def answer(self, command_id: int) -> str | None:
        async with self._transaction() as reader:
            rows = await reader.select("SELECT answer FROM commands WHERE id = ?", command_id)
            return rows[0][0] if rows else None

    async def names(self, table: Table, column: str, start: str, most: int) -> list[str]:
        """Up to `most` of a column's values that begin with `start`, the greatest among them."""
        async with self._transaction() as reader:
            name = quoted(column)
            matches = f"FROM {quoted(table.name)} WHERE substr({name}, 1, {len(start)}) = ?"
            found = await reader.select(
                f"SELECT DISTINCT {name} {matches} ORDER BY 1 LIMIT ?", start, most
            )
            if len(found) == most:
                found[-1:] = await reader.select(f"SELECT max({name}) {matches}", start)
        return [name for (name,) in found]

    @abc.abstractmethod
    async def enqueue(self, kind: str, arguments: str, now: float) -> int:
        """Queue a command for the owner, and return its ID."""

    @abc.abstractmethod
    async def owned(self) -> bool:
        """Whether a process holds the owner's lock, or a lease that has yet to run out."""

    async def integrity_errors(self) -> list[str]:
        """The problems in a file's pages and indexes. A server checks its own."""
        return []

    @abc.abstractmethod
    def _transaction(self) -> contextlib.AbstractAsyncContextManager[Reader]:
        """A read-only transaction."""

    async def _server_time(self, select: Select) -> float | None:
        return None

    async def _other_shards(self, select: Select) -> Rows:
        return {}
