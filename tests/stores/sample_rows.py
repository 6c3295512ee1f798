"""Rows that any table takes, and a store held for the length of a block."""

import contextlib

_TEXTS = dict.fromkeys(["operation", "cluster", "name", "follows", "detail"], "it's 雲")


def row(table, key, **cells):
    filled = {**_TEXTS, "state": "ready", "vm": f"vm{key}", "host": "h1", "source": None, **cells}
    return (key, *(filled.get(column, 0.5) for column in table.columns[1:]))


def keys(rows):
    return [row[0] for row in rows]


@contextlib.asynccontextmanager
async def owning(store):
    owner = await store.acquire(0)
    try:
        yield owner
    finally:
        await store.release()
