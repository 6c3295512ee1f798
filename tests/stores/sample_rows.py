"""Rows that any table takes, and a store held for the length of a block."""

import contextlib
import functools
import sqlite3

from vmplan.stores import schema

_SAMPLES = {"TEXT": "it's 雲 %s ? \\", "INTEGER": 10**12, "REAL": 0.1 + 0.2}


@functools.cache
def _samples(table):
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript(";".join(schema.MIGRATIONS))
        types = db.execute("SELECT name, type FROM pragma_table_info(?)", [table.name])
        return {column: _SAMPLES[kind] for column, kind in types}


def row(table, key=None, **cells):
    usual = {"state": "ready", "vm": f"vm{key}", "host": "h1", "source": None}
    filled = {**_samples(table), **usual, **cells}
    first, *others = (filled[column] for column in table.columns)
    return (first if key is None else key, *others)


def keys(rows):
    return [row[0] for row in rows]


@contextlib.asynccontextmanager
async def owning(store):
    owner = await store.acquire(0)
    try:
        yield owner
    finally:
        await store.release()
