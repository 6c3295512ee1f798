"""The SQLite store: WAL mode with full sync, and one owner at a time.

The owner holds an exclusive SQLite lock on an empty file beside the database, which the system
frees however the process ends. Should that lock be defeated, the epoch still fences the old owner.
"""

import contextlib
import functools
import math
import os
import sqlite3
from collections.abc import AsyncIterator, Iterator
from typing import Any

import aiosqlite
import anyio

from vmplan.errors import Closed, DatabaseInUse, InputError, StoreError
from vmplan.state.persistence.tables import Changes, HistoryQuery, Owner, Row, Rows, Table
from vmplan.stores import queries, schema
from vmplan.stores.sqlite_file import SqliteFile, is_busy, on_connection_thread, select, transaction
from vmplan.stores.store import this_process

_LOCK_TIMEOUT = 0.25
"""Long enough to outlast a console that is testing the lock."""
_WAL_BYTES = 8 << 20
"""The size that the WAL is truncated to on a reset: twice what it grows between checkpoints."""
_NULL = math.nan
"""SQLite stores NaN as NULL, and Python binds it five times as fast as None."""
_ROWS_PER_STATEMENT = 32
"""Rows in one statement. Each statement releases the GIL, and may have to wait to get it back."""


class SqliteStore:
    _db: aiosqlite.Connection

    def __init__(self, path: str | os.PathLike[str], after: int = 0) -> None:
        self._after = after
        self._file = SqliteFile(path)
        self.name = self._file.name
        self.upgrades = True
        """Whether `acquire` migrates the file to the latest format, and to WAL mode."""
        self._held = contextlib.AsyncExitStack()
        self._owned = False
        self._connection_lock = anyio.Lock(fast_acquire=True)
        """Keeps a reader of the history or the events out of the writer's open transaction."""
        self._readers = anyio.Lock()
        """Lets at most one reader queue ahead of the writer."""

    async def acquire(self, now: float) -> Owner:
        file = self._file
        process = this_process()
        with file.errors():
            holder = await self._check_file()
            async with contextlib.AsyncExitStack() as held:
                for path in file.path, file.lock_path:
                    # Closing a file that exists would drop this process's locks on it.
                    with contextlib.suppress(FileExistsError):
                        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
                lock = await held.enter_async_context(
                    file.connect("rw", lock=True, timeout=_LOCK_TIMEOUT)
                )
                try:
                    await lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
                except sqlite3.OperationalError as error:
                    if is_busy(error):
                        raise DatabaseInUse(f"{self.name}: in use by {holder}") from None
                    raise
                db = self._db = await held.enter_async_context(file.connect("rw"))
                self._reader = queries.Reader(functools.partial(select, db))
                await db.executescript(
                    f"PRAGMA synchronous = FULL; PRAGMA journal_size_limit = {_WAL_BYTES}"
                )
                if self.upgrades:
                    await db.executescript("PRAGMA journal_mode = WAL")
                    await self._migrate()
                async with transaction(db, "BEGIN IMMEDIATE"):
                    step = 1 + await queries.epochs_to_skip(self._reader.select, self.name)
                    bump = "UPDATE owner SET epoch = max(epoch, ?) + ?, process = ?, seen_at = ?"
                    await select(db, bump, self._after, step, process, now)
                    ((self._epoch,),) = await select(db, "SELECT epoch FROM owner")
                self._identity = file.path.stat()
                self._held, self._owned = held.pop_all(), True
        return Owner(epoch=self._epoch, process=process, alive=True, seen_at=now)

    async def release(self) -> None:
        self._owned = False
        async with self._connection_lock:
            await self._held.aclose()

    async def load(self) -> Rows:
        with self._file.errors():
            async with self._connection_lock, transaction(self._db):
                return await self._reader.rows()

    async def commit(self, changes: Changes, now: float) -> None:
        if not self._owned:
            raise StoreError(f"{self.name} is not open")
        with self._file.errors(StoreError):
            async with self._connection_lock:
                await on_connection_thread(self._db, functools.partial(self._write, changes, now))

    async def commands(self) -> list[Row]:
        with self._file.errors(StoreError):
            async with self._connection_lock:
                return await self._reader.commands()

    async def history(self, query: HistoryQuery) -> list[Row]:
        async with self._reading() as reader:
            return await reader.history(query)

    async def events(self, after: int, until: int) -> list[Row]:
        async with self._reading() as reader:
            return await reader.events(after, until)

    @contextlib.asynccontextmanager
    async def _reading(self) -> AsyncIterator[queries.Reader]:
        with self._file.errors():
            async with self._readers, self._connection_lock:
                if not self._owned:
                    raise Closed(f"{self.name} is closed")
                yield self._reader

    def _write(self, changes: Changes, now: float, db: sqlite3.Connection) -> None:
        # SQLite would go on writing to a deleted file, and lose it all at the close.
        try:
            if not os.path.samestat(self._identity, os.stat(self._file.path)):
                raise StoreError(f"{self.name}: the file was replaced while it was open")
        except FileNotFoundError:
            raise StoreError(f"{self.name}: the file was deleted while it was open") from None
        db.execute("BEGIN IMMEDIATE")
        try:
            fence = "UPDATE owner SET seen_at = ? WHERE epoch = ?"
            if not db.execute(fence, (now, self._epoch)).rowcount:
                raise DatabaseInUse(f"{self.name}: another process has taken it over")
            for table, keys in changes.delete.items():
                for chunk in _chunks(keys):
                    db.execute(_delete(table, len(chunk)), chunk)
            for table, rows in changes.put.items():
                for chunk in _chunks(rows):
                    cells = [_NULL if cell is None else cell for row in chunk for cell in row]
                    db.execute(_upsert(table, len(chunk)), cells)
            for table, last in changes.trim.items():
                db.execute(queries.delete(table, "<= ?"), (last,))
            db.execute("COMMIT")
        finally:
            # Left open, a failed transaction would become part of the next commit.
            db.rollback()

    async def _check_file(self) -> str:
        """Refuse a file that we must not touch. Returns who owned it last."""
        file = self._file
        if not file.path.parent.is_dir():
            raise InputError(f"{self.name}: the folder {file.path.parent} does not exist")
        if file.exists():
            await file.check_log()
            # With a WAL, open read-only, so as not to checkpoint a file that may not be ours. With
            # none, a read-only connection would leave one behind, and could not roll back a first
            # start that was killed.
            async with file.connect("ro" if file.log_path.exists() else "rw") as db:
                if await file.format(db):
                    read = functools.partial(select, db)
                    _, process, _ = await queries.read_owner(read, self.name)
                    return str(process) or "another process"
        return "another process"

    async def _migrate(self) -> None:
        if (found := await self._file.format(self._db)) < len(schema.MIGRATIONS):
            await self._db.executescript(schema.upgrade(found, len(schema.MIGRATIONS)))


def _chunks(rows: list[Any]) -> Iterator[list[Any]]:
    return (
        rows[start : start + _ROWS_PER_STATEMENT]
        for start in range(0, len(rows), _ROWS_PER_STATEMENT)
    )


def _placeholders(count: int) -> str:
    return f"({', '.join('?' * count)})"


@functools.cache
def _upsert(table: Table, count: int) -> str:
    rows = [_placeholders(len(table.columns))] * count
    return queries.upsert(table, f"VALUES {', '.join(rows)}")


@functools.cache
def _delete(table: Table, count: int) -> str:
    return queries.delete(table, f"IN {_placeholders(count)}")
