"""Opening and checking a SQLite file. The owner's store and the clients share this.

A file that is not ours, or is of a newer format, is refused before anything is written.
"""

import asyncio
import contextlib
import os
import queue
import sqlite3
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import cast

import aiosqlite
import anyio

from vmplan.errors import InputError, StoreError, VmplanError
from vmplan.state.persistence.tables import Row
from vmplan.stores import schema
from vmplan.stores.store import check_not_newer

BUSY_TIMEOUT = 10.0
_MODE_BYTES, _ROLLBACK_MODE = slice(18, 20), b"\1\1"
"""Where the file's header has its journal mode, and what is there if that is not WAL."""


class _Connection(sqlite3.Connection):
    """Runs a function passed as a script: aiosqlite has no other public way onto its thread."""

    def executescript(
        self, script: str | Callable[[sqlite3.Connection], None], /
    ) -> sqlite3.Cursor:
        if isinstance(script, str):
            return super().executescript(script)
        script(self)
        return self.cursor()


async def on_connection_thread(
    db: aiosqlite.Connection, work: Callable[[sqlite3.Connection], None]
) -> None:
    """Run several statements in one trip to the connection's thread, since trips are slow."""
    await db.executescript(work)


class SqliteFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        if not self.name or "\0" in self.name:
            raise InputError(f"{self.name!r} is not a path for a database")
        self.path = Path(os.path.realpath(self.name))
        self.lock_path = self.path.with_name(self.path.name + "-lock")
        self.log_path = self.path.with_name(self.path.name + "-wal")
        self._checked: os.stat_result | None = None

    @contextlib.contextmanager
    def errors(self, bad_file: type[VmplanError] = InputError) -> Iterator[None]:
        """Translate SQLite and OS errors. A corrupt or foreign file raises `bad_file`."""
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_NOTADB:
                raise bad_file(f"{self.name}: not a vmplan database") from None
            if code == sqlite3.SQLITE_CORRUPT:
                raise bad_file(f"{self.name}: it is damaged: {error}") from None
            cause = getattr(error, "strerror", None) or error
            if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
                cause = self._permission_problem() or cause
            raise StoreError(f"{self.name}: {cause}") from error

    def _permission_problem(self) -> str | None:
        files = [f"{self.path}{ending}" for ending in ("", "-lock", "-wal", "-shm")]
        for mode, verb in (os.R_OK, "read"), (os.W_OK, "write"):
            for path in [*files, str(self.path.parent)]:
                if os.path.exists(path) and not os.access(path, mode):
                    return f"this user may not {verb} {path}; run as the controller's user"
        return None

    @contextlib.asynccontextmanager
    async def connect(
        self, mode: str, *, lock: bool = False, timeout: float = BUSY_TIMEOUT
    ) -> AsyncIterator[aiosqlite.Connection]:
        uri = f"{(self.lock_path if lock else self.path).as_uri()}?mode={mode}"
        if mode == "ro" and not (
            lock or self.log_path.exists() or os.access(self.path.parent, os.W_OK)
        ):
            # No owner has it open, and this user could not make the files that SQLite shares.
            uri += "&immutable=1"
        worker: queue.SimpleQueue[threading.Thread] = queue.SimpleQueue()

        def open_file() -> sqlite3.Connection:
            worker.put(threading.current_thread())
            return sqlite3.connect(
                uri,
                uri=True,
                timeout=timeout,
                isolation_level=None,
                factory=_Connection,
                cached_statements=512,
            )

        db = aiosqlite.Connection(open_file, iter_chunk_size=64)
        try:
            try:
                with anyio.CancelScope(shield=True):
                    await db
                yield db
            finally:
                # An unclosed connection's thread would hang the interpreter's exit.
                with anyio.CancelScope(shield=True):
                    await db.close()
        except BaseException:
            _keep_loop_open_for(worker)
            raise

    def exists(self) -> bool:
        if self.path.exists() and not self.path.is_file():
            raise InputError(f"{self.name}: not a vmplan database, nor a regular file")
        return self.path.exists()

    async def check_log(self) -> None:
        """Refuse a backup that lies beside another database's WAL, which SQLite would replay.

        A database that has a WAL of its own is in WAL mode, and a backup is not.
        """
        try:
            found, logged = self.path.stat(), self.log_path.stat().st_size > 0
        except FileNotFoundError:
            return
        if not logged or (self._checked and os.path.samestat(self._checked, found)):
            return
        if await asyncio.to_thread(self._lacks_wal_mode):
            raise InputError(
                f"{self.name}: {self.log_path} is the log of the database that this file replaced, "
                f"and would damage it; move that log and {self.path}-shm to another folder"
            )
        self._checked = found

    def _lacks_wal_mode(self) -> bool:
        """Read the header through SQLite: closing the file ourselves would drop our locks."""
        uri = f"{self.path.as_uri()}?immutable=1"  # This ignores the log.
        try:
            with contextlib.closing(sqlite3.connect(uri, uri=True)) as db:
                return db.serialize()[_MODE_BYTES] == _ROLLBACK_MODE
        except sqlite3.Error:  # During a checkpoint, the file is unreadable without its WAL.
            return False

    async def format(self, db: aiosqlite.Connection) -> int:
        """The format of one of our databases, or zero for an empty file."""
        ((application, version, objects),) = await select(
            db,
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version",
        )
        # SQLite takes a file of a single byte for an empty database.
        if not (application or version or objects) and self.path.stat().st_size != 1:
            return 0
        if application != schema.APPLICATION_ID:
            raise InputError(f"{self.name}: not a vmplan database")
        return check_not_newer(self.name, version)


def _keep_loop_open_for(worker: queue.SimpleQueue[threading.Thread]) -> None:
    """Have `asyncio.run`, which waits for its executor, wait for a connection's thread too.

    After a failure or a cancellation that thread may still owe the loop an answer, and it prints a
    traceback if the loop is closed.
    """

    def join() -> None:
        with contextlib.suppress(queue.Empty):  # The system refused to start it.
            worker.get(timeout=1).join()

    with contextlib.suppress(RuntimeError):  # The executor is shut down, or has no thread to give.
        asyncio.get_running_loop().run_in_executor(None, join)


@contextlib.asynccontextmanager
async def transaction(db: aiosqlite.Connection, begin: str = "BEGIN") -> AsyncIterator[None]:
    try:
        await db.execute_fetchall(begin)
        yield
        await db.commit()
    except BaseException:
        # Left open, a failed transaction would become part of the next commit.
        with anyio.CancelScope(shield=True):
            await db.rollback()
        raise


def is_busy(error: sqlite3.Error) -> bool:
    return error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY


class _Unlogged(tuple[object, ...]):
    """Parameters that aiosqlite's debug log does not show. They may hold users' data."""

    def __repr__(self) -> str:
        return "(...)"


async def select(db: aiosqlite.Connection, sql: str, /, *parameters: object) -> list[Row]:
    return cast("list[Row]", await db.execute_fetchall(sql, _Unlogged(parameters)))
