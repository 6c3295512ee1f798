"""A call from any thread but the loop's is refused, since it could corrupt the state."""

import asyncio

import pytest

from tests.runtime.small_cloud import cloud
from vmplan import InputError
from vmplan.testing import FakeDriver

pytestmark = pytest.mark.real_time


@pytest.mark.parametrize(
    "call",
    [
        lambda c: c.find(),
        lambda c: c.status(),
        lambda c: c.events(),
        lambda c: asyncio.run(c.cordon("h0")),
        lambda c: asyncio.run(c.tick()),
        lambda c: asyncio.run(c.wait_for("web")),
        lambda c: asyncio.run(c.history()),
    ],
)
async def test_a_call_from_another_thread_is_refused_and_changes_nothing(call):
    async with cloud(FakeDriver(), {"h0": 8}) as controller:
        with pytest.raises(InputError, match="comes from another thread"):
            await asyncio.to_thread(call, controller)
        await controller.tick()
        assert controller.host("h0").state == "active"


async def test_the_way_that_the_error_names_works():
    async with cloud(FakeDriver(), {"h0": 8}) as controller:
        loop = asyncio.get_running_loop()

        def cordon():
            return asyncio.run_coroutine_threadsafe(controller.cordon("h0"), loop).result()

        assert await asyncio.to_thread(cordon)
