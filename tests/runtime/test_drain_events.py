"""A drain's verdicts, as events."""

import asyncio

import pytest

from tests.runtime.small_cloud import cloud, host, vm
from tests.runtime.test_events import read, story
from vmplan import Outcome
from vmplan.state import drains
from vmplan.testing import FakeDriver, MemoryStore


async def told(controller):
    await controller.idle()
    return story(await read(controller.events(after=0)), "drain")


@pytest.fixture
def verdicts(monkeypatch):
    """The hosts that were judged."""
    judged, judge = [], drains.drain_verdict

    def counted(state, name, *arguments, **options):
        judged.append(name)
        return judge(state, name, *arguments, **options)

    monkeypatch.setattr(drains, "drain_verdict", counted)
    return judged


async def test_each_turn_of_a_drain_is_told_once_whatever_restarts_come_between():
    store, running = MemoryStore(), {"h1": [vm("small", 1), vm("big", 6)]}
    expected = ["moving drain", "blocked stuck"]
    async with cloud(FakeDriver(5), {"h1": 8, "h2": 4}, running=running, store=store) as c:
        await c.drain("h1")
        assert await told(c) == expected
        (blocked,) = [e for e in await read(c.events(after=0)) if e.state == "blocked"]
        assert (blocked.host, blocked.detail[:21]) == ("h1", "big (no host has room")
    async with cloud(FakeDriver(5), store=store) as c:
        await asyncio.sleep(100)
        assert await told(c) == expected
        await c.add_hosts([host("h3")])
        expected += ["moving unblocked", "done empty"]
        assert await told(c) == expected
    async with cloud(FakeDriver(5), store=store) as c:
        await c.undrain("h1")
        assert await told(c) == expected
        await c.drain("h1")
        assert await told(c) == [*expected, "moving drain", "done empty"]


@pytest.mark.parametrize("running", [{}, {"h2": [vm("a", on_lost="restart")]}])
async def test_a_blocked_drain_is_done_when_its_last_vm_leaves_by_itself(running):
    vms = {"h1": [vm("a", on_lost="restart")]}
    async with cloud(FakeDriver(), {"h1": 8, "h2": 0.5}, running=vms) as c:
        await c.drain("h1")
        assert await told(c) == ["moving drain", "blocked stuck"]
        await asyncio.sleep(5)
        await c.sync([host("h1"), host("h2", 0.5)], running={"h1": [], "h2": []} | running, age=0)
        assert (await told(c))[2:] == ["done empty"]


@pytest.mark.parametrize("call", ["undrain", "fence", "decommission"])
async def test_a_drain_that_is_called_off_says_by_what(call):
    async with cloud(FakeDriver(), {"h1": 8}, running={"h1": [vm("a")]}) as c:
        await c.drain("h1")
        await c.idle()
        await getattr(c, call)("h1", **({"fenced": True} if call == "decommission" else {}))
        assert await told(c) == ["moving drain", "blocked stuck", f"cancelled {call}"]


async def test_a_drain_follows_what_happens_on_other_hosts():
    running = {"h1": [vm("a", 6)], "h2": [vm("b", 6)]}
    async with cloud(FakeDriver(None), {"h1": 8, "h2": 8}, running=running) as c:
        await c.drain("h1")
        await c.idle()
        await c.release(["b"])
        await asyncio.sleep(5)
        assert c.drain_status("h1").progress == "moving"
        assert story(await read(c.events(after=0)), "drain")[-1] == "moving unblocked"
        await c.occupy("h2", {"memory": 4})
        await c.report(1, Outcome.DONE)
        await asyncio.sleep(5)
        assert await told(c) == [
            "moving drain",
            "blocked stuck",
            "moving unblocked",
            "blocked stuck",
        ]


async def test_only_a_drain_that_may_have_changed_is_judged(verdicts):
    hosts, running = {"h1": 8, "h2": 4, "h3": 4}, {"h1": [vm("big", 6)]}
    async with cloud(FakeDriver(), hosts, running=running) as c:
        await asyncio.sleep(5)
        assert verdicts == []
        await asyncio.gather(c.drain("h1"), c.drain("h3"))
        await asyncio.sleep(5)
        verdicts.clear()
        await asyncio.sleep(20.5)
        assert verdicts == []
        for number in range(20):
            await c.adopt([vm(f"vm{number}", 0.1)], host="h2")
        await asyncio.sleep(5)
        assert verdicts == ["h1"]
