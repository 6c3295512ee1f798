"""`backup`, `copy` and `check`, and the rest of the console, on each kind of database."""

import asyncio
import itertools
import json
import os
import shlex
import shutil
from unittest.mock import ANY

import pytest

from tests.console.cloud import ask, cloud, vmplan
from tests.stores.raw_sql import sql
from tests.test_docs import blocks, page, section
from vmplan import Action, Executor, InputError, Plan, StoreError
from vmplan.state.persistence.tables import ACTIONS, COMMANDS, HISTORY
from vmplan.stores import schema
from vmplan.stores.client import DatabaseClient
from vmplan.stores.location import client_at
from vmplan.testing import FakeDriver

pytestmark = pytest.mark.real_time


def whole(database):
    return asyncio.run(client_at(database).snapshot(whole=True))


def populated(path):
    """Hosts, VMs, plans, open and ended actions, and commands both answered and queued."""

    async def run():
        async with cloud(path):
            assert (await ask("pause", "west", "--db", path, "--wait", 100)).exit_code == 0

    asyncio.run(run())
    assert vmplan("cancel", 3, "--db", path).exit_code == 0
    return path


@pytest.fixture
def source(tmp_path):
    return populated(tmp_path / "source.db")


def test_a_copy_and_a_copy_back_hold_every_row_under_higher_epochs(source, location, tmp_path):
    before = whole(source)
    result = vmplan("copy", source, location)
    assert "hosts 5, VMs 6, open actions 4, ended actions 2" in result.output
    assert asyncio.run(client_at(location).enqueue("pause", "{}", 0)) == 3
    there = whole(location)
    assert vmplan("copy", location, tmp_path / "back.db").exit_code == 0
    back = whole(tmp_path / "back.db")
    assert back.rows == there.rows == {**before.rows, COMMANDS: [*before.rows[COMMANDS], ANY]}
    assert [copy.owner.epoch for copy in (before, there, back)] == [1, 2, 3]


def test_a_copy_never_replaces_or_merges_and_then_leaves_its_source_alone(source, location):
    other = shutil.copy(source, source.with_name("other.db"))
    vmplan("copy", source, location)
    before = whole(location).rows, other.read_bytes()
    result = vmplan("copy", other, location)
    assert (result.exit_code, "it is not empty" in result.output) == (2, True)
    assert (whole(location).rows, other.read_bytes()) == before


async def test_a_database_in_use_is_neither_copied_nor_copied_into(location, tmp_path):
    other = tmp_path / "other.db"
    async with Executor.open(location, FakeDriver(), lease=1000):
        result = await ask("copy", location, other)
        assert (result.exit_code, "stop it first" in result.output) == (1, True)
        assert not other.exists()
        async with Executor.open(other, FakeDriver()):
            pass
        result = await ask("copy", other, location)
        assert (result.exit_code, "in use by pid" in result.output) == (1, True)
    assert (await ask("copy", other, location)).exit_code == 0


async def test_a_backup_under_load_is_of_one_moment_and_private(location, tmp_path):
    (folder := tmp_path / "backups").mkdir()
    acknowledged = []

    async def work(executor):
        for number in itertools.count():
            plan = Plan([Action.deploy(f"vm{number}.{i}", host="h1") for i in range(3)])
            receipt = await executor.submit(plan)
            acknowledged.extend(action.id for action in receipt.accepted)
            await executor.wait(receipt)

    async with Executor.open(location, FakeDriver(), lease=1000) as executor:
        await executor.submit(Plan([Action.deploy("first", host="h1")]))
        working = asyncio.create_task(work(executor))
        for name in "abc":
            least = len(acknowledged) + 1
            assert (await ask("backup", folder / name, "--db", location)).exit_code == 0
            rows = (await client_at(folder / name).snapshot(whole=True)).rows
            ids = sorted([row[0] for row in rows[ACTIONS]] + [row[1] for row in rows[HISTORY]])
            assert ids == list(range(1, len(ids) + 1))
            assert len(ids) >= least
            assert len(ids) % 3 == 1
        working.cancel()
    assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o600}
    async with Executor.open(folder / "c", FakeDriver()) as restored:
        await restored.resume()
        await restored.idle()
        assert len(await restored.history(limit=10**6)) == len(ids)


@pytest.mark.parametrize(
    ("name", "message"),
    [("source.db", "it exists"), (".", "it exists"), ("missing/copy.db", "does not exist")],
)
def test_a_backup_to_a_bad_place_changes_nothing(source, name, message):
    before = source.read_bytes()
    result = vmplan("backup", source.parent / name, "--db", source)
    assert (result.exit_code, message in result.output) == (2, True)
    assert source.read_bytes() == before


def test_a_backup_that_fails_leaves_no_file(source, tmp_path, monkeypatch):
    (folder := tmp_path / "backups").mkdir()
    upgrade = schema.upgrade
    monkeypatch.setattr(schema, "upgrade", lambda *a: f"PRAGMA max_page_count = 5; {upgrade(*a)}")
    result = vmplan("backup", folder / "today.db", "--db", source)
    assert (result.exit_code, "disk is full" in result.output) == (1, True)
    assert os.listdir(folder) == []


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE actions SET state = 'lost'",
        "UPDATE history SET state = 'flying' WHERE entry = 1",
        "DELETE FROM plans",
        "DELETE FROM owner",
    ],
)
def test_check_finds_damaged_rows_and_a_backup_refuses_them(source, damage):
    sql(source, damage)
    result = vmplan("check", "--db", source, "--json")
    (problem,) = json.loads(result.output)["problems"]
    assert (result.exit_code, "source.db: it is damaged" in problem) == (1, True)
    assert "it is damaged" in vmplan("backup", source.with_name("copy"), "--db", source).output


def test_check_finds_an_index_that_differs_from_its_table(source):
    index = "SELECT rootpage FROM sqlite_master WHERE name = 'one_action_in_flight_per_vm'"
    ((page,),), ((size,),) = sql(source, index), sql(source, "PRAGMA page_size")
    data = bytearray(source.read_bytes())
    data[data.index(b"slow", (page - 1) * size, page * size)] = ord("z")
    source.write_bytes(data)
    result = vmplan("check", "--db", source)
    assert (result.exit_code, "one_action_in_flight_per_vm" in result.output) == (1, True)


def test_check_takes_a_file_that_is_not_ours_for_bad_input(tmp_path):
    (tmp_path / "notes").write_text("notes")
    assert vmplan("check", "--db", tmp_path / "notes").exit_code == 2


async def test_the_console_works_on_a_running_controller(location):
    async with cloud(location):
        for command, expected in [
            (["check"], "sound; hosts 5"),
            (["status"], "running"),
            (["explain", "next"], "h1"),
            (["actions", "--host", "h1"], "slow"),
            (["history", "--plan", "2", "--state", "failed"], "corrupt"),
            (["cancel", "3", "--wait", "100"], "cancelled #3"),
            (["history", "next"], "cancelled"),
        ]:
            result = await ask(*command, "--db", location)
            assert (result.exit_code, expected in result.output) == (0, True), result.output
    assert "NOT RUNNING" in (await ask("status", "--db", location)).output


@pytest.mark.postgres
def test_the_manuals_commands_work(postgres, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    populated("state.db")
    # tests/service/test_restore_steps.py follows the restore.
    manual = page("production.md").replace(section(page("production.md"), "Restore a backup"), "")
    commands = "".join(text for text, _ in blocks(manual, "sh"))
    _, (removal, _) = blocks(manual, "sql")
    for line in commands.replace('"$URL"', f'"{postgres.url}" --shard east').splitlines():
        result = vmplan(*shlex.split(line)[1:])
        assert result.exit_code == 0, result.output
    postgres.sql(removal)
    assert vmplan("copy", "monday.db", postgres.url, "--shard", "west").exit_code == 0
    assert "shard east" not in vmplan("status", "--db", postgres.url).output


@pytest.mark.postgres
def test_the_manuals_role_can_hold_a_database(postgres, source):
    (setup, _), _ = blocks(page("production.md"), "sql")
    for statement in setup.replace("vmplan", "manual").splitlines():
        postgres.sql(statement)
    try:
        postgres.sql(f"ALTER ROLE manual PASSWORD '{postgres.password}'")
        url = postgres.url.replace("//vmplan:", "//manual:").replace(
            f"/{postgres.name}?", "/manual?"
        )
        assert vmplan("copy", source, url).exit_code == 0
    finally:
        postgres.sql("DROP DATABASE manual WITH (FORCE)")
        postgres.sql("DROP ROLE manual")


def test_a_watcher_sits_out_an_outage(source, monkeypatch):
    read, looks = DatabaseClient.read, iter([None, StoreError("it is away"), None])

    async def unreliable(client, tables):
        if error := next(looks, InputError("enough")):
            raise error
        return await read(client, tables)

    monkeypatch.setattr(DatabaseClient, "read", unreliable)
    result = vmplan("status", "--db", source, "--watch", "--interval", 0.01, "--json")
    assert len(result.stdout.splitlines()) == 2
    assert result.stderr == "it is away; trying again\nError: enough\n"
