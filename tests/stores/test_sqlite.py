import asyncio
import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys

import pytest

from tests.stores.raw_sql import sql
from tests.stores.sample_rows import keys, owning, row
from vmplan import Action, DatabaseInUse, Executor, InputError, Plan, StoreError
from vmplan.state.persistence.tables import (
    ACTIONS,
    ALL_TABLES,
    SETTINGS,
    Changes,
)
from vmplan.stores import schema
from vmplan.stores.sqlite import SqliteStore
from vmplan.testing import FakeDriver

pytestmark = pytest.mark.real_time


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.db"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


async def create(path):
    async with Executor.open(path, FakeDriver(None)) as executor:
        await executor.submit(Plan([Action.deploy("a", host="h1")]))


async def refused_untouched(path, error, message):
    before = contents(path.parent)
    with pytest.raises(error, match=f"{path.name}: {message}"):
        await create(path)
    assert contents(path.parent) == before


@pytest.mark.parametrize("text", ["\n", "notes\n", "notes\n" * 1000], ids=len)
async def test_a_text_file_is_refused_and_left_as_it_was(path, text):
    path.write_text(text)
    await refused_untouched(path, InputError, "not a vmplan database")


@pytest.mark.parametrize("journal", ["delete", "wal"])
async def test_someone_elses_database_is_refused_and_left_as_it_was(path, journal):
    sql(path, f"PRAGMA journal_mode = {journal}")
    sql(path, "CREATE TABLE owner (name)")
    await refused_untouched(path, InputError, "not a vmplan database")


async def test_the_log_that_someone_elses_crash_left_is_not_folded_into_their_database(tmp_path):
    live, crashed = tmp_path / "live", tmp_path / "crashed"
    live.mkdir()
    with contextlib.closing(sqlite3.connect(live / "db")) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE notes (text)")
        shutil.copytree(live, crashed)
    before = contents(crashed)
    with pytest.raises(InputError, match="not a vmplan database"):
        await create(crashed / "db")
    # Any reader rebuilds the index of the log, which holds no data.
    assert contents(crashed) | {"db-shm": b""} == before | {"db-shm": b""}


async def test_a_newer_format_is_refused_and_left_as_it_was(path):
    await create(path)
    sql(path, "PRAGMA user_version = 99")
    await refused_untouched(path, InputError, r"a newer vmplan wrote it \(format 99")


async def test_a_truncated_database_is_refused_and_left_as_it_was(path):
    await create(path)
    os.truncate(path, 5000)
    await refused_untouched(path, InputError, "it is damaged: .*malformed")


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE actions SET state = 'lost'",
        "UPDATE actions SET follows = '['",
        "UPDATE actions SET deadline = 'soon'",
        "UPDATE plans SET tally = '[]'",
        "DELETE FROM plans",
        "DELETE FROM settings",
        "DELETE FROM owner",
    ],
)
async def test_damaged_rows_are_refused_at_the_start(path, damage):
    await create(path)
    sql(path, damage)
    with pytest.raises(InputError, match=r"state\.db: it is damaged"):
        await create(path)


async def test_an_empty_file_becomes_a_database(path):
    path.touch()
    await create(path)
    assert sql(path, "SELECT vm FROM actions") == [("a",)]


async def test_an_older_format_is_upgraded_whole_or_not_at_all(path, monkeypatch):
    await create(path)
    known, upgrade = schema.MIGRATIONS, "CREATE TABLE notes (text);"
    monkeypatch.setattr(schema, "MIGRATIONS", [*known, upgrade + "SELECT broken;"])
    with pytest.raises(StoreError, match="broken"):
        await create(path)
    monkeypatch.setattr(schema, "MIGRATIONS", [*known, upgrade])
    await create(path)
    assert sql(path, "PRAGMA user_version") == [(len(known) + 1,)]
    assert sql(path, "SELECT id, vm FROM actions") == [(1, "a")]


@pytest.mark.rule(17)
@pytest.mark.parametrize("name", ["state.db", "link"])
async def test_a_second_owner_is_told_who_the_first_is_under_any_name(path, name):
    path.with_name("link").symlink_to(path)
    async with owning(SqliteStore(path)):
        with pytest.raises(DatabaseInUse, match=f"{name}: in use by pid {os.getpid()} on "):
            await SqliteStore(path.with_name(name)).acquire(0)


@pytest.mark.rule(17)
async def test_another_process_is_refused_even_after_a_failed_attempt_in_the_owners(path):
    script = (
        "import asyncio, sys; from vmplan.stores.sqlite import SqliteStore\n"
        "store = SqliteStore(sys.argv[1])\n"
        "async def main(): await store.acquire(0); await store.release()\n"
        "asyncio.run(main())"
    )
    async with owning(SqliteStore(path)):
        # Closing any descriptor of a file drops all of a process's POSIX locks on it.
        with pytest.raises(DatabaseInUse):
            await SqliteStore(path).acquire(0)
        other = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert f"DatabaseInUse: {path}: in use by pid {os.getpid()}" in other.stderr


@pytest.mark.rule(17)
async def test_of_several_that_start_together_on_a_new_file_one_becomes_the_owner(path):
    stores = [SqliteStore(path) for _ in range(6)]
    results = await asyncio.gather(*(store.acquire(0) for store in stores), return_exceptions=True)
    for store in stores:
        await store.release()
    assert sorted(type(result).__name__ for result in results) == ["DatabaseInUse"] * 5 + ["Owner"]


@pytest.mark.rule(17)
async def test_a_commit_under_an_old_epoch_writes_nothing(path):
    async with owning(store := SqliteStore(path)):
        sql(path, "UPDATE owner SET epoch = epoch + 1")
        with pytest.raises(DatabaseInUse, match="taken it over"):
            await store.commit(Changes(put={SETTINGS: [("a", "1")]}), 1)
    assert sql(path, "SELECT * FROM settings") == []


@pytest.mark.rule(16)
async def test_commits_go_through_a_log_with_full_sync(path):
    async with owning(store := SqliteStore(path)):
        assert await store._db.execute_fetchall("PRAGMA synchronous") == [(2,)]
        assert sql(path, "PRAGMA journal_mode") == [("wal",)]


@pytest.mark.rule(4)
@pytest.mark.rule(18)
@pytest.mark.parametrize("state", ["applying", "timeout"])
async def test_a_commit_with_a_second_action_in_flight_for_a_vm_is_undone_whole(path, state):
    chain = [row(ACTIONS, 1, vm="a", state=state), row(ACTIONS, 2, vm="a", state="waiting")]
    clash = {SETTINGS: [("half", "1")], ACTIONS: [row(ACTIONS, 2, vm="a", state="applying")]}
    async with owning(store := SqliteStore(path)):
        await store.commit(Changes(put={ACTIONS: chain}), 1)
        with pytest.raises(StoreError, match="UNIQUE"):
            await store.commit(Changes(put=clash), 2)
        await store.commit(Changes(put={SETTINGS: [("next", "1")]}), 3)
        assert keys((await store.load())[SETTINGS]) == ["next"]
    assert sql(path, "SELECT id, state FROM actions") == [(1, state), (2, "waiting")]


async def test_the_schema_has_the_columns_of_the_tables_with_the_key_first(path):
    await create(path)
    tables = {table.name: table.columns for table in ALL_TABLES}
    names = {name for (name,) in sql(path, "SELECT name FROM sqlite_master WHERE type = 'table'")}
    assert names == {*tables, "owner", "sqlite_sequence"}
    for name, columns in tables.items():
        found = sql(path, f"SELECT name, pk FROM pragma_table_info('{name}')")
        assert found == [(column, column == columns[0]) for column in columns]


@pytest.mark.parametrize("name", ["a b", "a?mode=ro", "a#b", "100%25", "file:a", "雲's"])
async def test_a_path_with_odd_characters_names_just_that_file(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    await create(name)
    assert set(contents(tmp_path)) == {name, f"{name}-lock"}
    assert sql(tmp_path / name, "SELECT vm FROM actions") == [("a",)]


async def test_only_their_owner_can_read_new_files(path):
    async with owning(SqliteStore(path)):
        modes = {file.name: file.stat().st_mode & 0o777 for file in path.parent.iterdir()}
    assert modes == {f"state.db{suffix}": 0o600 for suffix in ("", "-wal", "-shm", "-lock")}


async def test_the_log_shrinks_once_a_long_reader_has_gone(path):
    log = path.with_name("state.db-wal")
    async with owning(store := SqliteStore(path)):
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as reader:
            reader.executescript("BEGIN; SELECT * FROM settings")
            await store.commit(Changes(put={SETTINGS: [("a", "x" * 10**7)]}), 1)
            assert log.stat().st_size > 10**7
        for heartbeat in 2, 3:
            await store.commit(Changes(), heartbeat)
        assert log.stat().st_size <= 8 << 20
