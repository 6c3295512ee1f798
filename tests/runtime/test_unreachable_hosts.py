"""The actions of an unreachable host wait for it, and cost no other host a slot."""

import asyncio

import pytest

from tests.runtime.small_cloud import books, cloud, host, kinds, sent, settle, until, vm, where
from vmplan import Action, Limits, Outcome, Plan
from vmplan.testing import FakeDriver, MemoryStore

HOSTS = [host("dead"), host("live")]
SETTINGS = {"running": {"dead": [vm("x"), vm("y")]}, "limits": Limits(per_cluster=1)}
SIZES = {"dead": 8, "live": 8}


async def lose(c, how="unreachable"):
    await (
        c.sync(HOSTS, unreachable={"dead": "no route"})
        if how == "unreachable"
        else c.sync(HOSTS[1:])
    )


@pytest.mark.parametrize("how", ["unreachable", "missing"])
async def test_nothing_is_sent_to_a_lost_host_until_it_is_back(how):
    driver, store = FakeDriver(1), MemoryStore()
    async with cloud(driver, SIZES, store=store, **SETTINGS) as c:
        await lose(c, how)
        await c.release(["x"])
    async with cloud(driver, store=store, limits=SETTINGS["limits"]) as c:
        await c.request([vm("a")])
        await c.idle()
        assert (sent(driver), kinds(c, "x")[0]) == (["deploy a live"], "unreachable")
        await c.sync(HOSTS)
        await c.idle()
        assert c.vms() == ["a", "y"]


async def test_an_action_in_flight_gives_back_the_clusters_slot_until_its_host_is_back():
    driver = FakeDriver(1, slow={"x": None})
    async with cloud(driver, SIZES, **SETTINGS) as c:
        await c.release(["x", "y"])
        await c.request([vm("a", pin="live")])
        await lose(c)
        await until(2)
        assert where(c, "a") == ("running", "live")
        await c.sync(HOSTS)
        await c.request([vm("b", pin="live")])
        await until(5)
        assert sent(driver) == ["terminate x dead", "deploy a live"]


async def test_a_fence_ends_what_waited_for_the_host():
    async with cloud(driver := FakeDriver(1), SIZES, **SETTINGS) as c:
        await lose(c)
        await c.release(["x"])
        await c.fence("dead")
        await c.idle()
        assert (c.vms(), sent(driver)) == (["y"], ["deploy y live"])


async def test_a_drains_unsent_moves_off_a_lost_host_give_back_their_room_and_a_callers_wait():
    async with cloud(driver := FakeDriver(1), SIZES, **SETTINGS) as c:
        await c.pause()
        await c.submit(Plan([Action.migrate("x", source="dead", host="live")]))
        await c.drain("dead")
        await settle()
        assert books(c, "live") == (0, 2)
        await lose(c)
        await c.resume()
        await c.idle()
        assert (books(c, "live"), driver.sent) == ((0, 1), [])
        await c.sync(HOSTS)
        await c.idle()
        assert books(c, "live") == (2, 0)


async def test_a_deploy_that_never_reached_a_lost_host_goes_elsewhere():
    class Cut(FakeDriver):
        async def apply(self, action):
            if action.host == "dead":
                await until(5)
                raise ConnectionError("no route")
            return await super().apply(action)

    async with cloud(Cut(1), SIZES) as c:
        await c.request([vm("a")])
        await until(1)
        assert where(c, "a") == ("starting", "dead")
        await lose(c)
        await until(10)
        assert where(c, "a") == ("running", "live")


async def test_a_prefetch_for_a_fenced_host_is_refused_and_does_not_hold_up_its_return():
    async with cloud(FakeDriver(operations=["deploy", "prefetch"]), SIZES) as c:
        await lose(c)
        await c.fence("dead")
        receipt = await c.submit(Plan([Action.prefetch("debian", host="dead")]))
        assert [(r.reason, r.message) for r in receipt.refused] == [
            ("host_draining", "dead is fenced")
        ]
        await c.undrain("dead")


async def test_a_deploy_that_is_found_absent_as_its_owner_leaves_does_not_wait_for_a_lost_host():
    store, leaving = MemoryStore(), asyncio.Event()

    class Driver:
        async def apply(self, action):
            return Outcome.RUNNING

        async def probe(self, action):
            if c.host("dead").state == "active":
                return Outcome.RUNNING
            leaving.set()
            return Outcome.ABSENT

    async with cloud(Driver(), {"dead": 8}, store=store) as c:
        await c.request([vm("a")])
        await settle()
        await lose(c)
        await leaving.wait()
    async with cloud(FakeDriver(), store=store) as c:
        await until(100)
        assert where(c, "a") == ("running", "live")
