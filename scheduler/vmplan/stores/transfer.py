"""All of one database, as of one moment, written into another of either kind.

The copy is one transaction, and its epoch is above the original's.
"""

import os
import tempfile
from pathlib import Path

from vmplan.errors import DatabaseInUse, InputError, StoreError, at
from vmplan.state.mirror import Mirror
from vmplan.state.tables import HISTORY, LIVE_TABLES, SETTINGS, Changes
from vmplan.stores.location import Location, store_at
from vmplan.stores.visitor import Snapshot, Visitor


async def back_up(source: Visitor, file: Path, now: float) -> Snapshot:
    """Write a new SQLite file, while the source's owner goes on. It appears whole or not at all."""
    # SQLite would play a log that another database has left into the backup.
    for taken in file, f"{file}-wal":
        if os.path.lexists(taken):
            raise InputError(f"{taken}: it exists; a backup needs a new name")
    if not file.parent.is_dir():
        raise InputError(f"{file}: the folder {file.parent} does not exist")
    snapshot = await _read(source, now)
    try:
        with tempfile.TemporaryDirectory(prefix=".vmplan-backup-", dir=file.parent) as folder:
            draft = Path(folder, file.name)
            await _write(snapshot, draft, None)
            # Closing folds the log into the file, and says nothing if the disk is too full for it.
            if os.path.exists(f"{draft}-wal"):
                raise StoreError(f"{file}: it could not be finished; is the disk full?")
            _publish(draft, file)
    except OSError as error:
        raise StoreError(f"{file}: {error.strerror}") from None
    return snapshot


async def copy(source: Visitor, target: Location, shard: str | None, now: float) -> Snapshot:
    """Fill an unused database from one that has no owner."""
    snapshot = await _read(source, now)
    # One that was stopping may have committed after the snapshot began, and let go before it ended.
    again = await source.snapshot()
    if snapshot.owner.alive or again.owner != snapshot.owner:
        raise DatabaseInUse(f"{source.name}: in use by {again.owner.process}; stop it first")
    await _write(snapshot, target, shard)
    return snapshot


async def _read(source: Visitor, now: float) -> Snapshot:
    snapshot = await source.snapshot(whole=True)
    with at(source.name):
        Mirror(snapshot.rows, now)
    return snapshot


async def _write(snapshot: Snapshot, target: Location, shard: str | None) -> None:
    store = store_at(target, shard, after=snapshot.owner.epoch)
    await store.acquire(snapshot.owner.seen_at)
    try:
        found = await store.load()
        # A controller that was started and given nothing to do leaves its settings, and no more.
        used = [
            table for table in (*LIVE_TABLES, HISTORY) if table is not SETTINGS and found[table]
        ]
        if used or await store.commands():
            raise InputError(f"{store.name}: it is not empty; a copy never replaces or merges")
        changes = Changes(
            delete={SETTINGS: [row[0] for row in found[SETTINGS]]},
            put={table: list(rows) for table, rows in snapshot.rows.items()},
        )
        await store.commit(changes, snapshot.owner.seen_at)
    finally:
        await store.release()


def _publish(draft: Path, file: Path) -> None:
    # Taking the name first means that the rename replaces nobody's file but ours.
    file.touch(0o600, exist_ok=False)
    draft.replace(file)
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
