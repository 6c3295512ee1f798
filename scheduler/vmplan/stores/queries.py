"""The SQL that SQLite and PostgreSQL both take. Names are quoted, and `?` marks a parameter."""

import time
from collections.abc import Iterable
from typing import Protocol

import attrs

from vmplan.errors import InputError, at
from vmplan.plan.recent import RECENT
from vmplan.state.persistence import staleness
from vmplan.state.persistence.tables import (
    COMMANDS,
    EVENTS,
    HISTORY,
    LIVE_TABLES,
    SETTINGS,
    HistoryQuery,
    Row,
    Rows,
    Table,
)
from vmplan.stores import schema

_KEYS_AT_ONCE = 500


class Select(Protocol):
    async def __call__(self, sql: str, /, *parameters: object) -> list[Row]: ...


def quoted(*names: str) -> str:
    return ", ".join(f'"{name}"' for name in names)


def upsert(table: Table, rows: str) -> str:
    # Not INSERT OR REPLACE, which would settle a clash on a unique index by deleting the other row.
    key, *others = map(quoted, table.columns)
    updates = ", ".join(f"{column} = excluded.{column}" for column in others)
    return (
        f"INSERT INTO {quoted(table.name)} ({quoted(*table.columns)}) {rows}"
        f" ON CONFLICT ({key}) DO {f'UPDATE SET {updates}' if others else 'NOTHING'}"
    )


def delete(table: Table, condition: str) -> str:
    return f"DELETE FROM {quoted(table.name)} WHERE {quoted(table.columns[0])} {condition}"


@attrs.frozen
class Reader:
    """Reads the tables in the latest format. An older database's missing columns get defaults."""

    select: Select
    format: int = attrs.Factory(lambda: len(schema.MIGRATIONS))

    async def table(self, table: Table) -> list[Row]:
        return await self._read(table, "ORDER BY 1")

    async def with_keys(self, table: Table, keys: Iterable[object]) -> list[Row]:
        found, wanted = [], list(keys)
        for start in range(0, len(wanted), _KEYS_AT_ONCE):
            some = wanted[start : start + _KEYS_AT_ONCE]
            clauses = f"WHERE {quoted(table.columns[0])} IN ({', '.join('?' * len(some))})"
            found += await self._read(table, clauses, *some)
        return found

    async def after(self, table: Table, key: object, limit: int) -> list[Row]:
        """The rows that follow a key, or with None the first."""
        if key is None:
            return await self._read(table, "ORDER BY 1 LIMIT ?", limit)
        clauses = f"WHERE {quoted(table.columns[0])} > ? ORDER BY 1 LIMIT ?"
        return await self._read(table, clauses, key, limit)

    async def last_events(self, count: int) -> list[Row]:
        """The pages that hold the last `count` events, and always the last page."""
        clauses = "WHERE last_seq >= (SELECT max(last_seq) FROM events) - ? ORDER BY 1"
        return await self._read(EVENTS, clauses, count)

    async def rows(self, events: int = 0) -> Rows:
        """The rows that a controller loads when it starts."""
        rows = {table: await self.table(table) for table in LIVE_TABLES}
        rows[EVENTS] = await self.last_events(events)
        return {**rows, HISTORY: (await self.history(HistoryQuery(limit=RECENT)))[::-1]}

    async def history(self, query: HistoryQuery) -> list[Row]:
        if query.image is not None and "image" not in schema.columns(self.format, HISTORY.name):
            return []
        filters = query.filters()
        where = " AND ".join(f"? IN ({', '.join(columns)})" for columns, _ in filters) or "TRUE"
        parameters = [wanted for _, wanted in filters]
        if query.ids is not None:
            where += " AND id >= ? AND id < ?"
            parameters += [query.ids.start, query.ids.stop]
        clauses = f"WHERE {where} ORDER BY entry DESC LIMIT ?"
        return await self._read(HISTORY, clauses, *parameters, query.limit)

    async def events(self, after: int, until: int) -> list[Row]:
        clauses = "WHERE last_seq > ? AND last_seq <= ? ORDER BY 1"
        return await self._read(EVENTS, clauses, after, until)

    async def commands(self) -> list[Row]:
        return await self._read(COMMANDS, "WHERE answer IS NULL ORDER BY id")

    async def _read(self, table: Table, clauses: str, *parameters: object) -> list[Row]:
        # Qualified, because SQLite reads the bare quoted name of a missing column as a string.
        cells = {column: f"t.{quoted(column)}" for column in table.columns}
        if self.format < len(schema.MIGRATIONS):
            if not (present := schema.columns(self.format, table.name)):
                return []
            defaults = schema.columns(len(schema.MIGRATIONS), table.name)
            cells |= {column: defaults[column] for column in cells if column not in present}
        sql = f"SELECT {', '.join(cells.values())} FROM {quoted(table.name)} t {clauses}"
        return await self.select(sql, *parameters)


async def epochs_to_skip(select: Select, database: str) -> int:
    """Zero, unless this is the first start after a restore."""
    settings = await Reader(select).table(SETTINGS)
    with at(database):
        stale = staleness.mark_of({SETTINGS: settings})
    return stale.skip(time.time()) if stale and stale.copied_to is None else 0


async def read_owner(select: Select, database: str) -> Row:
    """The owner's epoch, its process, and the time of its last commit."""
    for row in await select("SELECT epoch, process, seen_at FROM owner"):
        return row
    raise InputError(f"{database}: it is damaged: its owner's row is lost")
