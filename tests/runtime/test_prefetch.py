"""Downloads as actions of their own: on need, on demand and on announcement."""

import asyncio

import pytest

from tests.runtime.small_cloud import cloud, homes, host, kinds, now, settle, until, vm, where
from vmplan import Action, Application, Executor, InputError, Limits, Plan, Queue, Window
from vmplan.testing import FakeDriver, MemoryStore

OPERATIONS = {"deploy", "terminate", "migrate", "prefetch"}


def fetching(seconds=10, download=180, **options):
    slow = dict.fromkeys(("old", "new", "other", "third"), download) | options.pop("slow", {})
    return FakeDriver(seconds, slow=slow, operations=OPERATIONS, **options)


def downloads(driver):
    return [(a.image, a.host) for a in driver.sent if a.operation == "prefetch"]


async def start(c, name, **options):
    """Request a VM, and return how long it takes to run."""
    began = now()
    await c.request([vm(name, **options)])
    assert (await c.wait_for(name)).state == "running"
    return round(now() - began)


async def test_a_warm_vm_boots_on_a_host_while_that_host_downloads():
    async with cloud(driver := fetching()) as c:
        await c.add_hosts([host("h1", images=["old"])])
        await c.request([vm("cold", image="new")])
        await settle()
        assert await start(c, "warm", image="old") == 10
        assert c.explain("cold").reasons[0].message == "h1 is downloading new (#1, 10s)"
        assert ((await c.wait_for("cold")).state, round(now())) == ("running", 190)
        assert c.host("h1").images == ["new", "old"]
    first = driver.sent[0]
    assert (first.operation, first.vm, first.spec, first.cause) == ("prefetch", "", None, "request")


async def test_vms_that_need_one_image_on_one_host_share_its_download():
    async with cloud(driver := fetching(), {"h1": 8}) as c:
        await c.request(vm(name, image="new") for name in "abc")
        await c.idle()
    assert (downloads(driver), round(now())) == ([("new", "h1")], 210)


async def test_a_vm_that_waits_for_a_download_takes_room_that_comes_free_on_a_warm_host():
    async with cloud(fetching(), {"cold": 8}) as c:
        await c.add_hosts([host("warm", images=["new"])])
        await c.adopt([vm("x", 8)], host="warm")
        await c.request([vm("a", image="new")])
        await until(20)
        await c.release(["x"])
        assert ((await c.wait_for("a")).host, round(now())) == ("warm", 40)


async def test_an_unsent_download_goes_when_the_last_vm_that_needs_it_does():
    async with cloud(driver := fetching(), {"h1": 8}) as c:
        await c.request([vm("a", image="new"), vm("b", image="other")])
        await settle()
        await c.release(["a", "b"])
        await c.idle()
    assert downloads(driver) == [("new", "h1")]


@pytest.mark.parametrize("pin", [None, "h1"])
async def test_a_vm_does_not_wait_for_a_download_once_an_inventory_shows_the_image(pin):
    async with cloud(fetching(download=None), {"h1": 8}) as c:
        await c.request([vm("a", image="new", pin=pin)])
        await until(5)
        await c.add_hosts([host("h1", images=["new"])])
        assert ((await c.wait_for("a")).state, round(now())) == ("running", 15)


@pytest.mark.parametrize("policy", ["spread", "pack"])
async def test_more_hosts_fetch_an_image_as_demand_grows_and_none_for_a_single_vm(policy):
    hosts = {f"h{n:02}": 8 for n in range(40)}
    async with cloud(driver := fetching(), hosts, policy=policy) as c:
        await start(c, "once", image="other")
        assert len(downloads(driver)) == 1
        waits = []
        for number in range(12):
            waits.append(await start(c, f"v{number}", size=4, image="new"))
            await asyncio.sleep(100)
        assert max(waits[3:]) == 10
        count = len(downloads(driver))
        await asyncio.sleep(2000)
    assert count == len(downloads(driver)) < 20
    assert {action.cause for action in driver.sent if action.image} == {"request", "demand"}


async def test_an_image_is_fetched_ahead_only_where_its_vms_may_run():
    async with cloud(driver := fetching(), {"plain": 64}) as c:
        await c.add_hosts([host(f"gpu{n}", 2, labels={"kind": "gpu"}) for n in range(6)])
        await c.request(vm(name, 2, image="new", requires={"kind": "gpu"}) for name in "ab")
        await c.idle()
    assert len(downloads(driver)) > 2
    assert ("new", "plain") not in downloads(driver)


async def test_fetching_ahead_leaves_slots_for_the_images_that_vms_wait_for():
    async with cloud(fetching(), {f"h{n}": 20 for n in range(6)}) as c:
        await c.add_hosts([host("big", 200, images=["new"])])
        for number in range(100):
            await c.request([vm(f"v{number}", image="new", hosts=["big"] if number < 99 else None)])
        assert await start(c, "a", image="other") == 190


async def test_an_announced_image_is_fetched_once_by_each_host_that_lacks_it():
    async with cloud(driver := fetching(), {"h1": 8, "h2": 8, "closed": 8}) as c:
        await c.add_hosts([host("has", images=["new"])])
        await c.cordon("closed")
        receipt = await c.prefetch("new")
        assert (await c.prefetch("new")).accepted == []
        assert [(r.action.host, r.state) for r in await c.wait(receipt)] == [
            ("h1", "done"),
            ("h2", "done"),
        ]
        assert await start(c, "a", image="new", pin="h2") == 10
        await c.wait(await c.prefetch("new", hosts=["closed", "h1"]))
    assert downloads(driver) == [("new", "h1"), ("new", "h2"), ("new", "closed")]


@pytest.mark.parametrize("restart", [False, True])
async def test_the_download_that_a_vm_waits_for_goes_before_announced_ones(restart):
    driver, store = fetching(), MemoryStore()
    async with cloud(driver, {"h1": 8}, store=store) as c:
        for image in "old", "other", "new":
            await c.prefetch(image)
        await c.request([vm("a", image="new")])
        await (settle() if restart else c.idle())
    async with cloud(driver, store=store) as c:
        await c.idle()
    assert [image for image, _ in downloads(driver)] == ["old", "new", "other"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("",), "image"),
        (("new", "h1"), "hosts must be a list"),
        (("new", ["h1", "nowhere"]), "unknown host 'nowhere'"),
        (("new", ["h1", "down"]), "down is fenced"),
    ],
)
async def test_a_bad_announcement_fetches_nothing(arguments, message):
    async with cloud(driver := fetching(), {"h1": 8, "down": 8}) as c:
        await c.fence("down")
        with pytest.raises(InputError, match=message):
            await c.prefetch(*arguments)
        await c.idle()
    assert driver.sent == []


async def test_downloads_have_a_cluster_cap_of_their_own():
    limits = Limits(per_cluster=2, operations={"terminate": 3})
    hosts = {f"h{n}": 8 for n in range(5)}
    async with cloud(driver := fetching(), hosts, limits=limits) as c:
        await c.prefetch("new")
        await c.request(map(vm, "abc"))
        await settle()
        assert sorted(a.operation for a in driver.sent) == ["deploy"] * 2 + ["prefetch"] * 2
        await c.pause("default")
        await asyncio.sleep(200)
        assert len(driver.sent) == 4


async def test_after_a_failed_download_the_vm_starts_elsewhere_and_no_one_is_blamed():
    driver = fetching(failing={("new", "h1"): "disk full"})
    async with cloud(driver, {"h1": 8, "h2": 8}, running={"h2": [vm("x")]}) as c:
        assert await start(c, "a", image="new") == 370
        assert (homes(c)["a"], c.host("h1").state) == ("h2", "active")
        assert [r.detail for r in c.status().recent_failures] == ["disk full"]


@pytest.mark.parametrize("hosts", [1, 10])
async def test_where_no_prefetch_works_the_deploy_fetches_the_image(hosts):
    driver = fetching(download=1, failing={"new": "no registry"})
    async with cloud(driver, {f"h{n}": 8 for n in range(hosts)}) as c:
        assert await start(c, "a", image="new") <= 13
    assert len(downloads(driver)) == min(hosts, 3)


async def test_a_vm_whose_image_does_not_exist_is_parked_in_the_end():
    driver = fetching(1, 1, failing={"new": "no such image", "a": "no such image"})
    async with cloud(driver, {"h1": 8, "h2": 8}) as c:
        await c.request([vm("a", image="new")])
        assert (await c.wait_for("a")).summary.endswith("no such image")
    assert len(downloads(driver)) <= 6


async def test_a_vm_leaves_a_download_that_hangs_but_not_one_that_is_merely_large():
    hosts = {f"h{n}": 8 for n in range(10)}
    async with cloud(fetching(slow={("new", "h0"): None}), hosts) as c:
        assert await start(c, "a", image="new") < 500
    async with cloud(driver := fetching(download=1500), hosts) as c:
        assert await start(c, "a", image="new") == 1510
    assert len(downloads(driver)) == 2


async def test_a_full_cache_drops_the_least_wanted_image_that_no_vm_uses():
    async with cloud(driver := fetching()) as c:
        described = host("h1", images=["old", "other", "third"], max_images=3)
        await c.add_hosts([described])
        await c.adopt([vm("x", image="old")], host="h1")
        await start(c, "brief", image="other")
        await c.release(["brief"])
        await start(c, "a", image="new")
        await c.sync([described], running={})
        assert c.host("h1").images == ["new", "old", "other"]
    assert [action.evict for action in driver.sent if action.image] == [("third",)]


async def test_what_a_host_is_to_delete_is_told_again_after_a_restart():
    store = MemoryStore()
    async with cloud(fetching(), store=store) as c:
        await c.add_hosts([host("h1", images=["old"], max_images=1)])
        await c.prefetch("new")
    async with cloud(driver := fetching(), store=store) as c:
        await c.idle()
        assert (c.host("h1").images, c.host("h1").host.max_images) == (["new"], 1)
    assert [action.evict for action in driver.sent] == [("old",)]


async def test_what_a_download_has_left_behind_is_deleted_by_the_next_that_is_sent():
    async with cloud(driver := fetching(failing={"a": "no boot"}), window=Window(age=60)) as c:
        await c.add_hosts([host("h1", max_images=2)])
        await c.prefetch("new")
        await c.request([vm("a", image="old")])
        await c.submit(Plan([Action.deploy("a", host="h1")]))
        await until(10.5)
        await c.release(["a"])
        await c.idle()
        await c.prefetch("other")
        await c.fence("h1")
        await c.undrain("h1")
        await c.prefetch("third")
        await settle()
    assert [a.evict for a in driver.sent if a.image] == [(), ("old",), ("old", "new", "other")]


async def test_an_inventory_from_before_a_download_ended_does_not_undo_it():
    async with cloud(fetching()) as c:
        await c.add_hosts([host("h1", images=["old"], max_images=1)])
        await c.prefetch("new")
        await until(190)
        await c.sync([host("h1", max_images=1)], age=20)
        assert c.host("h1").images == ["new"]
        await c.sync([host("h1", images=["other"], max_images=1)], age=5)
        assert c.host("h1").images == ["other"]


async def test_a_host_whose_images_are_all_in_use_fetches_no_other():
    async with cloud(driver := fetching(), {"h2": 8}, running={"h2": [vm("y", 6)]}) as c:
        await c.add_hosts([host("h1", images=["old"], max_images=1)])
        await c.adopt([vm("x", image="old")], host="h1")
        (record,) = await c.wait(await c.prefetch("new", ["h1"]))
        assert record.detail == "stale: h1 has no room for another image"
        await start(c, "a", image="other")
    assert downloads(driver) == [("other", "h2")]


async def test_two_wanted_images_do_not_push_each_other_out():
    async with cloud(driver := fetching()) as c:
        await c.add_hosts(host(f"h{n}", 2, max_images=1) for n in range(4))
        for number in range(16):
            await start(c, f"v{number}", image=("new", "other")[number % 2])
            await c.release([f"v{number}"])
            await asyncio.sleep(30)
    assert len(downloads(driver)) <= 6


async def test_a_download_in_flight_is_adopted_after_a_restart():
    driver, store = fetching(), MemoryStore()
    async with cloud(driver, {"h1": 8}, store=store) as c:
        await c.request([vm("a", image="new")])
        await until(50)
    async with cloud(driver, store=store) as c:
        assert kinds(c, "a") == ["image"]
        await c.idle()
        assert (where(c, "a"), downloads(driver)) == (("running", "h1"), [("new", "h1")])


@pytest.mark.parametrize("verb", ["fence", "decommission"])
async def test_a_host_that_is_downloading_can_be_let_go(verb):
    async with cloud(fetching(slow={("new", "h1"): None}), {"h1": 8, "h2": 4}) as c:
        await c.request([vm("a", image="new")])
        await c.prefetch("other", ["h1"])
        await getattr(c, verb)("h1")
        await c.idle()
        assert where(c, "a") == ("running", "h2")


async def test_an_executor_runs_the_prefetches_of_a_plan_side_by_side():
    plan = Plan(
        [
            Action.prefetch("new", host="h1", name="fetch"),
            Action.prefetch("new", host="h2"),
            Action.deploy("a", host="h1", after=["fetch"]),
        ]
    )
    async with Executor.open(":memory:", fetching(), clock=now) as executor:
        events = executor.events()
        records = await executor.wait(await executor.submit(plan))
        assert (await anext(events)).vm is None
        assert [r.action.image for r in await executor.history(host="h2")] == ["new"]
    assert [round(record.changed_at) for record in records] == [180, 180, 190]


@pytest.mark.parametrize("how", ["request", "submit"])
async def test_a_vm_waits_for_the_prefetch_that_is_deleting_its_image(how):
    async with cloud(driver := fetching(), tick=20) as c:
        await c.add_hosts([host("h1", images=["old"], max_images=1), host("h2", 1)])
        await c.adopt([vm("moved", image="old")], host="h2")
        await c.prefetch("new", ["h1"])
        await settle()
        if how == "request":
            await c.request([vm("a", image="old")])
        else:
            await c.submit(Plan([Action.migrate("moved", source="h2", host="h1")]))
        await until(179)
        assert [action.evict for action in driver.sent] == [("old",)]
        await c.idle()
        assert len(c.host("h1").vms) == 1


async def test_a_vm_on_a_host_cannot_be_given_another_image():
    async with cloud(fetching(), {"h1": 8}, running={"h1": [vm("a", image="old")]}) as c:
        with pytest.raises(InputError, match="VM a cannot change its image while it is on a host"):
            await c.update([vm("a", image="new")])


async def test_a_vm_does_not_wait_for_a_prefetch_that_waits_for_something_else():
    limits = Limits(manual=["default"])
    async with cloud(fetching(), {"h1": 8}, limits=limits, tick=20) as c:
        await c.submit(Plan([Action.prefetch("new", host="h1")], optimizes="default"))
        assert await start(c, "a", image="new") == 190


@pytest.mark.parametrize("urgent", ["priority", "restart", "tenant"])
async def test_a_download_takes_the_turn_of_the_most_urgent_vm_that_waits_for_it(urgent):
    lost = {"down": [vm("lost", image="new")]}
    async with cloud(driver := fetching(), {"h1": 8, "down": 1}, running=lost, tick=20) as c:
        options = {}
        if urgent == "tenant":
            for name in "ab":
                await c.add_application(Application(name, user=name))
            options = {"application": "a"}
        await c.request(vm(f"v{n}", image=f"image {n}", **options) for n in range(4))
        await c.prefetch("new", ["h1"])
        await settle()
        if urgent == "restart":
            await c.fence("down")
        else:
            extra = {"priority": 1} if urgent == "priority" else {"application": "b"}
            await c.request([vm("b", image="new", **extra)])
        await c.idle()
    assert [image for image, _ in downloads(driver)].index("new") <= 1 + (urgent == "tenant")


async def test_an_announcement_leaves_a_tenth_of_the_slots_to_images_that_vms_need():
    hosts, limits = {f"h{n:02}": 8 for n in range(12)}, Limits(per_cluster=10)
    async with cloud(driver := fetching(slow={"new": 250}), hosts, limits=limits, tick=20) as c:
        await c.prefetch("new")
        assert await start(c, "a", image="other") == 190
        assert len(downloads(driver)) == 10
        await c.idle()
    assert len(downloads(driver)) == 13


async def test_a_download_that_no_vm_wants_is_aborted_for_one_that_a_vm_waits_for():
    async with cloud(fetching(slow={"old": None}, can_abort=True), {"h1": 8}, tick=20) as c:
        await c.request([vm("gone", image="old")])
        await settle()
        await c.release(["gone"])
        assert await start(c, "a", image="new") == 190


async def test_the_vms_of_an_aborted_download_go_elsewhere_at_once():
    driver = fetching(slow={("new", "h1"): None}, can_abort=True)
    async with cloud(driver, {"h1": 8, "h2": 8}, tick=20) as c:
        await c.request([vm("a", image="new")])
        await until(10)
        await c.abort(1)
        assert ((await c.wait_for("a")).host, round(now())) == ("h2", 200)


async def test_a_host_that_fails_every_download_is_left_alone_for_a_while():
    driver = FakeDriver(
        1, failing={(f"i{n}", "h1"): "full" for n in range(9)}, operations=OPERATIONS
    )
    async with cloud(driver, {"h1": 99, "h2": 20}) as c:
        for number in range(9):
            await start(c, f"v{number}", image=f"i{number}")
    assert [name for _, name in downloads(driver)].count("h1") == 3


async def test_hosts_that_are_let_go_in_mid_download_do_not_stop_the_others_from_fetching():
    async with cloud(driver := fetching(), {f"h{n}": 8 for n in range(4)}, tick=20) as c:
        await c.prefetch("new", ["h0", "h1", "h2"])
        for name in "h0", "h1", "h2":
            await c.decommission(name)
        await start(c, "a", image="new")
    assert downloads(driver)[-1] == ("new", "h3")


async def test_pack_opens_a_host_sooner_than_wait_behind_hung_or_many_downloads():
    hosts, running = {"h1": 8, "h2": 8}, {"h1": [vm("x")]}
    options = {"running": running, "policy": "pack", "tick": 20}
    async with cloud(fetching(slow={("new", "h1"): None}), hosts, **options) as c:
        assert await start(c, "a", image="new") < 600
    async with cloud(fetching(), hosts, **options) as c:
        await c.request(vm(image, image=image) for image in ("old", "new", "other"))
        await settle()
        assert [homes(c)[name] for name in ("old", "new", "other")] == ["h1", "h1", "h2"]


async def test_a_preemptor_leaves_its_download_for_a_host_that_has_the_image():
    queues = [Queue("root.a"), Queue("root.b", guarantee={"memory": 8}, preempt=True)]
    async with cloud(fetching(download=None), {"h1": 8}, queues=queues, tick=20) as c:
        for name, image in ("a", None), ("b", "new"):
            await c.add_application(Application(name, queue=f"root.{name}"))
            await c.request([vm(name, 8, application=name, image=image)])
            await asyncio.sleep(100)
        await c.release(["a"])
        await c.add_hosts([host("h2", images=["new"])])
        assert ((await c.wait_for("b")).host, round(now())) == ("h2", 210)
