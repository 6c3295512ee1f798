"""The `DatabaseClient` of a SQLite file."""

import contextlib
import functools
import os
import sqlite3
from collections.abc import AsyncIterator

from vmplan.errors import InputError
from vmplan.stores.client import DatabaseClient
from vmplan.stores.queries import Reader
from vmplan.stores.sqlite_file import SqliteFile, is_busy, select, transaction


class SqliteClient(DatabaseClient):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = SqliteFile(path)
        self.location = self.name = self._file.name

    async def enqueue(self, kind: str, arguments: str, now: float) -> int:
        async with self._transaction("rw") as reader:
            sql = "INSERT INTO commands (kind, arguments, queued_at) VALUES (?, ?, ?)"
            await reader.select(sql, kind, arguments, now)
            return int((await reader.select("SELECT last_insert_rowid()"))[0][0])

    async def owned(self) -> bool:
        with self._file.errors():
            if not self._file.lock_path.exists():
                return False
            async with self._file.connect("ro", lock=True, timeout=0) as lock:
                try:
                    await select(lock, "SELECT count(*) FROM sqlite_master")
                except sqlite3.OperationalError as error:
                    if is_busy(error):
                        return True
                    raise
            return False

    async def integrity_errors(self) -> list[str]:
        async with self._transaction() as reader:
            found = await reader.select("PRAGMA integrity_check(20)")
            return [line for (line,) in found if line != "ok"]

    @contextlib.asynccontextmanager
    async def _transaction(self, mode: str = "ro") -> AsyncIterator[Reader]:
        file = self._file
        with file.errors():
            if not file.exists():
                raise InputError(f"{self.name}: no such database")
            await file.check_log()
            begin = "BEGIN" if mode == "ro" else "BEGIN IMMEDIATE"
            async with file.connect(mode) as db:
                if not await file.format(db):
                    raise InputError(f"{self.name}: not a vmplan database; it is empty")
                async with transaction(db, begin):
                    # Read the format again: an owner may have upgraded the file meanwhile.
                    yield Reader(functools.partial(select, db), await file.format(db))
