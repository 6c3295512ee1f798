"""The SQL that SQLite and PostgreSQL both take. Names are quoted, and `?` marks a parameter."""

from typing import Protocol

from vmplan.errors import InputError
from vmplan.plan.ledger import RECENT
from vmplan.state.tables import COMMANDS, HISTORY, LIVE_TABLES, HistoryQuery, Row, Rows, Table

ALL_TABLES = (*LIVE_TABLES, HISTORY, COMMANDS)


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


def _all_of(table: Table) -> str:
    # SQLite would take a quoted name that stands alone for a string, if the column were lost.
    columns = ", ".join(f"t.{quoted(column)}" for column in table.columns)
    return f"SELECT {columns} FROM {quoted(table.name)} t"


async def read_table(select: Select, table: Table) -> list[Row]:
    return await select(f"{_all_of(table)} ORDER BY 1")


async def read_rows(select: Select) -> Rows:
    rows = {table: await read_table(select, table) for table in LIVE_TABLES}
    return {**rows, HISTORY: (await read_history(select, HistoryQuery(limit=RECENT)))[::-1]}


async def read_history(select: Select, query: HistoryQuery) -> list[Row]:
    filters = query.filters()
    where = " AND ".join(f"? IN ({', '.join(columns)})" for columns, _ in filters) or "TRUE"
    sql = f"{_all_of(HISTORY)} WHERE {where} ORDER BY entry DESC LIMIT ?"
    return await select(sql, *(wanted for _, wanted in filters), query.limit)


async def read_commands(select: Select) -> list[Row]:
    return await select(f"{_all_of(COMMANDS)} WHERE answer IS NULL ORDER BY id")


async def read_owner(select: Select, database: str) -> Row:
    """The epoch, the process, and when it was last heard."""
    for row in await select("SELECT epoch, process, seen_at FROM owner"):
        return row
    raise InputError(f"{database}: it is damaged: its owner's row is lost")
