"""Of two databases with the same past, only one goes on sending."""

import time

import pytest

from tests.console.cloud import ask
from tests.runtime.executor_rig import deploys, vms
from vmplan import Executor, InputError, StoreError
from vmplan.state.lineage import Stale
from vmplan.stores.sqlite import SqliteStore
from vmplan.stores.visitor import Visitor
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
    assert (await ask("restore", "--db", location)).exit_code == 0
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
    await Visitor(original).enqueue("resume", '{"cluster": null}', 0)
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
    assert Stale(since=1.8e9).skip(now) == 1_000_000
