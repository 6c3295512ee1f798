import pytest

from tests.runtime.small_cloud import cloud, vm
from vmplan import Action, Executor, InputError, Limits, Plan
from vmplan.testing import FakeDriver


async def test_requests_past_the_backlog_are_refused_whole_until_there_is_room():
    async with cloud(FakeDriver(5), {"h1": 1}, limits=Limits(backlog=3)) as controller:
        await controller.request([vm("a"), vm("b")])
        with pytest.raises(InputError, match="2 more VMs would pass its limit of 3"):
            await controller.request([vm("c"), vm("d")])
        assert controller.vms() == ["a", "b"]
        await controller.wait_for("a")
        await controller.request([vm("c"), vm("d")])
        await controller.request([vm("c"), vm("d")])  # Asking twice adds nothing.
        await controller.release(["a"])  # Nor is a terminate held back.
        assert (await controller.wait_for("b")).state == "running"


async def test_a_plan_past_the_backlog_is_refused_whole():
    async with Executor.open(":memory:", FakeDriver(5), limits=Limits(backlog=2)) as executor:
        await executor.submit(Plan([Action.deploy("a", host="h1")]))
        with pytest.raises(InputError, match="has 1 open actions and waiting VMs, and 2 more"):
            await executor.submit(Plan([Action.deploy(name, host="h1") for name in "bc"]))
        assert executor.status().counts["actions_ready"] == 0
