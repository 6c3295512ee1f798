import asyncio

import anyio

from vmplan import VM, Action, Controller, Host, Plan, VmplanError
from vmplan.service.watching import Gate, keep_watching
from vmplan.testing import FakeDriver


class Flaky(FakeDriver):
    def __init__(self, faults):
        super().__init__()
        self.faults = faults
        self.calls = []

    async def watch(self, controller):
        self.calls.append((anyio.current_time(), len(self.sent)))
        if len(self.calls) <= self.faults:
            raise ExceptionGroup("tasks", [VmplanError("refused: password=hunter2")])
        await anyio.sleep_forever()


async def test_a_failing_watch_shows_and_is_called_again_ever_more_slowly(caplog):
    gate = Gate(driver := Flaky(faults=7))
    async with Controller.open(":memory:", gate) as controller:
        task = asyncio.create_task(keep_watching(driver, controller, gate))
        await anyio.sleep(100)
        assert "refused: password=***" in repr(controller.status())
        await anyio.sleep(30)
        assert "refused" not in repr(controller.status())
        task.cancel()
    times = [round(time - driver.calls[0][0]) for time, _ in driver.calls]
    assert times == [0, 1, 3, 7, 15, 31, 61, 91]
    assert caplog.messages == ["the driver's watch failed: refused: password=***"]


async def test_nothing_is_sent_before_the_watch_has_begun():
    gate = Gate(driver := Flaky(faults=0))
    async with Controller.open(":memory:", gate) as controller:
        await controller.add_hosts([Host("h1", {"cpu": 1})])
        await controller.request([VM("web", {"cpu": 1})])
        await anyio.sleep(5)
        task = asyncio.create_task(keep_watching(driver, controller, gate))
        await controller.idle()
        task.cancel()
    assert (driver.calls[0][1], len(driver.sent)) == (0, 1)


def test_a_driver_is_given_no_call_that_it_lacks():
    assert not any(hasattr(Gate(object()), name) for name in ("probe", "abort", "progress"))


async def test_a_drivers_operations_progress_and_abort_reach_the_controller():
    class Talkative(FakeDriver):
        async def progress(self, action):
            return "half way"

    gate = Gate(driver := Talkative(None, operations={"deploy", "terminate"}, can_abort=True))
    gate.opened.set()
    async with Controller.open(":memory:", gate) as controller:
        await controller.add_hosts([Host("h1", {"cpu": 2})])
        await controller.adopt([VM("db", {"cpu": 1})], host="h1")
        receipt = await controller.submit(Plan([Action.poweroff("db", host="h1")]))
        assert receipt.refused[0].reason == "unsupported"
        await controller.request([VM("web", {"cpu": 1})])
        await anyio.sleep(20)
        assert controller.explain("web").actions[0].progress == "half way"
        await controller.release(["web"])
        await controller.idle()
    assert driver.aborted == driver.sent
