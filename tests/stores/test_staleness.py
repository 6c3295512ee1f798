"""Of two databases with the same past, only one goes on sending."""

import shutil
import subprocess
import sys
import time
import types

import pytest

from tests.console.cloud import ask
from tests.runtime.executor_rig import deploys, vms
from vmplan import Executor, InputError, StoreError
from vmplan.state.persistence.staleness import StaleMark
from vmplan.stores.location import client_at
from vmplan.stores.sqlite import SqliteStore
from vmplan.testing import FakeDriver

pytestmark = pytest.mark.real_time


async def work(database, vm, *, restored=False):
    """Deploy a VM. Returns the action's ID, the plan's, and the epoch."""
    async with Executor.open(database, driver := FakeDriver(), lease=1000) as executor:
        receipt = await executor.submit(deploys(**{vm: "h1"}))
        assert executor.status().paused == restored
        if restored:
            assert "was restored" in executor.status().alerts["paused"]
            assert "was restored" in str(executor.explain(vm))
            assert driver.sent == []
            await executor.resume()
        await executor.idle()
        assert (vms(driver.sent), executor.status().alerts) == ([vm], {})
    return receipt.accepted[0].id, receipt.plan, driver.sent[0].epoch


def rising(*numbers):
    return all(list(column) == sorted(set(column)) for column in zip(*numbers, strict=True))


async def test_the_source_of_a_copy_says_where_it_went_until_it_is_restored(location, tmp_path):
    first, copy = await work(location, "a"), tmp_path / "copy.db"
    assert (await ask("copy", location, copy)).exit_code == 0
    second = await work(copy, "b")
    with pytest.raises(InputError, match=f"it was copied to {copy}, .*`vmplan restore`"):
        await work(location, "c")
    for command, status in [
        (["copy", location, tmp_path / "twin.db"], 2),
        (["pause", "--db", location], 2),
        (["status", "--db", location], 0),
        (["check", "--db", location], 0),
    ]:
        result = await ask(*command)
        assert (result.exit_code, "it was copied to" in result.output) == (status, True), command
    result = await ask("restore", "--db", location)
    assert (result.exit_code, f"its copy, {copy}, can still send" in result.output) == (0, True)
    assert rising(first, second, await work(location, "c", restored=True))


@pytest.mark.parametrize("landed", [False, True])
async def test_a_copy_that_fails_retires_its_source_only_if_it_landed(
    tmp_path, monkeypatch, landed
):
    source, target, commit = tmp_path / "source.db", tmp_path / "target.db", SqliteStore.commit
    await work(source, "a")

    async def failing(store, changes, now):
        if landed or store.name == str(source):
            await commit(store, changes, now)
        if store.name == str(target):
            raise StoreError("the disk has failed")

    monkeypatch.setattr(SqliteStore, "commit", failing)
    assert (await ask("copy", source, target)).exit_code == 1
    assert (await ask("pause", "--db", source)).exit_code == (2 if landed else 0)


async def test_each_restore_of_a_backup_starts_paused_and_past_all_earlier_ids(
    location, tmp_path, monkeypatch, caplog
):
    original, backup = tmp_path / "original.db", tmp_path / "backup.db"
    await work(original, "a")
    await client_at(original).enqueue("resume", '{"cluster": null}', 0)
    assert (await ask("backup", backup, "--db", original)).exit_code == 0
    went_on, saved = await work(original, "b"), backup.read_bytes()
    assert "starts paused" in (await ask("copy", backup, location)).output
    assert backup.read_bytes() == saved
    once = await work(location, "c", restored=True)
    assert "dispatch is paused: the database was restored" in caplog.text
    next_start = await work(location, "d")
    assert next_start == tuple(number + 1 for number in once)
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 60)
    assert rising(went_on, once, next_start, await work(backup, "e", restored=True))


async def test_a_database_in_use_is_not_restored(tmp_path):
    async with Executor.open(tmp_path / "db", FakeDriver()):
        result = await ask("restore", "--db", tmp_path / "db")
    assert (result.exit_code, "stop it first" in result.output) == (1, True)


@pytest.mark.parametrize("now", [0, 1e10])
def test_a_wrong_clock_neither_spares_the_skip_nor_uses_up_the_ids(now):
    assert StaleMark(since=1.8e9).skip(now) == 1_000_000


async def backed_up_before_sending(tmp_path, driver):
    """In the backup, `a` and `b` are unsent. The original then deploys `a`."""
    async with Executor.open(tmp_path / "db", driver) as executor:
        await executor.pause()
        await executor.submit(deploys(a="h1", b="h2"))
        await ask("backup", tmp_path / "backup", "--db", tmp_path / "db")
        await executor.cancel(2)
        await executor.resume()
        await executor.idle()
    return tmp_path / "backup"


async def test_an_action_from_a_backup_is_sent_only_if_a_probe_finds_it_absent(tmp_path):
    backup = await backed_up_before_sending(tmp_path, driver := FakeDriver())
    async with Executor.open(backup, driver):
        pass  # The second start knows it too.
    async with Executor.open(backup, driver, tick=None) as executor:
        await executor.submit(deploys(c="h3"))
        await executor.resume()
        await executor.idle()
        ended = {(r.action.vm, r.state, r.sends) for r in await executor.history()}
    assert sorted(vms(driver.sent)) == ["a", "b", "c"]
    assert ended == {("a", "done", 1), ("b", "done", 2), ("c", "done", 1)}


@pytest.mark.parametrize("blind_probe", [False, True])
async def test_a_driver_that_cannot_probe_is_sent_the_actions_from_a_backup(tmp_path, blind_probe):
    backup = await backed_up_before_sending(tmp_path, fake := FakeDriver())
    more = {"probe": fake.probe, "can_probe": False} if blind_probe else {}
    driver = types.SimpleNamespace(apply=fake.apply, **more)
    async with Executor.open(backup, driver) as executor:
        await executor.resume()
        await executor.idle()
    assert vms(fake.sent) == ["a", "a", "b"]


async def test_a_backup_beside_a_crashed_owners_log_is_refused_untouched(tmp_path):
    live, crashed, backup = tmp_path / "live", tmp_path / "crashed", tmp_path / "backup"
    live.mkdir()
    async with Executor.open(live / "db", FakeDriver()):
        await ask("backup", backup, "--db", live / "db")
        subprocess.run(["cp", "-r", live, crashed], check=True)
    assert (await ask("check", "--db", crashed / "db")).exit_code == 0, "its own log is welcome"
    assert (await ask("restore", "--db", backup)).exit_code == 0
    shutil.copy(backup, crashed / "db")
    before = {file: file.read_bytes() for file in crashed.iterdir()}
    with pytest.raises(InputError, match="db-wal is the log of the database that this file repl"):
        await work(crashed / "db", "a")
    for command in "status", "check", "pause", "restore":
        result = await ask(command, "--db", crashed / "db")
        assert (result.exit_code, "move that log" in result.output) == (2, True)
    assert {file: file.read_bytes() for file in crashed.iterdir()} == before
    (crashed / "db-wal").unlink()
    await work(crashed / "db", "a", restored=True)


async def test_the_look_at_the_header_leaves_an_owner_in_this_process_its_locks(tmp_path):
    """Without them, another process that closes the database would remove the log."""
    visit = (
        "import sqlite3, sys; db = sqlite3.connect(sys.argv[1]);"
        "db.execute('PRAGMA user_version'); db.close()"
    )
    async with Executor.open(tmp_path / "db", FakeDriver()):
        await client_at(tmp_path / "db").commands()
        subprocess.run([sys.executable, "-IS", "-c", visit, tmp_path / "db"], check=True)
        assert (tmp_path / "db-wal").exists()
