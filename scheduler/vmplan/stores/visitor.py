"""A database as another process sees it, whether its owner is alive or not.

A visitor reads in read-only transactions, and writes nothing but rows of the command table.
"""

import contextlib
import os
import sqlite3
from collections.abc import AsyncIterator

import aiosqlite
import attrs

from vmplan.errors import InputError
from vmplan.state.tables import HistoryQuery, Owner, Row, Rows
from vmplan.stores import schema
from vmplan.stores.sqlite_file import (
    SqliteFile,
    is_busy,
    read_commands,
    read_history,
    read_rows,
    select,
    transaction,
)


@attrs.frozen
class Snapshot:
    rows: Rows
    owner: Owner
    commands: list[Row]
    """Those that have no answer yet."""


class Visitor:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = SqliteFile(path)
        self.name = self._file.name

    async def snapshot(self) -> Snapshot:
        async with self._visit("ro") as db:
            epoch, process, seen_at = await self._file.owner(db)
            owner = Owner(epoch=epoch, process=process, seen_at=seen_at, alive=await self.owned())
            return Snapshot(await read_rows(db), owner, await read_commands(db))

    async def history(self, query: HistoryQuery) -> list[Row]:
        async with self._visit("ro") as db:
            return await read_history(db, query)

    async def commands(self) -> list[Row]:
        async with self._visit("ro") as db:
            return await read_commands(db)

    async def enqueue(self, kind: str, arguments: str, now: float) -> int:
        async with self._visit("rw") as db:
            sql = "INSERT INTO commands (kind, arguments, queued_at) VALUES (?, ?, ?)"
            await select(db, sql, kind, arguments, now)
            return int((await select(db, "SELECT last_insert_rowid()"))[0][0])

    async def answer(self, command_id: int) -> str | None:
        async with self._visit("ro") as db:
            rows = await select(db, "SELECT answer FROM commands WHERE id = ?", command_id)
            return rows[0][0] if rows else None

    async def owned(self) -> bool:
        """Whether a process holds the owner's lock."""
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

    @contextlib.asynccontextmanager
    async def _visit(self, mode: str) -> AsyncIterator[aiosqlite.Connection]:
        file = self._file
        with file.errors():
            if not file.exists():
                raise InputError(f"{self.name}: no such database")
            async with file.connect(mode) as db:
                found = await file.format(db)
                if not found:
                    raise InputError(f"{self.name}: not a vmplan database; it is empty")
                if found < len(schema.MIGRATIONS):
                    raise InputError(
                        f"{self.name}: it has the older format {found}; "
                        "a controller of this version upgrades it when it starts"
                    )
                async with transaction(db, "BEGIN" if mode == "ro" else "BEGIN IMMEDIATE"):
                    yield db
