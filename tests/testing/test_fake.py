import asyncio
import contextlib

import attrs
import pytest

from vmplan import VM, Action, ActionFailed, Controller, Host, InputError, NotFound, Outcome
from vmplan.testing import FakeDriver, Flaky, run_virtual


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


HOSTS = [Host("h1", {"cpu": 8}), Host("h2", {"cpu": 8})]


@contextlib.asynccontextmanager
async def running_web(driver, **options):
    async with Controller.open(":memory:", driver, **options) as controller:
        await controller.add_hosts(HOSTS)
        await controller.request([VM("web", {"cpu": 1})])
        await controller.idle()
        yield controller


async def test_it_knows_what_runs_where_and_at_what_size():
    driver = FakeDriver(1)
    steps = [
        (Action("resize", "web", "h1", spec=VM("web", {"cpu": 4})), ("h1", "running", 4)),
        (Action.migrate("web", source="h1", host="h2"), ("h2", "running", 4)),
        (Action.poweroff("web", host="h2"), ("h2", "off", 4)),
        (Action("snapshot", "web", "h2"), ("h2", "off", 4)),
        (Action.resume("web", host="h2"), ("h2", "running", 4)),
        (Action.terminate("web", host="h1"), ("h2", "running", 4)),
    ]
    driver.add_guest(VM("web", {"cpu": 1}), host="h1")
    for action, expected in steps:
        await driver.apply(action)
        guest = driver.guests["web"]
        assert (guest.host, guest.state, guest.resources["cpu"]) == expected
    await driver.apply(Action.terminate("web", host="h2"))
    assert driver.guests == {}


async def test_a_failure_may_be_an_error_of_its_own_and_leaves_no_guest():
    driver = FakeDriver(failing={"web": ActionFailed("no such image", retry=False)})
    async with running_web(driver) as controller:
        assert controller.explain("web").state == "parked"
    assert (len(driver.sent), driver.guests) == (1, {})


async def test_a_guest_that_has_vanished_can_only_be_deployed_or_terminated():
    driver = FakeDriver()
    driver.add_guest(VM("web", {"cpu": 1}), host="h1")
    driver.vanish("web")
    with pytest.raises(ActionFailed, match="does not exist"):
        await driver.apply(Action.resume("web", host="h1"))
    with pytest.raises(NotFound, match="no guest web"):
        driver.crash("web")
    await driver.apply(Action.deploy("web", host="h2"))
    assert await driver.apply(Action.poweroff("web", host="h2")) is Outcome.DONE


async def test_on_a_lost_host_new_actions_fail_and_the_others_are_unknown_until_it_is_back():
    driver, deploy = FakeDriver(10), Action.deploy("web", host="h1")
    [call] = await begun(driver, deploy)
    driver.lose_host("h1")
    with pytest.raises(ConnectionError):
        await call
    with pytest.raises(ActionFailed, match="h1 does not answer"):
        await driver.apply(Action.migrate("db", source="h1", host="h2"))
    await asyncio.sleep(20)
    assert await driver.probe(deploy) is Outcome.UNKNOWN
    driver.restore_host("h1")
    with pytest.raises(ActionFailed, match="h1 was lost"):
        await driver.probe(deploy)
    assert driver.guests == {}


async def test_a_flaky_driver_goes_wrong_alike_for_one_seed_and_the_accounts_still_match():
    async def story(seed):
        flaky = Flaky(failure=0.1, lost_request=0.2, lost_reply=0.2, unknown=0.2, seed=seed)
        driver = FakeDriver(1, flaky=flaky)
        async with Controller.open(":memory:", driver) as controller:
            await controller.add_hosts(HOSTS)
            await controller.request([VM(f"vm-{n}", {"cpu": 0.5}) for n in range(20)])
            for vm in controller.vms():
                assert (await controller.wait_for(vm)).host == driver.guests[vm].host
            assert await controller.history(state="error")
        return [str(action) for action in driver.sent]

    first = await story(1)
    assert first == await story(1) != await story(2)
    assert len(set(first)) < len(first)


@pytest.mark.parametrize(
    ("mishap", "error", "found", "guests"),
    [
        ("lost_request", ConnectionError, "absent", 0),
        ("lost_reply", ConnectionError, "done", 1),
        ("unknown", None, "unknown", 1),
    ],
)
async def test_each_mishap_is_what_its_name_says(mishap, error, found, guests):
    driver, deploy = FakeDriver(flaky=Flaky(**{mishap: 1})), Action.deploy("web", host="h1")
    with pytest.raises(error) if error else contextlib.nullcontext():
        await driver.apply(deploy)
    assert (await driver.probe(deploy), len(driver.guests)) == (found, guests)


def test_a_chance_above_one_is_refused():
    with pytest.raises(InputError, match="failure must be a chance from 0 to 1, not 10"):
        Flaky(failure=10)


async def test_a_controller_reboots_resizes_and_performs_with_it():
    driver = FakeDriver(operations={*FakeDriver.operations, "snapshot"})
    async with running_web(driver) as controller:
        await controller.reboot(["web"])
        await controller.resize("web", {"cpu": 3})
        await controller.perform("web", "snapshot")
        await controller.idle()
        assert [record.state for record in await controller.history()] == ["done"] * 4
    assert driver.guests["web"].resources == {"cpu": 3}


def test_its_inventory_tells_a_controller_what_happened_behind_its_back():
    run_virtual(sync_at_the_instant_of_the_last_deploy())


async def sync_at_the_instant_of_the_last_deploy():
    driver, hosts = FakeDriver(), [*HOSTS, Host("h3", {"cpu": 8})]
    async with Controller.open(":memory:", driver) as controller:
        await controller.add_hosts(hosts)
        lives = {"phoenix": "restart", "crashed": None, "gone": None}
        await controller.request([VM(vm, {"cpu": 1}, pin="h1", on_lost=lives[vm]) for vm in lives])
        await controller.idle()
        driver.crash("phoenix")
        driver.crash("crashed", "out of memory")
        assert driver.inventory(hosts)["crashed"]["crashed"] == "out of memory"
        driver.vanish("gone")
        driver.add_guest(VM("found", {"cpu": 1}), host="h2")
        driver.lose_host("h3")
        await controller.sync(**driver.inventory(hosts))
        await controller.idle()
        states = {vm: controller.explain(vm).state for vm in controller.vms()}
        assert states == {"phoenix": "running", "crashed": "off", "found": "running"}
        assert controller.host("h3").reason.endswith("it does not answer")
    assert driver.guests["phoenix"].state == "running"
