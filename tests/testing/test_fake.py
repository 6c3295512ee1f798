import asyncio

import attrs
import pytest

from vmplan import VM, Action, ActionFailed, Controller, Host, Outcome
from vmplan.testing import FakeDriver


async def begun(driver, *actions):
    calls = [asyncio.create_task(driver.apply(action)) for action in actions]
    await asyncio.sleep(1)
    return calls


async def test_by_default_it_gets_no_prefetch_and_a_release_waits_for_the_deploy():
    async with Controller.open(":memory:", driver := FakeDriver(slow={"web": None})) as controller:
        await controller.add_hosts([Host("h1", {"cpu": 1})])
        await controller.request([VM("web", {"cpu": 1}, image="debian")])
        await asyncio.sleep(10)
        await controller.release(["web"])
        await asyncio.sleep(10)
        driver.slow.clear()
        driver.finish("web")
        await controller.idle()
    assert [action.operation for action in driver.sent] == ["deploy", "terminate"]


async def test_a_prefetch_goes_by_its_image_or_by_its_image_and_host():
    driver = FakeDriver(slow={"debian": None, ("debian", "h4"): 0})
    calls = await begun(driver, *(Action.prefetch("debian", host=f"h{n}") for n in range(1, 5)))
    assert list(driver.running) == [("debian", "h1"), ("debian", "h2"), ("debian", "h3")]
    driver.finish(("debian", "h1"), error="no space")
    driver.finish("debian")
    ends = await asyncio.gather(*calls, return_exceptions=True)
    assert list(map(str, ends)) == ["no space", "done", "done", "done"]
    assert [host for host, images in driver.images.items() if images] == ["h2", "h3", "h4"]
    with pytest.raises(KeyError):
        driver.finish("debian")


async def test_an_image_that_a_deploy_has_fetched_takes_no_time_until_it_is_evicted():
    driver = FakeDriver(slow={"debian": None})
    spec = VM("web", {"cpu": 1}, image="debian")
    await driver.apply(attrs.evolve(Action.deploy("web", host="h1"), spec=spec))
    assert await driver.apply(Action.prefetch("debian", host="h1")) is Outcome.DONE
    await driver.apply(attrs.evolve(Action.prefetch("alma", host="h1"), evict=("debian",)))
    assert driver.images == {"h1": {"alma"}}


async def test_an_abort_fails_the_operation_at_once():
    driver, deploy = FakeDriver(None, can_abort=True), Action.deploy("web", host="h1")
    [call] = await begun(driver, deploy)
    await driver.abort(deploy)
    with pytest.raises(ActionFailed, match="was stopped"):
        await call
    assert (driver.aborted, driver.running) == ([deploy], {})
