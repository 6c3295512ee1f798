"""A database file as any other program sees it."""

import contextlib
import sqlite3


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()
