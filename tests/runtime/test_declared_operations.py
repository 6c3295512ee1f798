"""A driver gets only the operations that it declares."""

from unittest.mock import AsyncMock

import pytest

from tests.runtime.executor_rig import Scripted, executor_on
from tests.runtime.small_cloud import cloud, sent, settle, vm, where
from vmplan import Action, Application, InputError, Outcome, Plan, Queue, Reason
from vmplan.testing import FakeDriver, MemoryStore

TWO = {"h1": 8, "h2": 8}


@pytest.mark.parametrize("operations", ["none", [], {1: "a log of its own"}])
async def test_a_driver_that_declares_nothing_gets_no_prefetch(operations):
    driver = AsyncMock(**{"apply.return_value": Outcome.DONE})
    if operations != "none":
        driver.operations = operations
    async with cloud(driver, TWO) as c:
        await c.request(vm(name, image="ci") for name in "abc")
        await c.idle()
        (refusal,) = (await c.submit(Plan([Action.prefetch("ci", host="h1")]))).refused
        with pytest.raises(InputError, match="does not declare the operation prefetch"):
            await c.prefetch("ci")
    assert refusal.reason is Reason.UNSUPPORTED
    assert [call.args[0].operation for call in driver.apply.call_args_list] == ["deploy"] * 3


async def test_one_name_in_place_of_a_set_is_refused():
    with pytest.raises(InputError, match="operations must be a set of names, not 'deploy'"):
        async with executor_on(FakeDriver(operations="deploy")):
            pass


async def test_a_drain_and_a_rebalancing_say_that_the_driver_cannot_migrate():
    driver = FakeDriver(operations={"deploy", "terminate", "snapshot"})
    async with cloud(driver, TWO, running={"h1": [vm("a", 4), vm("b", 4)]}) as c:
        assert not (await c.rebalance()).preview.moves
        await c.drain("h1")
        await c.idle()
        assert c.drain_status("h1").progress == "blocked"
        assert c.explain("a").causes[0].endswith("does not declare the operation migrate")
    assert driver.sent == []


async def test_a_victim_is_terminated_at_once_if_the_driver_cannot_power_it_off():
    driver = FakeDriver(operations={"deploy", "terminate"})
    queues = [Queue("root.a"), Queue("root.b", guarantee={"memory": 8}, preempt=True)]
    async with cloud(driver, {"h1": 8}, queues=queues) as c:
        for name in "ab":
            await c.add_application(Application(name, queue=f"root.{name}"))
            await c.request([vm(name, 8, application=name)])
            await c.wait_for(name)
    assert sent(driver) == ["deploy a h1", "terminate a h1", "deploy b h1"]


async def test_a_call_that_needs_an_undeclared_operation_changes_nothing():
    async with cloud(FakeDriver(operations={"migrate"}), TWO, running={"h1": [vm("x")]}) as c:
        with pytest.raises(InputError, match=r"no VM can be requested: .* operation deploy"):
            await c.request([vm("a")])
        with pytest.raises(InputError, match=r"VM x cannot be released: .* operation terminate"):
            await c.release(["x"])
        assert (c.vms(), where(c, "x"), c.explain("x").causes) == (["x"], ("running", "h1"), [])


async def test_actions_stored_for_another_driver_do_not_reach_this_one():
    store, plan = MemoryStore(), Plan(Action.prefetch(image, host="h1") for image in "ab")
    async with executor_on(FakeDriver(None, operations={"prefetch"}), store) as executor:
        await executor.submit(plan)
    async with executor_on(driver := Scripted(), store) as executor:
        await executor.idle()
        await settle()
        assert {record.state for record in await executor.history()} == {"error", "cancelled"}
    assert driver.sent == driver.probed == []


async def test_a_vm_that_has_lost_its_host_says_that_the_driver_cannot_deploy_it():
    async with cloud(FakeDriver(operations={"migrate"}), TWO, running={"h1": [vm("x")]}) as c:
        await c.fence("h1")
        await c.idle()
        assert c.explain("x").summary == "the driver does not declare the operation deploy"
