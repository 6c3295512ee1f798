"""Within a priority the cause orders dispatch, and no cause starves another."""

import asyncio

import pytest

from tests.runtime.small_cloud import cloud, now, sent, settle, until, vm
from vmplan import Limits
from vmplan.plan.tiers import MAX_OVERTAKES
from vmplan.testing import FakeDriver

UNEVEN = {"full": [vm(f"bulk{n}", 2) for n in range(30)]}


@pytest.mark.rule(7)
@pytest.mark.parametrize("verb", ["fence", "drain"])
@pytest.mark.parametrize("seconds", [60, 1000])
async def test_restarts_and_drains_go_before_a_rebalancing_however_long_that_has_waited(
    verb, seconds
):
    hosts, running = dict.fromkeys(("full", "new", "sick"), 64), {"sick": [vm("db", 28)], **UNEVEN}
    async with cloud(driver := FakeDriver(seconds), hosts, running=running, tick=20) as c:
        await c.rebalance()
        await until(2.5 * seconds)
        await getattr(c, verb)("sick")
        await until(3.5 * seconds)
        assert [action.vm for action in driver.sent].index("db") == 3


@pytest.mark.rule(7)
async def test_a_release_goes_before_older_requests_but_not_before_a_higher_priority():
    async with cloud(driver := FakeDriver(1), {"h1": 8}, running={"h1": [vm("x")]}) as c:
        await c.request([vm("a"), vm("b")])
        await settle()
        await c.release(["x"])
        await c.request([vm("urgent", priority=1)])
        await c.idle()
    assert [action.vm for action in driver.sent] == ["a", "urgent", "x", "b"]


@pytest.mark.rule(7)
@pytest.mark.parametrize("cap", ["host", "cluster"])
@pytest.mark.parametrize(("seconds", "passed_by"), [(1, MAX_OVERTAKES), (200, 4)])
async def test_a_request_gets_its_turn_in_a_long_run_of_releases(cap, seconds, passed_by):
    old = [vm(f"x{n}") for n in range(50)]
    limits, target = (Limits(), "h1") if cap == "host" else (Limits(per_cluster=1), "h2")
    hosts, driver = {"h1": 99, "h2": 99}, FakeDriver(seconds)
    async with cloud(driver, hosts, running={"h1": old}, limits=limits, tick=20) as c:
        await c.release(each.id for each in old)
        await c.request([vm("a", pin=target)])
        await c.wait_for("a")
    assert sent(driver).index(f"deploy a {target}") == 1 + passed_by


@pytest.mark.rule(10)
async def test_a_rebalancing_goes_on_while_requests_keep_its_hosts_busy_in_turn():
    async with cloud(driver := FakeDriver(10), {"full": 99, "new": 99}, running=UNEVEN) as c:
        await c.request([vm("first", pin="new")])
        await settle()
        await c.rebalance()
        while now() < 300:
            for name in "full", "new":
                await c.request([vm(f"{name} {now()}", 0.01, pin=name)])
                await asyncio.sleep(4)
        assert any(action.operation == "migrate" for action in driver.sent)


@pytest.mark.rule(8)
async def test_an_operation_can_have_slots_of_its_own():
    old, limits = [vm(f"x{n}") for n in range(3)], Limits(operations={"terminate": 2})
    async with cloud(driver := FakeDriver(9), {"h1": 8}, running={"h1": old}, limits=limits) as c:
        await c.request([vm("a"), vm("b")])
        await settle()
        await c.release(each.id for each in old)
        await settle()
        assert sent(driver) == ["deploy a h1", "terminate x0 h1", "terminate x1 h1"]
