import asyncio
import subprocess
import sys
import traceback

import pytest

from vmplan import VM, Controller, Host, InputError, Limits
from vmplan.testing import FakeDriver, MemoryStore, run_virtual


@pytest.fixture(params=["memory", "sqlite"])
def database(request, tmp_path):
    return MemoryStore() if request.param == "memory" else tmp_path / "state.db"


async def deploy(controller):
    await controller.add_hosts([Host("h1", {"cpu": 1})])
    await controller.request([VM("web", {"cpu": 1})])


def test_a_controller_follows_the_clock_which_stands_still_while_the_database_works(database):
    async def main():
        async with Controller.open(database, FakeDriver(seconds=100)) as controller:
            began = controller.status().time
            await deploy(controller)
            assert controller.status().time - began < 0.001
            await controller.idle()
            return controller.status().time - began

    assert run_virtual(main()) == pytest.approx(100, abs=0.001)


def test_the_time_between_two_owners_counts(database, caplog):
    async def main():
        driver = FakeDriver(seconds=None)
        async with Controller.open(database, driver) as controller:
            began = controller.status().time
            await deploy(controller)
            await asyncio.sleep(10)
        await asyncio.sleep(5000)
        async with Controller.open(database, driver, limits=Limits(max_duration=3600)) as again:
            assert again.status().time - began == pytest.approx(5010)
            await asyncio.sleep(5)
            assert again.explain("web").outcome_unknown

    run_virtual(main())
    assert "the stored times are moved" not in caplog.text


def test_a_deadlock_is_an_error_that_shows_where_the_test_waits():
    async def main():
        await asyncio.sleep(365 * 86400)
        await asyncio.Event().wait()

    with pytest.raises(RuntimeError, match="deadlock") as raised:
        run_virtual(main())
    assert "await asyncio.Event().wait()" in "".join(traceback.format_exception(raised.value))


def test_a_vain_wait_for_a_controller_is_given_up_and_the_database_is_released(database):
    async def main(wait):
        async with Controller.open(database, FakeDriver(seconds=None)) as controller:
            await deploy(controller)
            await wait()

    with pytest.raises(RuntimeError, match=r"has not ended after .* on the virtual clock"):
        run_virtual(main(asyncio.Event().wait), timeout=0.05)
    run_virtual(main(lambda: asyncio.sleep(1)))


def test_real_io_is_refused():
    with pytest.raises(RuntimeError, match="do not follow the virtual clock"):
        run_virtual(asyncio.create_subprocess_exec("true"))


def test_a_function_in_place_of_its_coroutine_is_refused():
    with pytest.raises(InputError, match="takes a coroutine"):
        run_virtual(deploy)


def test_the_kit_needs_no_pytest():
    code = "import sys, vmplan.testing as t; type('T', (t.DriverConformance,), {});"
    subprocess.run([sys.executable, "-c", code + "assert 'pytest' not in sys.modules"], check=True)
