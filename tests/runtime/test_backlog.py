import asyncio
import threading

import pytest

from tests.runtime.small_cloud import cloud, vm
from vmplan import Action, Executor, InputError, Limits, Plan
from vmplan.state.commands.vms import Request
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


@pytest.mark.real_time
async def test_a_large_call_leaves_the_loop_running_and_no_reader_sees_half_of_it(monkeypatch):
    loop, run = asyncio.get_running_loop(), Request.run
    halfway, go_on = asyncio.Event(), threading.Event()

    def in_halves(command, state, now):
        run(Request(command.vms[:1000]), state, now)
        loop.call_soon_threadsafe(halfway.set)
        assert go_on.wait(60), "the loop was blocked"
        run(Request(command.vms[1000:]), state, now)

    monkeypatch.setattr(Request, "run", in_halves)
    async with cloud(FakeDriver()) as controller:
        call = asyncio.create_task(controller.request([vm(f"v{i}") for i in range(2000)]))
        await halfway.wait()
        threading.Timer(0.05, go_on.set).start()
        assert len(controller.vms()) == 2000
        await call
