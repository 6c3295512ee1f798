"""Inventories that are late, partial or contradictory."""

import pytest

from tests.runtime.small_cloud import (
    books,
    cloud,
    homes,
    host,
    kinds,
    previewed,
    sent,
    settle,
    until,
    vm,
    where,
)
from vmplan import (
    Action,
    Application,
    Facts,
    Group,
    Host,
    InputError,
    Plan,
    Synced,
    Unmanaged,
)
from vmplan.testing import FakeDriver, MemoryStore

TWO = {"h1": 8, "h2": 8}
BOTH = [host("h1"), host("h2")]
EMPTY = {"h1": [], "h2": []}


async def test_it_returns_what_it_changed_and_nothing_the_second_time():
    running = {"h1": [vm("moved"), vm("ended"), vm("same")]}
    async with cloud(FakeDriver(), TWO, running=running) as c:
        hosts = [host("h1"), host("h2", 16), host("h3")]
        seen = {"h1": [vm("same")], "h2": [vm("moved"), vm("new")]}
        await until(100)
        assert await c.sync(hosts, running=seen) == Synced(
            hosts_added=["h3"],
            hosts_changed=["h2"],
            added=["new"],
            changed=["moved"],
            forgotten=["ended"],
        )
        await until(200)
        assert await c.sync(hosts, running=seen) == Synced()


@pytest.mark.parametrize(
    ("told", "forgotten"),
    [
        ({}, []),
        ({"running": {}}, []),
        ({"off": EMPTY}, []),
        ({"running": {"h2": []}, "off": EMPTY}, []),
        ({"running": EMPTY, "off": EMPTY, "unreachable": {"h1": "down"}}, []),
        ({"running": EMPTY}, ["on"]),
        ({"running": EMPTY, "off": {"h2": []}}, ["on"]),
        ({"running": EMPTY, "off": EMPTY}, ["on", "off"]),
    ],
)
async def test_it_forgets_a_vm_only_where_it_was_told_of_all_such_vms(told, forgotten):
    async with cloud(FakeDriver(), TWO, running={"h1": [vm("on"), vm("off")]}) as c:
        await c.wait(await c.submit(Plan([Action.poweroff("off", host="h1")])))
        await until(100)
        assert (await c.sync(BOTH, **told)).forgotten == forgotten
        assert set(c.vms()) == {"on", "off"} - set(forgotten)


@pytest.mark.parametrize("how", ["is found", "is not there", "is fenced"])
async def test_a_vm_with_data_is_kept_while_it_may_be_on_a_silent_host(how):
    driver, store, web = FakeDriver(), MemoryStore(), vm("web", data="irreplaceable")
    async with cloud(driver, TWO, running={"h1": [web, vm("bare")]}, store=store) as c:
        await until(100)
        told = await c.sync(BOTH, running={"h1": []}, off={"h1": []}, unreachable={"h2": "silent"})
        assert (told.changed, told.forgotten, books(c, "h1")) == (["web"], ["bare"], (0, 0))
    async with cloud(driver, store=store) as c:
        await c.request([web])
        await until(200)
        await c.sync(BOTH, running={"h1": []}, off={"h1": []})
        assert c.explain("web").summary == "parked: it is missing from h1, and may be on h2"
        if how == "is fenced":
            await c.fence("h2")
        await c.sync(
            BOTH,
            running={"h2": [vm("web")] * (how == "is found")} if how != "is fenced" else {"h1": []},
        )
        await c.idle()
        assert (c.vm("web"), driver.sent) == (web if how == "is found" else None, [])


async def test_a_vm_with_data_that_may_only_have_stopped_is_booked_as_off():
    async with cloud(FakeDriver(), TWO, running={"h1": [vm("web", data=1)]}) as c:
        await until(100)
        await c.sync(BOTH, running=EMPTY)
        assert (where(c, "web"), books(c, "h1")) == (("off", "h1"), (1, 0))
        await until(200)
        assert (await c.sync(BOTH, running=EMPTY, off=EMPTY)).forgotten == ["web"]


@pytest.mark.parametrize("decommissioned", [False, True])
async def test_a_vm_that_runs_on_an_unknown_host_is_not_started_again(decommissioned):
    driver, store = FakeDriver(), MemoryStore()
    async with cloud(driver, {**TWO, "h9": 8} if decommissioned else TWO, store=store) as c:
        await c.adopt([vm("a")], host="h1")
        await c.decommission("h9")
        await until(100)
        await c.sync(BOTH, running={**EMPTY, "h9": [vm("a")]})
        await c.sync(BOTH)
        assert "VM a (it is on h9" in c.status().alerts["inventory"]
    async with cloud(driver, store=store) as c:
        await c.fence("h1")
        await until(200)
        assert (driver.sent, kinds(c, "a")[0]) == ([], "twin")
        await c.sync(BOTH, running=EMPTY)
        await c.idle()
        assert sent(driver) == ["deploy a h2"]


async def test_a_vm_that_comes_to_be_excluded_is_let_go_and_left_as_it_is():
    async with cloud(driver := FakeDriver(), TWO, running={"h1": [vm("router")]}) as c:
        await c.pause()
        await c.drain("h1")
        await until(100)
        router = Unmanaged("router", {"memory": 1}, excluded=True)
        assert (await c.sync(BOTH, unmanaged={"h1": [router]})).forgotten == ["router"]
        await c.resume()
        await c.idle()
        assert (driver.sent, c.host("h1").free, c.drain_status("h1").left) == ([], {"memory": 7}, 1)


async def test_no_vm_is_migrated_onto_a_stopped_copy_of_itself():
    async with cloud(driver := FakeDriver(), TWO, running={"h1": [vm("a")]}) as c:
        await c.sync(BOTH, running={"h1": [vm("a")]}, off={"h2": [vm("a")]})
        await c.drain("h1")
        await c.idle()
        assert "a stopped copy of it is on h2" in c.drain_status("h1").blockers[0].reason
        assert driver.sent == []


async def test_a_vm_found_elsewhere_keeps_its_room_until_its_old_host_is_looked_at():
    async with cloud(FakeDriver(), TWO, running={"h1": [vm("a", 8)]}) as c:
        await until(100)
        await c.sync(BOTH, running={"h2": [vm("a", 8)]})
        assert (homes(c), c.host("h1").free, c.status().alerts) == ({"a": "h2"}, {"memory": 0}, {})
        await until(200)
        await c.sync(BOTH, running={"h1": []})
        assert (homes(c), c.host("h1").free) == ({"a": "h2"}, {"memory": 8})


async def test_an_inventory_from_before_a_fence_does_not_put_its_vms_back_after_a_restart():
    driver, store = FakeDriver(), MemoryStore()
    async with cloud(driver, TWO, running={"h1": [vm("a")]}, store=store) as c:
        await until(100)
        await c.pause()
        await c.fence("h1")
        await c.undrain("h1")
    async with cloud(driver, store=store) as c:
        await until(110)
        assert await c.sync(BOTH, running={"h1": [vm("a")], "h2": []}) == Synced()
        await c.resume()
        await c.idle()
        assert sent(driver) == ["deploy a h1"]


async def test_a_decommissioned_host_comes_back_only_by_a_newer_word():
    store = MemoryStore()
    async with cloud(FakeDriver(), TWO, store=store) as c:
        await c.decommission("h1")
    async with cloud(FakeDriver(), store=store) as c:
        await until(10)
        late = await c.sync(BOTH, running={"h1": [vm("a")]})
        await until(100)
        kept_out = await c.sync(BOTH, readmit=False)
        assert late.hosts_set_aside == kept_out.hosts_set_aside == {"h1": "it was decommissioned"}
        assert (c.vms(), c.status().counts["hosts"], c.status().alerts) == ([], 1, {})
        assert c.decommissioned() == {"h1"}
        assert ((await c.sync(BOTH)).hosts_added, c.decommissioned()) == (["h1"], set())
        await c.decommission("h1")
        await c.add_hosts(BOTH)
        assert await c.sync(BOTH, readmit=False) == Synced()


async def test_only_a_newer_figure_replaces_what_occupy_said():
    store, busy = MemoryStore(), [host("h1", occupied={"memory": 1})]
    async with cloud(FakeDriver(), {"h1": 8}, store=store) as c:
        await c.occupy("h1", {"memory": 6})
    async with cloud(FakeDriver(), store=store) as c:
        await c.sync(busy)
        await until(100)
        await c.sync([host("h1", 16)])
        await c.add_hosts([host("h1", 16)])
        assert c.host("h1").free == {"memory": 10}
        await c.sync(busy)
        assert c.host("h1").free == {"memory": 7}
        await c.sync([host("h1")])
        assert c.host("h1").free == {"memory": 8}


async def test_an_older_inventory_does_not_undo_a_newer_one():
    async with cloud(FakeDriver(), TWO, running={"h1": [vm("a")]}) as c:
        await until(100)
        await c.sync(BOTH, running={"h1": [vm("b")], "h2": [vm("a"), vm("b")]}, age=1)
        await until(101)
        assert await c.sync(BOTH, running={"h1": [vm("a")], "h2": []}, age=20) == Synced()
        assert (homes(c), list(c.host("h2").unmanaged)) == ({"a": "h2", "b": "h1"}, ["b"])


async def test_a_vm_on_two_hosts_counts_on_both_and_alerts_until_one_copy_is_gone():
    driver, store, twice = FakeDriver(), MemoryStore(), vm("twice", 8)
    async with cloud(driver, TWO, running={"h2": [twice]}, store=store) as c:
        told = await c.sync(BOTH, running={"h1": [twice], "h2": [twice]})
    async with cloud(driver, store=store) as c:
        await c.request([vm("new")])
        await c.idle()
        why = "a second copy, running on h1"
        assert (told.set_aside, driver.sent) == ({"twice": why}, [])
        assert c.status().alerts == {"VMs on h1": f"twice ({why}; vmplan has it on h2)"}
        await until(100)
        await c.sync(BOTH, running={"h1": [], "h2": [twice]})
        await settle()
        assert (sent(driver), c.status().alerts) == (["deploy new h1"], {})


async def test_the_copy_that_runs_is_the_one_in_the_books():
    async with cloud(FakeDriver(), TWO, running={"h1": [vm("a")]}) as c:
        await until(100)
        await c.sync(BOTH, running={"h1": [], "h2": [vm("a")]}, off={"h1": [vm("a")]})
        assert (where(c, "a"), list(c.host("h1").unmanaged)) == (("running", "h2"), ["a"])


async def test_a_migration_is_no_second_copy():
    driver = FakeDriver(10)
    async with cloud(driver, TWO, running={"h1": [vm("a")]}) as c:
        await until(100)
        await c.drain("h1")
        for moment in 105, 115:
            await until(moment)
            assert await c.sync(BOTH, running={"h1": [vm("a")], "h2": [vm("a")]}) == Synced()
        assert (c.status().alerts, c.drain_status("h1").progress) == ({}, "done")


async def test_a_fence_starts_no_third_copy_of_a_vm_that_runs_twice():
    driver = FakeDriver()
    async with cloud(driver, TWO, running={"h1": [vm("a")]}) as c:
        await c.sync(BOTH, running={"h1": [vm("a")], "h2": [vm("a")]})
        await c.fence("h1")
        await c.idle()
        await until(100)
        assert (homes(c), driver.sent) == ({"a": None}, [])
        await c.sync(BOTH, running={"h2": [vm("a")]})
        assert (homes(c), driver.sent, c.host("h2").free) == ({"a": "h2"}, [], {"memory": 7})


async def test_a_vm_is_neither_started_nor_moved_while_a_stray_of_its_name_runs():
    driver, store = FakeDriver(), MemoryStore()
    seen = {"h1": [vm("twice")], "h2": [vm("twice"), vm("orphan", application="team")]}
    router = {"h2": [Unmanaged("router", {}, excluded=True)]}
    async with cloud(driver, TWO, store=store) as c:
        await c.sync(BOTH, running=seen, unmanaged=router)
        with pytest.raises(InputError, match="'orphan' is on h2, but is not managed: unknown app"):
            c.explain("orphan")
        await c.request([vm("orphan"), vm("router")])
    async with cloud(driver, store=store) as c:
        await c.drain("h1")
        await until(100)
        for name in "twice", "orphan", "router":
            assert "a VM of that name is on h2" in str(c.explain(name))
        assert (driver.sent, c.drain_status("h1").progress) == ([], "blocked")
        await c.sync(BOTH, running={"h1": [vm("twice")], "h2": [vm("orphan")]}, unmanaged={})
        await c.idle()
        assert sorted(sent(driver)) == ["deploy router h2", "migrate twice h2"]


async def test_a_vm_that_runs_on_a_fenced_host_raises_an_alert():
    async with cloud(FakeDriver(), TWO, running={"h1": [vm("a")]}) as c:
        await c.fence("h1")
        await until(100)
        await c.sync(BOTH, running={"h1": [vm("a")], "h2": [vm("a")]})
        assert homes(c) == {"a": "h2"}
        assert c.status().alerts == {
            "VMs on h1": "a (it was found running after the fence; vmplan has it on h2)"
        }


@pytest.mark.parametrize(
    ("odd", "why"),
    [
        ({"application": "nobody"}, "unknown application"),
        ({"application": "done"}, "application done is completed"),
        ({"groups": [Group.apart("g", limit=2)]}, "other members say that group g keeps apart"),
        ({"replaces": ["b"]}, "makes a cycle"),
    ],
)
async def test_an_odd_vm_is_set_aside_with_its_room_and_voids_nothing_else(odd, why):
    known = vm("b", replaces=["odd"], groups=[Group.apart("g")])
    async with cloud(FakeDriver(), TWO, running={"h1": [known]}) as c:
        await c.add_application(Application("done", user="ann"))
        await c.adopt([vm("last", application="done")], host="h1")
        await c.release(["last"])
        await until(100)
        seen = {"h2": [vm("before"), vm("odd", 4, **odd), vm("after")]}
        told = await c.sync(BOTH, running=seen, unreachable={"h1": "down"})
        assert (told.added, list(told.set_aside)) == (["before", "after"], ["odd"])
        assert why in told.set_aside["odd"]
        assert why in c.status().alerts["VMs on h2"]
        assert (c.host("h1").state, c.host("h2").free) == ("draining", {"memory": 2})


async def test_an_odd_host_is_set_aside_and_a_vm_seen_on_an_unknown_one_is_not_forgotten():
    wide = [Host(f"w{n}", {f"r{n}.{i}": 1 for i in range(60)}) for n in range(5)]
    async with cloud(FakeDriver(), TWO, running={"h1": [vm("a")]}) as c:
        await until(100)
        hosts = [*BOTH, host("h2", 4), *wide]
        told = await c.sync(hosts, running={"h1": [], "h2": [vm("b")], "h9": [vm("a")]})
        assert (list(told.hosts_set_aside), list(told.set_aside)) == (["h2", "w4"], ["a"])
        assert (homes(c), c.host("h2").capacity) == ({"a": "h1", "b": "h2"}, {"memory": 8})
        assert "VM a (it is on h9, which is not among the hosts)" in c.status().alerts["inventory"]


async def test_a_host_with_an_unmanaged_vm_is_not_drained_and_cannot_be_decommissioned():
    router = Unmanaged("router", {"memory": 2}, reason="it is excluded", excluded=True)
    async with cloud(FakeDriver(), TWO, running={"h1": [vm("a")]}) as c:
        await c.sync(BOTH, unmanaged={"h1": [router]})
        preview = await previewed(c, "h1")
        await c.drain("h1")
        await until(100)
        await c.sync(BOTH, running={"h1": [], "h2": [vm("a")]})
        drain = c.drain_status("h1")
        assert (drain.progress, drain.left, drain.total, preview.ok) == ("blocked", 1, 2, False)
        assert drain.blockers == preview.blockers
        assert [(b.vm, b.reason) for b in drain.blockers] == [("router", "it is excluded")]
        assert (c.host("h1").occupied, c.status().alerts) == ({"memory": 2}, {})
        with pytest.raises(InputError, match="h1 still has router"):
            await c.decommission("h1")
        await c.sync(BOTH, running={"h1": []}, unmanaged={})
        assert c.drain_status("h1").progress == "done"


async def test_facts_of_an_earlier_vm_of_that_name_or_of_an_older_look_are_passed_over():
    small, large = Facts(resources={"memory": 2}), Facts(resources={"memory": 4})
    async with cloud(FakeDriver(), TWO) as c:
        await c.sync(BOTH, running={"h2": [vm("found")]}, facts={"found": large})
        await c.request([vm("a", pin="h1")])
        await until(10)
        await c.sync(BOTH, facts={"a": large})
        assert (c.facts("a"), books(c, "h2")) == (None, (4, 0))
        await until(100)
        assert (await c.sync(BOTH, facts={"a": small}, age=1)).changed == ["a"]
        await c.sync(BOTH, facts={"a": large}, age=20)
        assert c.facts("a") == small


async def test_facts_from_before_a_migration_ended_are_passed_over():
    on_h1 = {"a": Facts(hosts=["h1"])}
    async with cloud(FakeDriver(10), TWO, running={"h1": [vm("a")]}) as c:
        await until(100)
        await c.drain("h1")
        for moment in 105, 115:
            await until(moment)
            await c.sync(BOTH, facts=on_h1, age=8)
        assert (homes(c), c.facts("a")) == ({"a": "h2"}, None)


async def test_a_stopped_copy_stays_booked_while_a_deploy_to_its_host_is_in_flight():
    async with cloud(FakeDriver(None), TWO, running={"h1": [vm("a")]}) as c:
        await c.sync(BOTH, running={"h1": [vm("a")], "h2": []}, off={"h1": [], "h2": [vm("a")]})
        await until(5)
        await c.fence("h1")
        await until(10)
        await c.sync(BOTH, running={"h1": [], "h2": []}, off={"h1": [], "h2": [vm("a")]}, age=1)
        assert (where(c, "a"), list(c.host("h2").unmanaged)) == (("starting", "h2"), ["a"])


async def test_a_vm_whose_host_is_fenced_restarts_in_spite_of_a_known_stopped_copy():
    hosts, a = [host("h1"), host("h2")], vm("a")
    async with cloud(FakeDriver(), {"h1": 8, "h2": 8}, running={"h1": [a]}) as c:
        await c.cordon("h2")
        for time, running in (1, [a]), (2, []):
            await until(time)
            await c.sync(hosts, running={"h1": running, "h2": []}, off={"h2": [a]}, age=0)
            await c.fence("h1")
        await c.undrain("h1")
        await c.idle()
        assert where(c, "a") == ("running", "h1")


async def test_a_stray_occupies_no_resource_that_its_host_does_not_have():
    async with cloud(FakeDriver(), TWO) as c:
        await c.sync(BOTH, unmanaged={"h1": [Unmanaged("router", {"memory": 1, "gpu": 1})]})
        assert c._writer.state.inventory.hosts["h1"].free("gpu") == 0
        assert c.host("h1").occupied == {"memory": 1}
