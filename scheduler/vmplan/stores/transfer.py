"""Backing up, copying and restoring a whole database.

Of two databases with the same past, only one may go on sending actions. The other is marked as
stale: see `vmplan.state.persistence.staleness`.
"""

import contextlib
import os
import sqlite3
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

import attrs

from vmplan.errors import DatabaseInUse, InputError, StoreError, VmplanError, at
from vmplan.state.persistence import staleness
from vmplan.state.persistence.tables import HISTORY, LIVE_TABLES, SETTINGS, Changes, Owner, Table
from vmplan.stores import queries, schema
from vmplan.stores.client import DatabaseClient, StoredState
from vmplan.stores.location import Location, is_postgres, store_at
from vmplan.stores.sqlite import SqliteStore
from vmplan.stores.store import Store


async def back_up(source: DatabaseClient, file: Path, now: float) -> StoredState:
    """Back up to a new SQLite file, atomically, while the source's owner keeps running."""
    # SQLite would replay a WAL that another database has left into the backup.
    for taken in file, f"{file}-wal":
        if os.path.lexists(taken):
            raise InputError(f"{taken}: it exists; a backup needs a new name")
    if not file.parent.is_dir():
        raise InputError(f"{file}: the folder {file.parent} does not exist")
    snapshot = await source.replica(whole=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".vmplan-backup-", dir=file.parent) as folder:
            draft = Path(folder, file.name)
            _write_file(snapshot, staleness.restored(snapshot.rows, snapshot.commands, now), draft)
            _publish(draft, file)
    except (OSError, sqlite3.Error) as error:
        raise StoreError(f"{file}: {getattr(error, 'strerror', error)}") from None
    return snapshot


async def copy(
    source: DatabaseClient, target: Location, shard: str | None, now: float
) -> StoredState:
    """Copy a database that has no owner into an unused one, and retire the source.

    A source that is a backup is not retired, since any controller that uses it starts paused.
    """
    await source.check_usable()
    snapshot = await source.replica(whole=True)
    _check_stopped(source, snapshot)
    store = store_at(target, shard, after=snapshot.owner.epoch)
    async with _owning(store, snapshot):
        if await _used(store):
            raise InputError(f"{store.name}: it is not empty; a copy never replaces or merges")
        if staleness.starts_paused(snapshot.rows):
            await _fill(store, snapshot)
            return snapshot
        # A path must still say where the copy is when it is read in another folder.
        where = store.name if is_postgres(target) else os.path.abspath(target)
        return await _move(source, snapshot, store, staleness.StaleMark(now, where))


async def restore(source: DatabaseClient) -> str | None:
    """Mark a database as restored, to start paused. Returns where it was copied to, if anywhere."""
    snapshot = await source.snapshot()
    _check_stopped(source, snapshot)
    store = await _store_of(source)
    if isinstance(store, SqliteStore):
        store.upgrades = False  # A backup is the way back to the version that made it.
    async with _owning(store, snapshot):
        seen_at, current = snapshot.owner.seen_at, await source.snapshot()
        await store.commit(staleness.restored(current.rows, current.commands, seen_at), seen_at)
    with at(source.name):
        mark = staleness.mark_of(current.rows)
    return mark.copied_to if mark else None


async def _move(
    source: DatabaseClient, before: StoredState, target: Store, mark: staleness.StaleMark
) -> StoredState:
    """Retire the source first: after a crash in between, neither database sends actions."""
    seen_at = before.owner.seen_at
    async with _owning(store := await _store_of(source), before) as owner:
        if owner.epoch != before.owner.epoch + 1:
            raise DatabaseInUse(f"{source.name}: a controller was started meanwhile; stop it first")
        await store.commit(Changes(put={SETTINGS: [mark.row]}), seen_at)
        try:
            # Read again: a stopping owner, or a console, may have written meanwhile.
            snapshot = await source.snapshot(whole=True)
            settings = [row for row in snapshot.rows[SETTINGS] if row != mark.row]
            snapshot = attrs.evolve(snapshot, rows={**snapshot.rows, SETTINGS: settings})
            await _fill(target, snapshot)
        except VmplanError:
            # A commit that reported failure may have been written.
            if not await _used(target):
                await store.commit(Changes(delete={SETTINGS: [staleness.MARK]}), seen_at)
            raise
    return snapshot


async def _store_of(client: DatabaseClient) -> Store:
    """A store on the client's database, or on its only shard."""
    return store_at(client.location, (await client.shards())[0].shard)


def _check_stopped(source: DatabaseClient, snapshot: StoredState) -> None:
    if snapshot.owner.alive:
        raise DatabaseInUse(f"{source.name}: in use by {snapshot.owner.process}; stop it first")


@contextlib.asynccontextmanager
async def _owning(store: Store, snapshot: StoredState) -> AsyncIterator[Owner]:
    owner = await store.acquire(snapshot.owner.seen_at)
    try:
        yield owner
    finally:
        await store.release()


async def _used(store: Store) -> bool:
    # A controller that was started and given nothing to do leaves its settings, and no more.
    found = await store.load()
    tables = [table for table in (*LIVE_TABLES, HISTORY) if table is not SETTINGS]
    return any(found[table] for table in tables) or bool(await store.commands())


async def _fill(store: Store, snapshot: StoredState) -> None:
    changes = Changes(
        delete={SETTINGS: [name for name, _ in (await store.load())[SETTINGS]]},
        put={table: list(rows) for table, rows in snapshot.rows.items()},
    )
    await store.commit(changes, snapshot.owner.seen_at)


def _write_file(snapshot: StoredState, marks: Changes, file: Path) -> None:
    """Keep the source's format, so that the version of vmplan that wrote it can open the file."""
    file.touch(0o600)
    owner = snapshot.owner
    with contextlib.closing(sqlite3.connect(file)) as db, db:
        db.executescript(schema.upgrade(0, snapshot.format))
        db.execute(
            "UPDATE owner SET epoch = ?, process = ?, seen_at = ?",
            (owner.epoch, owner.process, owner.seen_at),
        )
        for table, rows in [*snapshot.rows.items(), *marks.put.items()]:
            # Migrations add their columns at the end.
            if width := len(schema.columns(snapshot.format, table.name)):
                known = Table(table.name, table.columns[:width])
                sql = queries.upsert(known, f"VALUES ({', '.join('?' * width)})")
                db.executemany(sql, (row[:width] for row in rows))


def _publish(draft: Path, file: Path) -> None:
    # Create the file exclusively first, so that the rename cannot replace someone else's.
    file.touch(0o600, exist_ok=False)
    draft.replace(file)
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
