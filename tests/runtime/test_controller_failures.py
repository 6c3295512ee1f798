"""Broken VMs, broken hosts and slow hosts, all under the default settings."""

import asyncio

import pytest

from tests.runtime.small_cloud import cloud, homes, host, kinds, now, sent, settle, until, vm, where
from vmplan import ActionFailed, Outcome
from vmplan.testing import FakeDriver, MemoryStore

THREE = {"h1": 20, "h2": 20, "h3": 20}
HALF_FULL = {"h2": [vm("x", 10)], "h3": [vm("y", 10)]}


class Hosts:
    """A deploy takes 5 s, or 240 s if its host must fetch `image`. Broken hosts fail at once."""

    def __init__(self, broken=(), cold=()):
        self.broken, self.cold = set(broken), set(cold)
        self.starts = []

    async def apply(self, action):
        self.starts.append((action.host, round(now())))
        if action.host in self.broken:
            raise ActionFailed("no bridge")
        await asyncio.sleep(240 if action.host in self.cold else 5)
        self.cold.discard(action.host)
        return Outcome.DONE

    def on(self, name):
        return [time for at, time in self.starts if at == name]


def running(controller):
    return [name for name in sorted(controller.vms()) if where(controller, name)[0] == "running"]


@pytest.mark.case("R4")
async def test_a_broken_vm_backs_off_and_is_parked_and_holds_up_no_other():
    driver, store = FakeDriver(failing={"bad": "no such image"}), MemoryStore()
    async with cloud(driver, {"h1": 8}, store=store) as c:
        await c.request([vm("bad"), vm("good")])
        await settle()
        assert (running(c), kinds(c, "bad")) == (["good"], ["backoff"])
        await until(10)
        assert sent(driver).count("deploy bad h1") == 4
    async with cloud(driver, store=store) as c:
        await until(1000)
    async with cloud(driver, store=store) as c:
        await until(2000)
        assert sent(driver).count("deploy bad h1") == 8
        assert c.explain("bad").summary.startswith("parked after 8 failures: ")
        assert c.explain("bad").summary.endswith("no such image")
        driver.failing.clear()
        await c.retry(["bad"])
        await settle()
        assert running(c) == ["bad", "good"]


@pytest.mark.case("R5")
@pytest.mark.parametrize("gap", [0, 6])
async def test_a_host_that_fails_what_runs_elsewhere_is_set_aside(gap):
    driver = Hosts(broken=["h1"])
    async with cloud(driver, THREE, running=HALF_FULL) as c:
        for number in range(10):
            await c.request([vm(f"v{number}")])
            await asyncio.sleep(gap)
        await until(62)
        assert len(running(c)) == 12
        assert len(driver.on("h1")) <= (3 if gap else 10)
        reason = "set aside, since VMs failed on it and then ran elsewhere: no bridge"
        assert (c.host("h1").state, c.host("h1").reason) == ("draining", reason)


@pytest.mark.case("R5")
async def test_a_host_is_tried_again_after_its_rest_which_doubles_until_it_works():
    driver, store = Hosts(broken=["h1"]), MemoryStore()
    async with cloud(driver, THREE, running=HALF_FULL, store=store) as c:
        for name in "abc":
            await c.request([vm(name)])
            await settle()
        await until(20)
    async with cloud(driver, store=store) as c:
        for time, name, state in (60, "d", "draining"), (80, "e", "active"), (190, "f", "draining"):
            await until(time)
            assert c.host("h1").state == state
            await c.request([vm(name)])
        assert driver.on("h1") == [0, 0, 0, 80]
        driver.broken.clear()
        await until(220)
        await c.request([vm("g")])
        await c.idle()
        assert (homes(c)["g"], c.host("h1").state) == ("h1", "active")


@pytest.mark.case("R6")
@pytest.mark.parametrize("asked_at", [0, 3, 100])
async def test_broken_vms_disable_no_host(asked_at):
    bad = [vm(f"bad{number}") for number in range(30)]
    driver = FakeDriver(0.1, failing={each.id: "corrupt image" for each in bad})
    async with cloud(driver, THREE) as c:
        stream = c.events(100_000)
        await c.request(bad)
        await until(asked_at)
        await c.request([vm("good")])
        await until(asked_at + 2)
        assert running(c) == ["good"]
        await until(300)
        stream.close()
        assert [event async for event in stream if event.change == "schedulability"] == []
        assert {where(c, each.id)[0] for each in bad} == {"parked"}


async def test_a_deploy_that_waits_behind_a_slow_one_goes_to_a_host_that_is_free():
    driver = FakeDriver(1, slow={"slow": 240})
    async with cloud(driver, {"h1": 20, "h2": 20}, running={"h2": [vm("x", 10)]}) as c:
        await c.request([vm("slow"), vm("a"), vm("b"), vm("fixed", pin="h1")])
        await until(1.5)
        assert sent(driver) == ["deploy slow h1", "deploy a h2", "deploy b h2"]
        assert (c.explain("fixed").reasons[0].vm, c.host("h1").claimed) == ("slow", {"memory": 2})


async def test_among_hosts_of_about_equal_load_one_with_a_free_slot_is_chosen():
    driver = FakeDriver(5)
    async with cloud(driver, {"h1": 100, "h2": 100}, running={"h2": [vm("x", 3)]}) as c:
        await c.request([vm("a"), vm("b")])
        await settle()
        assert sent(driver) == ["deploy a h1", "deploy b h2"]


@pytest.mark.case("R20")
@pytest.mark.parametrize("count", [6, 20])
async def test_vms_go_where_their_image_is_while_that_host_has_room(count):
    driver = Hosts(cold=["h2", "h3"])
    async with cloud(driver, {"h2": 10, "h3": 10}) as c:
        await c.add_hosts([host("h1", 10, images=["debian"])])
        await c.request(vm(f"v{number}", image="debian") for number in range(count))
        await c.idle()
        assert driver.on("h1") == list(range(0, 5 * min(count, 10), 5))
        assert driver.on("h2")[:1] == driver.on("h3")[:1] == [0] * (count > 10)
        assert len(running(c)) == count


async def test_a_host_that_has_booted_an_image_is_known_to_have_it_after_a_restart():
    driver, store = FakeDriver(), MemoryStore()
    async with cloud(driver, THREE, store=store) as c:
        await c.request([vm("a", image="debian", pin="h3")])
        await c.idle()
    async with cloud(driver, THREE, store=store) as c:
        await c.request([vm("b", image="debian"), vm("c", image="alpine")])
        await c.idle()
        assert homes(c) == {"a": "h3", "b": "h3", "c": "h1"}
