"""Databases as each release left them, dumped as SQL, and their loading into either store."""

import contextlib
import sqlite3
from pathlib import Path

from tests.stores.postgres_rig import Database
from tests.stores.raw_sql import sql
from tests.stores.sample_rows import owning
from vmplan.stores import postgres_schema, schema
from vmplan.stores.location import client_at, is_postgres, store_at

DUMPS = {path.stem: path for path in sorted(Path(__file__).parent.glob("format_*.sql"))}

_ONLY_IN_POSTGRES = [
    "ALTER TABLE owner ADD serial bigint NOT NULL DEFAULT 0",
    "ALTER TABLE owner ADD lease float8 NOT NULL DEFAULT 0",
]
"""What each format added besides its migration."""


def format_of(dump):
    return int(dump.stem.split("_")[1])


def load(dump, location):
    """Fill an unused database of either kind, and return its location."""
    path = ":memory:" if is_postgres(location) else location
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(dump.read_text(encoding="utf-8"))
        if is_postgres(location):
            _into_postgres(db, format_of(dump))
    return location


def _into_postgres(db, number):
    with Database("postgres").connect() as server:
        server.execute(f"{postgres_schema.REGISTRY}; CREATE SCHEMA vmplan_default")
        for migration in schema.MIGRATIONS[:number]:
            server.execute(postgres_schema.translated(migration))
        server.execute(";".join(_ONLY_IN_POSTGRES[:number]))
        server.execute("DELETE FROM owner")
        server.execute("INSERT INTO vmplan.shards (name, format) VALUES ('default', %s)", [number])
        tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
        for (table,) in db.execute(tables):
            for row in db.execute(f"SELECT * FROM {table}"):
                server.execute(f"INSERT INTO {table} VALUES ({','.join(['%s'] * len(row))})", row)


def layout(location):
    """Every table, column and index."""
    if not is_postgres(location):
        return sql(location, "SELECT name, sql FROM sqlite_master ORDER BY 1")
    return Database("postgres").sql(
        "SELECT concat_ws(' ', table_name, column_name, ordinal_position, data_type, is_nullable,"
        " collation_name, column_default) FROM information_schema.columns"
        " WHERE table_schema = 'vmplan_default'"
        " UNION SELECT indexdef FROM pg_indexes WHERE schemaname = 'vmplan_default' ORDER BY 1"
    )


async def found_in(location):
    """The database's format, and all its rows."""
    snapshot = await client_at(location).snapshot(whole=True)
    return snapshot.format, snapshot.rows


async def upgrade(location):
    async with owning(store_at(location)):
        pass
