"""Those who wait on an executor or listen to it, from tasks of their own."""

import asyncio
import contextlib
import gc

import pytest

from tests.runtime.executor_rig import Disk, deploys, executor_on, now, settle
from vmplan import StoreError
from vmplan.testing import FakeDriver, MemoryStore


async def test_one_task_may_enter_the_block_and_another_leave_it():
    store, stack = MemoryStore(), contextlib.AsyncExitStack()
    entering = stack.enter_async_context(executor_on(FakeDriver(), store))
    executor = await asyncio.create_task(entering)
    await executor.wait(await executor.submit(deploys(a="h1")))
    await asyncio.create_task(stack.aclose())
    async with executor_on(FakeDriver(), store) as executor:
        assert len(await executor.history()) == 1


async def test_idle_does_not_overtake_a_submission_that_came_before_it():
    disk = Disk(1)
    async with executor_on(FakeDriver(5), disk) as executor:
        in_hand = asyncio.create_task(executor.pause("elsewhere"))
        await settle()
        submitted = asyncio.create_task(executor.submit(deploys(a="h1")))
        await settle()
        await executor.idle()
        assert len(await executor.history()) == 1
        await asyncio.gather(in_hand, submitted)


@pytest.mark.rule(18)
async def test_a_wait_lasts_through_a_short_outage_and_is_told_of_a_long_one():
    disk = Disk()
    async with executor_on(FakeDriver(5), disk) as executor:
        await executor.submit(deploys(a="h1"))
        disk.full = True
        with pytest.raises(StoreError, match="the disk is full"):
            await executor.idle()
        assert 35 < now() < 37
        disk.full = False
        assert (await executor.wait_for("a")).last.state == "done"


async def test_a_reader_that_nothing_else_holds_keeps_getting_events():
    seen = []

    async def follow(executor):
        async for event in executor.events():
            seen.append(event.state)

    async with executor_on(FakeDriver()) as executor:
        asyncio.create_task(follow(executor))  # noqa: RUF006
        await settle()
        gc.collect()
        await executor.submit(deploys(a="h1"))
        await settle()
    assert "done" in seen


async def test_a_vm_whose_action_is_forgotten_is_not_said_to_be_gone():
    async with executor_on(FakeDriver(), history=1) as executor:
        await executor.wait(await executor.submit(deploys(a="h1", b="h1")))
        a, b = await executor.wait_for("a"), await executor.wait_for("b")
    assert (a.state, a.last, a.summary) == (None, None, "it has no open or recent action")
    assert b.last.state == "done"
