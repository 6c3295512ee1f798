"""Rules 16 to 18: commits, restarts and owners. Real kills are in `test_executor_kills.py`."""

import asyncio

import pytest

from tests.runtime.executor_rig import (
    Accepting,
    Disk,
    Scripted,
    action_state,
    deploy,
    deploys,
    endings,
    executor_on,
    finish,
    hang,
    migrate,
    now,
    plan_status,
    settle,
    vms,
)
from vmplan import DatabaseInUse, Executor, Outcome, Plan, StoreError
from vmplan.state.persistence.tables import ACTIONS
from vmplan.stores.location import client_at
from vmplan.stores.sqlite import SqliteStore
from vmplan.testing import FakeDriver, MemoryStore


@pytest.mark.rule(16)
async def test_neither_the_caller_nor_the_driver_nor_a_stream_hears_before_the_commit():
    driver = FakeDriver(None)
    async with executor_on(driver, Disk(seconds=2), tick=None) as executor:
        heard = [
            asyncio.create_task(executor.submit(deploys(a="h1"))),
            asyncio.create_task(anext(executor.events())),
        ]
        await asyncio.sleep(1.9)
        assert ([task.done() for task in heard], driver.sent) == ([False, False], [])
        await asyncio.sleep(0.2)
        assert ([task.done() for task in heard], vms(driver.sent)) == ([True, True], ["a"])


@pytest.mark.rule(16)
@pytest.mark.real_time
async def test_another_connection_sees_the_intent_by_the_time_that_the_driver_is_called(tmp_path):
    seen = []

    async def look(action):
        for row in (await client_at(tmp_path / "db").snapshot()).rows[ACTIONS]:
            if row[0] == action.id:
                seen.append(row[ACTIONS.columns.index("state")])
        return Outcome.DONE

    async with executor_on(Scripted(look), tmp_path / "db") as executor:
        await executor.wait(await executor.submit(deploys(a="h1", b="h1")))
    assert seen == ["applying", "applying"]


async def test_what_arrives_during_a_commit_shares_the_next():
    disk = Disk(seconds=1)
    async with executor_on(Accepting(), disk, tick=None) as executor:
        before = disk.commits
        first = asyncio.create_task(executor.submit(deploys(a="h1")))
        await settle()
        await asyncio.gather(first, *(executor.submit(deploys(**{vm: vm})) for vm in "bcdefg"))
        assert disk.commits - before == 2


async def left_in_flight(**limits):
    store = Disk()
    async with executor_on(Accepting(), store, **limits) as executor:
        receipt = await executor.submit(deploys(a="h1", b="h1"))
    return store, receipt.accepted


@pytest.mark.rule(16)
@pytest.mark.parametrize(
    ("found", "state", "sent"),
    [
        (Outcome.RUNNING, "applying", []),
        (Outcome.UNKNOWN, "applying", []),
        (Outcome.DONE, "done", ["b"]),
        (Outcome.FAILED, "error", ["b"]),
        (Outcome.ABSENT, "applying", ["a"]),
    ],
)
async def test_a_restart_probes_what_was_in_flight_and_sends_again_only_if_absent(
    found, state, sent
):
    store, accepted = await left_in_flight()
    driver = Scripted(probes=found)
    async with executor_on(driver, store, tick=None) as executor:
        await settle()
        assert action_state(executor.explain("a")) == state
    assert driver.probed == accepted[:1]
    assert driver.sent == [action for action in accepted if action.vm in sent]


@pytest.mark.rule(16)
async def test_after_a_long_outage_the_probe_is_heard_before_the_deadline_counts():
    async def slowly_absent(action):
        await asyncio.sleep(5)
        return Outcome.ABSENT

    store, _ = await left_in_flight()
    await asyncio.sleep(10_000)
    async with executor_on(Scripted(Outcome.DONE, slowly_absent), store) as executor:
        await executor.idle()
        assert [record.state for record in await executor.history()] == ["done", "done"]


@pytest.mark.rule(16)
@pytest.mark.parametrize(("probes", "deadline"), [(Outcome.RUNNING, 400), (hang, 300)])
async def test_a_restart_does_not_move_a_deadline(probes, deadline):
    store, _ = await left_in_flight()
    await asyncio.sleep(100)
    async with executor_on(Scripted(probes=probes), store, max_duration=400) as executor:
        await executor.wait_for("a")
        assert now() == deadline


@pytest.mark.rule(16)
@pytest.mark.case("R10")
async def test_a_plan_with_a_failed_move_never_reads_as_a_success_after_a_restart():
    driver, store = FakeDriver(1, slow={"c": 20}, failing={"b": "no route"}), MemoryStore()
    plan = Plan([migrate(vm, f"{vm}1", f"{vm}2") for vm in "abc"], optimizes="default")
    async with executor_on(driver, store) as executor:
        receipt = await executor.submit(plan)
        await asyncio.sleep(10)
    async with executor_on(driver, store) as executor:
        await executor.idle()
        status = plan_status(executor, receipt.plan)
    assert vms(driver.sent) == ["a", "b", "c"]
    assert (status.state, status.actions["done"], status.actions["error"]) == ("error", 2, 1)


@pytest.mark.rule(17)
async def test_a_second_owner_is_refused_and_the_first_goes_on():
    store, second = MemoryStore(), Scripted()
    async with executor_on(Accepting(), store) as executor:
        await executor.submit(deploys(a="h1"))
        with pytest.raises(DatabaseInUse, match="in use"):
            async with executor_on(second, store):
                pass
        assert (await executor.submit(deploys(b="h2"))).accepted
    assert second.sent == second.probed == []


@pytest.mark.rule(17)
async def test_a_standby_takes_over_when_the_owner_leaves():
    driver, store = FakeDriver(20), MemoryStore()

    async def stand_by():
        async with Executor.open(store, driver, standby=True, clock=now) as executor:
            started = now()
            await executor.idle()
            return started, executor.status().owner.epoch, await endings(executor)

    async with executor_on(driver, store) as executor:
        standby = asyncio.create_task(stand_by())
        await executor.submit(deploys(a="h1", b="h1"))
        await asyncio.sleep(10)
    assert await standby == (pytest.approx(10.1, abs=0.11), 2, {"a": "done", "b": "done"})
    assert vms(driver.sent) == ["a", "b"]


@pytest.mark.rule(17)
@pytest.mark.real_time
async def test_an_owner_whose_lock_was_defeated_sends_nothing_more(tmp_path):
    old, new = FakeDriver(), FakeDriver()
    async with executor_on(old, tmp_path / "db") as deposed:
        (tmp_path / "db-lock").unlink()
        async with executor_on(new, tmp_path / "db") as executor:
            with pytest.raises(DatabaseInUse, match="taken it over"):
                await deposed.submit(deploys(a="h1"))
            await executor.wait(await executor.submit(deploys(b="h1")))
    assert (old.sent, vms(new.sent)) == ([], ["b"])


@pytest.mark.rule(18)
async def test_a_failed_commit_fails_every_call_in_it_and_leaves_no_trace(caplog):
    driver, disk = FakeDriver(None), Disk()
    async with executor_on(driver, disk, tick=None) as executor:
        _, b = (await executor.submit(deploys(a="h1", b="h1"))).accepted
        stream, before = executor.events(), executor.status()
        disk.full = True
        calls = executor.submit(deploys(c="h2")), executor.cancel(b.id), executor.pause("east")
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert [(type(e), str(e)) for e in errors] == [(StoreError, "the disk is full")] * 3
        assert executor.status() == before
        await asyncio.sleep(10)
        assert vms(driver.sent) == ["a"]
        disk.full = False
        await executor.submit(deploys(c="h3"))
        assert (await anext(stream)).host == "h3"
    assert caplog.text.count("the disk is full") == 1


@pytest.mark.rule(18)
@pytest.mark.parametrize("unreadable", [False, True])
async def test_a_result_that_came_while_the_disk_failed_counts_once_it_is_back(unreadable):
    driver, disk = FakeDriver(None), Disk()
    async with executor_on(driver, disk, tick=None) as executor:
        await executor.submit(deploys(a="h1", b="h1"))
        disk.full, disk.unreadable = True, unreadable
        await finish(driver, "a")
        await asyncio.sleep(60)
        assert vms(driver.sent) == ["a"]
        disk.full = disk.unreadable = False
        await asyncio.sleep(2)
        assert vms(driver.sent) == ["a", "b"]
        assert await endings(executor) == {"a": "done"}


@pytest.mark.rule(18)
async def test_a_call_fails_promptly_behind_more_unsaved_results_than_a_batch_holds(monkeypatch):
    monkeypatch.setattr("vmplan.runtime.writer._MAX_BATCH", 2)
    driver, disk = FakeDriver(None), Disk()
    async with executor_on(driver, disk) as executor:
        await executor.submit(deploys(**{vm: vm for vm in "abcde"}))
        disk.full = True
        await finish(driver, *"abcde")
        await asyncio.sleep(5)
        with pytest.raises(StoreError, match="full"):
            await asyncio.wait_for(executor.submit(deploys(f="f")), 1.1)
        with pytest.raises(StoreError, match="full"):
            await asyncio.wait_for(executor.idle(), 31)
        disk.full = False
        await executor.idle()
        assert await endings(executor) == dict.fromkeys("abcde", "done")


@pytest.mark.rule(18)
async def test_while_the_disk_cannot_be_read_nothing_is_told_from_stale_memory():
    disk = Disk()
    async with executor_on(Accepting(), disk) as executor:
        disk.full = disk.unreadable = True
        with pytest.raises(StoreError):
            await executor.submit(deploys(a="h1"))
        with pytest.raises(StoreError, match="the disk"):
            executor.explain("a")


@pytest.mark.rule(18)
async def test_a_commit_that_lands_and_then_raises_runs_each_action_once():
    driver, disk = FakeDriver(1), Disk()
    async with executor_on(driver, disk) as executor:
        disk.lose_next_answer = True
        with pytest.raises(StoreError):
            await executor.submit(deploys(a="h1", b="h1"))
        assert driver.sent == []
        assert vms((await executor.submit(deploys(a="h1", b="h1"))).refused) == ["a", "b"]
        await executor.idle()
        assert await endings(executor) == {"a": "done", "b": "done"}
    assert vms(driver.sent) == ["a", "b"]


@pytest.mark.rule(18)
async def test_waiters_hear_of_a_commit_that_landed_and_then_raised_without_a_tick():
    disk = Disk()
    async with executor_on(Accepting(), disk, tick=None) as executor:
        receipt = await executor.submit(deploys(a="h1"))
        waiters = asyncio.gather(executor.wait(receipt), executor.wait_for("a"), executor.idle())
        await settle()
        disk.lose_next_answer = True
        with pytest.raises(StoreError):
            await executor.report(receipt.accepted[0].id, Outcome.DONE)
        (record,), explanation, _ = await waiters
    assert record.state == explanation.last.state == "done"


@pytest.mark.rule(18)
async def test_a_start_on_a_full_disk_fails_and_lets_the_database_go():
    disk = Disk()
    disk.full = True
    with pytest.raises(StoreError, match="full"):
        async with executor_on(Accepting(), disk):
            pass
    disk.full = False
    async with executor_on(Accepting(), disk) as executor:
        assert (await executor.submit(deploys(a="h1"))).accepted


@pytest.mark.rule(18)
async def test_the_block_can_be_left_while_the_disk_fails_and_a_probe_recovers_the_result():
    driver, disk = FakeDriver(None), Disk()
    async with executor_on(driver, disk) as executor:
        await executor.submit(deploys(a="h1"))
        disk.full = True
        await finish(driver, "a")
    disk.full = False
    async with executor_on(driver, disk) as executor:
        assert action_state(await executor.wait_for("a")) == "done"


@pytest.mark.rule(18)
@pytest.mark.real_time
@pytest.mark.parametrize("replaced", [False, True])
async def test_nothing_is_acknowledged_or_sent_once_the_file_is_gone(tmp_path, replaced):
    driver, path = FakeDriver(), tmp_path / "state.db"
    async with executor_on(driver, path) as executor:
        path.unlink()
        if replaced:
            path.write_text("notes")
        with pytest.raises(StoreError, match=r"state\.db: the file was (deleted|replaced)"):
            await executor.submit(deploys(a="h1"))
    assert driver.sent == []
    assert path.read_text() == "notes" if replaced else not path.exists()


@pytest.mark.rule(18)
@pytest.mark.real_time
async def test_a_database_that_is_really_full_takes_none_of_a_plan_and_recovers(tmp_path):
    driver, store = Accepting(), SqliteStore(tmp_path / "state.db")
    big = Plan([deploy(f"vm{i}", "h1") for i in range(2000)])
    async with executor_on(driver, store, tick=None) as executor:
        await store._db.execute_fetchall("PRAGMA max_page_count = 20")
        with pytest.raises(StoreError, match=r"state\.db: database or disk is full"):
            await executor.submit(big)
        assert (await client_at(store.name).snapshot()).rows[ACTIONS] == []
        assert (driver.sent, executor.status().plans) == ([], [])
        await store._db.execute_fetchall("PRAGMA max_page_count = 10000")
        assert len((await executor.submit(big)).accepted) == 2000
