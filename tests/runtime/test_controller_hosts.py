"""Hosts that are lost, removed, shared with others or described by a back end."""

import pytest

from tests.planners import instant
from tests.runtime.small_cloud import books, cloud, homes, host, sent, settle, until, vm, where
from vmplan import Action, InputError, Plan
from vmplan.planners.planner import Planner
from vmplan.state.apply import apply_all
from vmplan.state.batch import advance
from vmplan.state.commands.hosts import Decommission
from vmplan.state.commands.vms import Request
from vmplan.state.cycle import begin_cycle
from vmplan.testing import FakeDriver, MemoryStore

TWO = {"h1": 8, "h2": 8}
THREE = {**TWO, "h3": 8}
BOTH = [host("h1"), host("h2")]


@pytest.mark.case("P6")
async def test_what_is_wanted_and_what_is_there_are_reconciled_by_the_fewest_actions():
    driver, running = FakeDriver(), {"X": [vm("stays"), vm("stopped")], "Z": [vm("lost")]}
    async with cloud(driver, {"X": 8, "Z": 8}, running=running) as c:
        await c.sync([host("X")])
        await c.request([vm("stays"), vm("lost")])
        await until(100)
        assert (sent(driver), where(c, "lost")) == ([], ("running", "Z"))
        await c.fence("Z")
        await c.idle()
        await c.release(["stopped"])
        await c.request([vm("new")])
        await c.idle()
        assert sent(driver) == ["deploy lost X", "terminate stopped X", "deploy new X"]


@pytest.mark.case("P9")
async def test_foreign_load_takes_room_and_is_no_allocation():
    driver, store = FakeDriver(), MemoryStore()
    async with cloud(driver, {"h1": 10}, store=store) as c:
        for amount in 1, 2:
            await c.occupy("h1", {"memory": amount})
            usage = c.host("h1")
            figures = usage.occupied, usage.allocated, usage.free
            assert [figure["memory"] for figure in figures] == [amount, 0, 10 - amount]
        for name, resources in ("h9", {"memory": 1}), ("", {"memory": 1}), ("h1", {"gpu": 1}):
            with pytest.raises(InputError):
                await c.occupy(name, resources)
    async with cloud(driver, store=store) as c:
        await c.request([vm("a", 9)])
        await c.idle()
        assert c.explain("a").reasons[0].lacks == {"memory": 1}
        await c.occupy("h1", {})
        await settle()
        assert sent(driver) == ["deploy a h1"]


async def test_a_fence_queues_running_vms_parks_those_that_are_off_and_ends_released_ones():
    driver, store = FakeDriver(slow={"going": None}), MemoryStore()
    async with cloud(driver, {"h1": 8}, running={"h1": map(vm, ["on", "off"])}, store=store) as c:
        await c.adopt([vm("going")], host="h1")
        await c.wait(await c.submit(Plan([Action.poweroff("off", host="h1")])))
        await c.release(["going"])
        await c.request([vm("queued")])
        await settle()
        await c.fence("h1")
    async with cloud(driver, TWO, store=store) as c:
        await c.idle()
        assert homes(c) == {"on": "h2", "off": None, "queued": "h2"}
        assert (where(c, "off")[0], books(c, "h1"), c.host("h1").fenced) == ("parked", (0, 0), True)


async def test_a_deploy_to_a_fenced_host_is_made_elsewhere_and_its_late_result_is_ignored():
    driver = FakeDriver(10)
    async with cloud(driver, TWO) as c:
        await c.request([vm("a")])
        await until(1)
        await c.fence("h1")
        await until(30)
        assert sent(driver) == ["deploy a h1", "deploy a h2"]
        assert (books(c, "h1"), books(c, "h2")) == ((0, 0), (1, 0))


@pytest.mark.parametrize(
    ("fenced", "error", "then", "home"),
    [
        ("h1", None, [], "h2"),
        ("h1", "broken pipe", ["deploy a h3"], "h3"),
        ("h2", None, ["deploy a h1"], "h1"),
        ("h2", "broken pipe", [], "h1"),
    ],
)
async def test_a_vm_in_mid_migration_is_not_started_again_until_the_result_is_known(
    fenced, error, then, home
):
    driver, store = FakeDriver(None), MemoryStore()
    async with cloud(driver, THREE, running={"h1": [vm("a")]}, store=store) as c:
        await c.submit(Plan([Action.migrate("a", source="h1", host="h2")]))
        await c.fence(fenced)
        with pytest.raises(InputError, match="must wait for the result of #1 migrate a"):
            await c.decommission(fenced)
    async with cloud(driver, store=store) as c:
        await until(100)
        assert len(driver.sent) == 1
        driver.seconds = 1
        driver.finish("a", error=error)
        await until(200)
        assert (sent(driver)[1:], where(c, "a")) == (then, ("running", home))


async def test_a_host_that_has_vms_is_decommissioned_only_if_it_is_fenced():
    driver, store = FakeDriver(), MemoryStore()
    async with cloud(driver, TWO, running={"h1": [vm("a")]}, store=store) as c:
        with pytest.raises(InputError, match="h1 still has a; drain it"):
            await c.decommission("h1")
        assert c.host("h1").state == "active"
        await c.decommission("h1", fenced=True)
    async with cloud(driver, store=store) as c:
        await c.idle()
        assert (homes(c), c.status().counts["hosts_decommissioned"]) == ({"a": "h2"}, 1)


def test_a_vm_whose_host_is_removed_while_a_cycle_chooses_it_is_planned_again_at_once():
    state = instant.state_of(TWO, [])
    Request([vm("a")]).run(state, 0)
    choices = list(Planner().decide(begin_cycle(state, 0), 0))
    Decommission(choices[0].actions[0].host, False).run(state, 0)
    apply_all(state, choices, 0)
    assert (advance(state, 0), state.wakeups.urgent) == ([], True)


async def test_a_sync_follows_what_others_did_and_forgets_no_work_in_flight():
    driver = FakeDriver(None)
    running = {"h1": [vm("moving", 4), vm("moved"), vm("ended"), vm("stopped")]}
    async with cloud(driver, TWO, running=running) as c:
        await c.submit(Plan([Action.migrate("moving", source="h1", host="h2")]))
        await until(100)
        seen = {"h1": [], "h2": [vm("moved"), vm("new")]}
        await c.sync(BOTH, running=seen, off={"h1": [vm("stopped")]})
        assert homes(c) == {"moving": "h1", "moved": "h2", "stopped": "h1", "new": "h2"}
        assert (books(c, "h1"), books(c, "h2"), where(c, "stopped")[0]) == ((5, 0), (2, 4), "off")


async def test_a_look_that_may_be_older_than_an_action_does_not_undo_it():
    async with cloud(FakeDriver(), TWO, running={"h1": [vm("moved"), vm("ended")]}) as c:
        await until(100)
        await c.submit(Plan([Action.migrate("moved", source="h1", host="h2")]))
        await c.release(["ended"])
        await c.request([vm("new", pin="h2")])
        await until(110)
        await c.sync(BOTH, running={"h1": [vm("moved"), vm("ended")], "h2": []}, age=30)
        assert homes(c) == {"moved": "h2", "new": "h2"}
        await c.sync(BOTH, running={"h1": [vm("moved")], "h2": []}, age=5)
        assert homes(c) == {"moved": "h1"}


async def test_an_unreachable_host_keeps_its_vms_and_takes_no_more_until_it_is_back():
    driver, store = FakeDriver(), MemoryStore()
    async with cloud(driver, TWO, running={"h1": [vm("a")]}, store=store) as c:
        await until(100)
        await c.sync(BOTH, running={"h1": []}, unreachable={"h1": "no route"})
    async with cloud(driver, store=store) as c:
        await c.request([vm("b", pin="h1")])
        await c.idle()
        assert homes(c) == {"a": "h1", "b": None}
        assert c.explain("b").summary == "no host can take it: h1 is unreachable: no route"
        await c.sync(BOTH)
        await settle()
        assert homes(c) == {"a": "h1", "b": "h1"}


async def test_every_change_of_a_host_is_an_event_and_no_change_is_none():
    async with cloud(FakeDriver()) as c:
        stream = c.events()
        for _ in range(2):
            await c.add_hosts([host("h1")])
        await c.add_hosts([host("h1", 4, labels={"rack": "a"}, images=["debian"], cluster="lab")])
        for _ in range(2):
            await c.occupy("h1", {"memory": 1})
        await c.adopt([vm("a")], host="h1")
        await c.request([vm("b", 3, pin="h1")])
        await settle()
        await c.cordon("h1")
        await c.decommission("h1", fenced=True)
        stream.close()
        assert [(e.change, e.state, e.vm) async for e in stream if e.kind == "host"] == [
            *((change, "active", None) for change in ("added", "capacity", "labels", "cluster")),
            ("images", "active", None),
            ("occupied", "active", None),
            ("reserved", "active", "b"),
            ("schedulability", "draining", None),
            ("unreserved", "draining", "b"),
            ("schedulability", "draining", None),
            ("removed", "decommissioned", None),
        ]


async def test_hosts_and_vms_that_were_stored_alike_share_no_dictionary():
    store, twins = MemoryStore(), [vm(name, requires={"rack": "r1"}) for name in "ab"]
    hosts = [host(name, labels={"rack": "r1"}) for name in ("h1", "h2")]
    async with cloud(FakeDriver(), store=store) as c:
        await c.add_hosts(hosts)
        await c.adopt(twins, host="h1")
    async with cloud(FakeDriver(), store=store) as c:
        c.host("h1").host.labels["rack"] = "r2"
        c.vm("a").resources["memory"] = 2
        c.vm("a").requires["rack"] = ("r2",)
        assert (c.host("h2").host, c.vm("b")) == (hosts[1], twins[1])
    async with cloud(FakeDriver(), store=store) as c:
        assert (c.host("h1").host, c.vm("a")) == (hosts[0], twins[0])
