"""`wait` and `cancel`, by receipt and by ID, in this run and after it."""

import asyncio

import pytest

from tests.runtime.executor_rig import (
    Accepting,
    Disk,
    deploy,
    deploys,
    executor_on,
    finish,
    now,
    settle,
    vms,
)
from vmplan import Closed, InputError, NotFound, Outcome, Plan
from vmplan.plan import recent
from vmplan.testing import FakeDriver, MemoryStore


def states(records):
    return [record.state for record in records]


async def test_an_action_is_waited_for_by_its_id_and_by_its_receipt_at_once():
    async with executor_on(FakeDriver(5)) as executor:
        receipt = await executor.submit(deploys(a="h1", b="h1"))
        whole = asyncio.create_task(executor.wait(receipt))
        first, again = await asyncio.gather(executor.wait(1), executor.wait(1))
        assert (first.action.vm, first.state, again, now()) == ("a", "done", first, 5)
        assert (vms(await whole), now()) == (["a", "b"], 10)
        assert await executor.wait(1) == first


async def test_an_id_and_a_receipt_of_an_earlier_run_are_waited_for():
    store, driver = MemoryStore(), FakeDriver(5)
    async with executor_on(driver, store) as executor:
        receipt = await executor.submit(deploys(ended="h1", sent="h1", unsent="h1"))
        await asyncio.sleep(6)
    async with executor_on(driver, store) as executor:
        assert (await executor.wait(2)).state == "done"
        assert states(await executor.wait(receipt)) == ["done"] * 3
    assert vms(driver.sent) == ["ended", "sent", "unsent"]


@pytest.mark.real_time
@pytest.mark.parametrize("on_disk", [False, True])
async def test_what_the_ledger_has_forgotten_comes_from_the_history(monkeypatch, tmp_path, on_disk):
    monkeypatch.setattr(recent, "RECENT", 1)
    store = tmp_path / "state.db" if on_disk else MemoryStore()
    async with executor_on(FakeDriver(failing={"c": "no disk"}), store, history=4) as executor:
        dropped = await executor.submit(deploys(a="h1"))
        receipt = await executor.submit(deploys(b="h1", c="h1", d="h1"))
        await executor.wait(await executor.submit(deploys(e="h1")))
    async with executor_on(FakeDriver(), store, history=4) as executor:
        assert states(await executor.wait(receipt)) == ["done", "error", "done"]
        assert (await executor.wait(3)).detail == "no disk"
        for unknown in dropped, 1, 0, 6:
            with pytest.raises(NotFound, match="none in the history"):
                await executor.wait(unknown)


async def test_a_timeout_ends_a_wait_and_a_later_wait_gets_the_late_result(monkeypatch):
    monkeypatch.setattr(recent, "RECENT", 1)
    async with executor_on(Accepting(), timeout=5) as executor:
        await executor.submit(deploys(a="h1", b="h2"))
        assert (await executor.wait(1)).state == (await executor.wait(1)).state == "timeout"
        await executor.report(1, Outcome.DONE)
        await executor.report(2, Outcome.DONE)
        assert (await executor.wait(1)).state == "done"


async def test_a_wait_keeps_results_that_even_the_history_has_dropped():
    async with executor_on(driver := FakeDriver(None), history=1) as executor:
        receipt = await executor.submit(deploys(a="h1", b="h2", c="h3"))
        first = asyncio.create_task(executor.wait(1))
        await finish(driver, "a", "b", "c")
        assert (await first).state == "done"
        assert states(await executor.wait(receipt)) == ["done"] * 3


async def test_a_wait_hears_of_results_in_a_commit_that_only_seemed_to_fail(monkeypatch):
    monkeypatch.setattr(recent, "RECENT", 1)
    async with executor_on(driver := FakeDriver(None), disk := Disk()) as executor:
        receipt = await executor.submit(deploys(a="h1", b="h2", c="h3"))
        waiting = asyncio.create_task(executor.wait(receipt))
        await settle()
        disk.lose_next_answer = True
        await finish(driver, "a", "b", "c")
        assert states(await asyncio.wait_for(waiting, 5)) == ["done"] * 3


async def test_a_wait_that_is_given_up_leaves_nothing_behind_and_spares_the_others():
    async with executor_on(FakeDriver(10)) as executor:
        receipt = await executor.submit(deploys(a="h1"))
        for _ in range(3):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(executor.wait(1), 1)
        assert len(executor._engine.subscribers._watches._of_action[1]) == 1
        assert states(await executor.wait(receipt)) == ["done"]
        assert not executor._engine.subscribers._watches._of_action


async def test_a_receipt_is_cancelled_but_for_what_was_sent():
    async with executor_on(FakeDriver(5)) as executor:
        plan = Plan([deploy("sent", "h1"), deploy("a", "h1"), deploy("b", "h2", after=["a"])])
        receipt = await executor.submit(plan)
        await executor.submit(Plan([deploy("follower", "h3", after=[3]), deploy("other", "h1")]))
        assert await executor.cancel(receipt) == [2, 3, 4]
        assert await executor.cancel(receipt) == []
        records = await executor.wait(receipt)
        assert [record.detail for record in records] == ["", *["cancelled on request"] * 2]
        assert (await executor.wait(5)).state == "done"


async def test_a_receipt_of_another_database_is_refused():
    async with executor_on(FakeDriver()) as elsewhere:
        same_id = await elsewhere.submit(deploys(theirs="h1"))
        higher_id = await elsewhere.submit(deploys(more="h1"))
    async with executor_on(FakeDriver()) as executor:
        await executor.pause()
        ours = await executor.submit(deploys(ours="h1"))
        for receipt in same_id, higher_id:
            with pytest.raises(NotFound):
                await executor.cancel(receipt)
        await executor.resume()
        assert states(await executor.wait(ours)) == ["done"]
        with pytest.raises(NotFound, match="another database"):
            await executor.wait(same_id)


async def test_a_wait_refuses_what_is_no_id_and_a_closed_executor():
    async with executor_on(FakeDriver()) as executor:
        for wrong in "1", True, None:
            with pytest.raises(InputError, match="a receipt or an action's ID"):
                await executor.wait(wrong)
    with pytest.raises(Closed):
        await executor.wait(1)
