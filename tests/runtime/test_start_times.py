"""A deploy goes where it starts soonest, by the times that the controller has seen."""

import asyncio
from unittest.mock import Mock

import pytest

from tests.runtime.small_cloud import cloud, homes, host, now, sent, settle, until, vm
from vmplan import Action, Application, Limits, Outcome, Plan, Queue
from vmplan.state import unsent_deploys
from vmplan.testing import FakeDriver, MemoryStore


class Caches:
    """A driver that cannot prefetch: a deploy first downloads the image, if its host lacks it."""

    def __init__(self, download):
        self.download = download
        self.has = {("h1", "ci")}

    async def apply(self, action):
        if action.operation == "deploy":
            if (key := (action.host, action.spec.image)) not in self.has:
                await asyncio.sleep(self.download)
                self.has.add(key)
            await asyncio.sleep(10)
        return Outcome.DONE


async def test_a_queued_deploy_takes_the_first_slot_that_comes_free_anywhere():
    driver = FakeDriver(10, slow={"slow": 240, "quick": 3})
    async with cloud(driver, {"h1": 8, "h2": 8}) as c:
        await c.request([vm("slow"), vm("quick"), vm("a")])
        await settle()
        assert homes(c)["a"] == "h1"
        await until(3.01)
        assert sent(driver)[-1] == "deploy a h2"


@pytest.mark.parametrize("change", ["a new host", "an undrain", "a release"])
async def test_a_queued_deploy_takes_a_host_as_soon_as_that_can_have_it(change):
    driver = FakeDriver(0, slow={"slow": None})
    async with cloud(driver, {"h1": 8, "h2": 8, "h3": 8}, running={"h3": [vm("x", 8)]}) as c:
        await c.cordon("h2")
        await c.request([vm("slow"), vm("a")])
        await settle()
        if change == "a new host":
            await c.add_hosts([host("h4")])
        else:
            await (c.undrain("h2") if change == "an undrain" else c.release(["x"]))
        await settle()
        assert c.explain("a").state == "running"


async def test_a_deploy_leaves_a_full_cluster_for_one_with_a_free_slot():
    driver = FakeDriver(10, slow={"slow": None, "quick": 3})
    async with cloud(driver, {"h1": 8, "h2": 8}, limits=Limits(per_cluster=1)) as c:
        await c.add_hosts([host("lab", 4, cluster="lab")])
        await c.request([vm("slow"), vm("quick"), vm("bound", cluster="default"), vm("free")])
        await until(3.01)
        assert sent(driver) == ["deploy slow h1", "deploy quick lab", "deploy free lab"]


async def test_behind_a_full_cluster_the_load_decides():
    running = {"h1": [vm("x", 50)], "h2": [vm("y", 50)]}
    hosts = {"h1": 100, "h2": 100, "empty": 100}
    async with cloud(FakeDriver(1), hosts, running=running, limits=Limits(per_cluster=1)) as c:
        await c.request(vm(f"v{n}") for n in range(20))
        await c.idle()
        assert len(c.host("empty").vms) == 20


async def cold_burst(*, pinned=False, per_cluster=3):
    """When 200 VMs with a new image all run on 20 hosts, and how many hosts they use."""
    driver = FakeDriver(10, slow={"ci": 180}, operations={"deploy", "prefetch"})
    hosts, start = {f"h{i}": 16 for i in range(20)}, now()
    async with cloud(driver, hosts, limits=Limits(per_cluster=per_cluster)) as c:
        pins = [f"h{i % 20}" if pinned else None for i in range(200)]
        await c.request(vm(f"v{i}", 1, image="ci", pin=pin) for i, pin in enumerate(pins))
        await c.idle()
        return now() - start, len(set(homes(c).values()))


async def test_a_burst_leaves_hosts_empty_where_their_downloads_would_start_it_later():
    (took, used), (evenly, _) = await cold_burst(), await cold_burst(pinned=True)
    assert used < 20
    assert took < evenly * 0.8
    assert (await cold_burst(per_cluster=20))[1] == 20


async def test_a_deploy_gives_up_no_soft_rule_and_keeps_its_rank_until_its_host_is_stuck():
    driver = FakeDriver(1, slow={"slow": None})
    async with cloud(driver, {"h2": 8}) as c:
        await c.add_hosts([host("h1", labels={"TIER": "2"})])
        await c.request([vm("slow", pin="h1")])
        await c.request([vm("soft", pin="h1", soft=["pin"]), vm("ranked", rank="TIER")])
        await until(9)
        assert len(driver.sent) == 1
        await until(100)
        assert sent(driver) == ["deploy slow h1", "deploy ranked h2"]


async def test_a_deploy_that_a_callers_action_follows_stays_where_it_is():
    async with cloud(FakeDriver(10), {"h1": 8}, running={"h1": [vm("x")]}) as c:
        await c.request([vm("a"), vm("b")])
        await settle()
        after = [c.explain("b").actions[0].action.id]
        receipt = await c.submit(Plan([Action.poweroff("x", host="h1", after=after)]))
        await c.add_hosts([host("h2")])
        assert [record.state for record in await c.wait(receipt)] == ["done"]


async def test_pack_uses_the_free_slots_of_hosts_in_use_and_opens_none_until_one_is_overdue():
    driver = FakeDriver(1, slow={"slow": None})
    running = {"h1": [vm("x", 60)], "h2": [vm("y", 4)]}
    async with cloud(driver, {"h1": 70, "h2": 10, "h3": 10}, running=running, policy="pack") as c:
        await c.request([vm("slow")])
        await settle()
        await c.request([vm("small", 2)])
        await c.request([vm("large", 7)])
        await until(299)
        assert sent(driver) == ["deploy slow h1", "deploy small h2"]
        await until(320)
        assert homes(c)["large"] == "h3"


@pytest.mark.parametrize(("download", "on_warm_host"), [(25, 4), (300, 6)])
async def test_a_queue_is_weighed_against_a_download_by_times_that_outlast_a_restart(
    download, on_warm_host
):
    driver, store = Caches(download), MemoryStore()
    async with cloud(driver, {"h2": 100}, store=store) as c:
        await c.add_hosts([host("h1", 100, images=["ci"])])
        await c.request([vm("warm", image="ci", pin="h1"), vm("cold", image="other", pin="h2")])
        await c.idle()
    async with cloud(driver, store=store) as c:
        await c.request(vm(f"v{n}", image="ci") for n in range(6))
        await c.idle()
        assert len(c.host("h1").vms) - 1 == on_warm_host


async def test_a_vm_leaves_its_warm_host_once_the_wait_there_looks_longer_than_a_download():
    driver = FakeDriver(10, slow={"slow": None})
    async with cloud(driver, {"h2": 8}) as c:
        await c.add_hosts([host("h1", images=["ci"])])
        await c.request([vm("slow", pin="h1"), vm("a", image="ci")])
        assert (await c.wait_for("a")).host == "h2"
        assert 120 < now() < 200


async def test_with_the_callers_own_timer_a_request_starts_without_a_tick():
    async with cloud(driver := FakeDriver(1), {"h1": 8}, tick=None) as c:
        await c.request([vm("a")])
        await settle()
        assert sent(driver) == ["deploy a h1"]


async def test_a_leader_does_not_move_away_from_the_room_that_its_follower_has():
    async with cloud(FakeDriver(10), {"h1": 8}) as c:
        await c.request([vm("first"), vm("leader"), vm("follower", 4, beside=["leader"])])
        await settle()
        await c.add_hosts([host("small", 2)])
        await c.idle()
        assert set(homes(c).values()) == {"h1"}


async def test_a_vm_does_not_move_if_a_lowered_limit_would_not_admit_it_again():
    async with cloud(FakeDriver(10), {"h1": 8}, queues=[Queue("root.ci")]) as c:
        await c.add_application(Application("ci", queue="root.ci"))
        await c.request(vm(name, application="ci") for name in "ab")
        await settle()
        await c.configure(queues=[Queue("root.ci", maximum={"memory": 1})])
        await c.add_hosts([host("h2")])
        await c.idle()
        assert homes(c) == {"a": "h1", "b": "h1"}


async def test_a_long_queue_on_busy_hosts_is_not_looked_at_when_room_comes_free_there(monkeypatch):
    running = {"h1": [vm(f"x{n}") for n in range(5)], "full": [vm("y", 1)]}
    async with cloud(FakeDriver(1), {"h1": 99, "full": 1}, running=running) as c:
        await c.request(vm(f"v{n}") for n in range(50))
        await settle()
        monkeypatch.setattr(unsent_deploys, "_look_at", Mock(side_effect=AssertionError))
        await c.release(f"x{n}" for n in range(5))
        await until(20)
        assert len(c.host("h1").vms) > 10
