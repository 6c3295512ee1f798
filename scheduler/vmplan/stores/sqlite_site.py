"""A SQLite file, as a visitor reaches it."""

import contextlib
import functools
import os
import sqlite3
from collections.abc import AsyncIterator

from vmplan.errors import InputError
from vmplan.state.tables import Rows
from vmplan.stores.queries import Select
from vmplan.stores.sqlite_file import SqliteFile, is_busy, select, transaction
from vmplan.stores.store import check_current


class SqliteSite:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = SqliteFile(path)
        self.name = self._file.name

    async def shards(self) -> list[str]:
        return []

    def reading(self) -> contextlib.AbstractAsyncContextManager[Select]:
        return self._visit("ro")

    async def neighbours(self, select: Select) -> Rows:
        return {}

    async def enqueue(self, kind: str, arguments: str, now: float) -> int:
        async with self._visit("rw") as select:
            sql = "INSERT INTO commands (kind, arguments, queued_at) VALUES (?, ?, ?)"
            await select(sql, kind, arguments, now)
            return int((await select("SELECT last_insert_rowid()"))[0][0])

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

    async def damage(self) -> list[str]:
        async with self._visit("ro") as select:
            return [line for (line,) in await select("PRAGMA integrity_check(20)") if line != "ok"]

    @contextlib.asynccontextmanager
    async def _visit(self, mode: str) -> AsyncIterator[Select]:
        file = self._file
        with file.errors():
            if not file.exists():
                raise InputError(f"{self.name}: no such database")
            async with file.connect(mode) as db:
                found = await file.format(db)
                if not found:
                    raise InputError(f"{self.name}: not a vmplan database; it is empty")
                check_current(self.name, found)
                async with transaction(db, "BEGIN" if mode == "ro" else "BEGIN IMMEDIATE"):
                    yield functools.partial(select, db)
