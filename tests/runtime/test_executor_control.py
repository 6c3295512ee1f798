"""Pausing, cancelling, waiting and following along."""

import asyncio

import pytest

from tests.runtime.executor_rig import (
    Accepting,
    action_state,
    deploy,
    deploys,
    endings,
    executor_on,
    finish,
    now,
    plan_status,
    settle,
    vms,
)
from vmplan import Action, Plan
from vmplan.testing import FakeDriver, MemoryStore


def two_clusters():
    return Plan([deploy("e", "h1", cluster="east"), deploy("w", "h2", cluster="west")])


async def test_a_pause_takes_plans_and_follows_what_is_in_flight_but_sends_nothing():
    driver = FakeDriver(5, slow={"stuck": None})
    async with executor_on(driver, timeout=10, max_duration=10) as executor:
        await executor.submit(deploys(a="h1", stuck="h2", b="h1"))
        await executor.pause()
        await executor.submit(deploys(c="h3"))
        await asyncio.sleep(100)
        assert await endings(executor) == {"a": "done", "stuck": "timeout"}
        assert vms(driver.sent) == ["a", "stuck"]
        await executor.resume()
        await settle()
        assert vms(driver.sent) == ["a", "stuck", "b", "c"]


@pytest.mark.parametrize(("cluster", "goes_on"), [(None, []), ("east", ["w"])])
async def test_a_pause_and_its_end_outlast_a_restart(cluster, goes_on):
    driver, store = FakeDriver(), MemoryStore()
    async with executor_on(driver, store) as executor:
        await executor.pause(cluster)
    async with executor_on(driver, store) as executor:
        await executor.submit(two_clusters())
        await asyncio.sleep(10)
        assert vms(driver.sent) == goes_on
        await executor.resume(cluster)
        await executor.idle()
    async with executor_on(driver, store) as executor:
        await executor.wait(await executor.submit(two_clusters()))
    assert sorted(vms(driver.sent)) == ["e", "e", "w", "w"]


async def test_resuming_one_cluster_leaves_the_whole_paused_and_resuming_all_ends_every_pause():
    driver = FakeDriver()
    async with executor_on(driver) as executor:
        for cluster in "east", "west", None:
            await executor.pause(cluster)
        await executor.submit(two_clusters())
        await executor.resume("east")
        await settle()
        assert driver.sent == []
        await executor.resume()
        await settle()
        assert vms(driver.sent) == ["e", "w"]


async def test_cancel_takes_an_unsent_action_and_what_follows_it_and_frees_their_vms():
    driver = FakeDriver(5)
    actions = [
        *deploys(a="h1", b="h1", c="h1").actions,
        Action.poweroff("b", host="h1"),
        deploy("d", "h2", after=["b"]),
    ]
    async with executor_on(driver) as executor:
        a, b, _, off, d = (await executor.submit(Plan(actions))).accepted
        assert await executor.cancel(a.id) == []
        assert await executor.cancel(b.id) == [b.id, off.id, d.id]
        assert await executor.cancel(b.id) == []
        assert (await executor.submit(deploys(b="h3"))).accepted
        await executor.idle()
    assert [(action.vm, action.host) for action in driver.sent] == [
        ("a", "h1"),
        ("b", "h3"),
        ("c", "h1"),
    ]


async def test_cancelling_a_plan_follows_its_sent_actions_to_their_end_and_spares_other_plans():
    driver = FakeDriver(5)
    async with executor_on(driver) as executor:
        receipt = await executor.submit(deploys(a="h1", b="h1", c="h1"))
        await executor.submit(Plan([deploy("other", "h1")], optimizes="default"))
        assert await executor.cancel_plan(receipt.plan) == [a.id for a in receipt.accepted[1:]]
        assert [r.state for r in await executor.wait(receipt)] == ["done", "cancelled", "cancelled"]
        assert plan_status(executor, receipt.plan).state == "done"
        await executor.idle()
    assert vms(driver.sent) == ["a", "other"]


async def test_a_plan_of_which_nothing_was_done_reads_as_cancelled():
    async with executor_on(FakeDriver()) as executor:
        await executor.pause()
        receipt = await executor.submit(deploys(a="h1"))
        await executor.cancel_plan(receipt.plan)
        assert plan_status(executor, receipt.plan).state == "cancelled"


async def test_with_no_timer_deadlines_pass_only_when_the_host_ticks():
    async with executor_on(Accepting(), tick=None) as executor:
        await executor.submit(deploys(a="h1"))
        await asyncio.sleep(1000)
        assert await endings(executor) == {}
        await executor.tick()
        assert await endings(executor) == {"a": "timeout"}


async def test_wait_returns_when_its_own_submission_has_ended_and_can_be_asked_again():
    async with executor_on(FakeDriver(5, slow={"slow": 200})) as executor:
        await executor.submit(deploys(slow="h1"))
        receipt = await executor.submit(deploys(a="h2", slow="h3", b="h2"))
        records = await executor.wait(receipt)
        assert (vms(records), now()) == (["a", "b"], 10)
        await executor.idle()
        assert (await executor.wait(receipt), now()) == (records, 200)


async def test_wait_for_returns_at_the_end_of_the_vms_whole_chain():
    plan = Plan([deploy("a", "h1"), Action.poweroff("a", host="h1"), deploy("b", "h1")])
    async with executor_on(FakeDriver(5)) as executor:
        await executor.submit(plan)
        assert (action_state(await executor.wait_for("a")), now()) == ("done", 10)
        assert (action_state(await executor.wait_for("stranger")), now()) == (None, 10)


async def test_a_waiter_that_gives_up_disturbs_no_other():
    driver = FakeDriver(None)
    async with executor_on(driver) as executor:
        await executor.submit(deploys(a="h1"))
        patient = asyncio.create_task(executor.wait_for("a"))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(executor.wait_for("a"), 5)
        await finish(driver, "a")
        assert action_state(patient.result()) == "done"


async def test_every_stream_gets_the_events_from_its_start_to_its_close():
    async with executor_on(FakeDriver(5, failing={"a": "no image"})) as executor:
        early, closed = executor.events(), executor.events()
        await executor.submit(deploys(a="h1"))
        late = executor.events()
        closed.close()
        await executor.idle()
    start = [(0, "action", "ready"), (0, "action", "applying"), (0, "plan", "applying")]
    end = [(5, "action", "error"), (5, "plan", "error")]
    for stream, expected in (early, start + end), (closed, start), (late, end):
        assert [(event.time, event.kind, event.state) async for event in stream] == expected


async def test_a_stream_that_nobody_reads_keeps_the_newest_events_and_counts_the_rest():
    async with executor_on(FakeDriver()) as executor:
        stream = executor.events(buffer=2)
        await executor.submit(Plan([deploy(f"vm{i}", "h1") for i in range(100)]))
        await executor.idle()
    assert [(event.vm, event.state) async for event in stream] == [("vm99", "done"), (None, "done")]
    assert stream.missed == 3 * 100 + 2 - 2
