"""Why an action exists, and what it claims, are stored with it."""

import pytest

from tests.runtime.small_cloud import books, cloud, settle, until, vm
from tests.tenants.farm import farm, member
from vmplan import Action, Cause, Executor, Facts, Plan, Queue
from vmplan.testing import FakeDriver, MemoryStore

STORIES = {
    "request": (lambda c: c.request([vm("c")]), ["deploy"]),
    "release": (lambda c: c.release(["a"]), ["terminate"]),
    "restart": (lambda c: c.fence("h1"), ["deploy", "deploy"]),
    "drain": (lambda c: c.drain("h1"), ["migrate", "migrate"]),
    "repair": (lambda c: c.update([vm("a", 2, pin="h2")]), ["migrate"]),
    "replace": (lambda c: c.request([vm("c", pin="h1", replaces=["a"])]), ["migrate", "deploy"]),
    "rebalance": (lambda c: c.rebalance(), ["migrate"]),
    "submit": (lambda c: c.submit(Plan([Action.poweroff("a", host="h1")])), ["poweroff"]),
}


@pytest.mark.parametrize("cause", STORIES)
async def test_the_cause_outlasts_a_restart_and_reaches_the_driver_and_the_history(cause):
    story, operations = STORIES[cause]
    store, driver, running = MemoryStore(), FakeDriver(), {"h1": [vm("a", 2), vm("b", 2)]}
    async with cloud(driver, {"h1": 8, "h2": 8}, running=running, store=store) as c:
        await c.pause()
        await story(c)
        await until(2)
    async with cloud(driver, store=store) as c:
        await c.resume()
        await c.idle()
        assert [(a.operation, a.cause) for a in driver.sent] == [(o, cause) for o in operations]
        assert {record.action.cause for record in await c.history()} == {Cause(cause)}


async def test_an_eviction_and_the_deploy_that_it_is_for_have_the_cause_preempt():
    queues = [Queue("a"), Queue("b", guarantee={"memory": 1}, preempt=True)]
    driver = FakeDriver()
    async with farm(driver, {"h1": 1}, "ab", running={"h1": [member("a.0")]}, queues=queues) as c:
        await c.request([member("b.0")])
        await until(40)
        assert [action.cause for action in driver.sent] == ["preempt"] * 3


async def test_a_caller_cannot_pass_its_action_off_as_the_schedulers():
    async with Executor.open(":memory:", FakeDriver()) as executor:
        receipt = await executor.submit(Plan([Action("deploy", "a", "h1", cause=Cause.RESTART)]))
        assert receipt.accepted[0].cause is Cause.SUBMIT


async def test_a_claim_follows_its_vms_real_size_and_outlasts_a_restart():
    store, driver = MemoryStore(), FakeDriver(None)
    async with cloud(driver, {"h1": 8}, store=store) as c:
        await c.request([vm("a", 2)])
        await settle()
        await c.record_facts({"a": Facts(resources={"memory": 5})})
        assert books(c, "h1") == (0, 5)
    async with cloud(driver, store=store) as c:
        assert c.explain("a").actions[0].claim == (("memory", 5000),)
        assert books(c, "h1") == (0, 5)
