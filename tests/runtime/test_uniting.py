"""VMs that must share a host move to another, if theirs has no room for one of them."""

import pytest

from tests.runtime.small_cloud import cloud, homes, host, sent, until, vm
from vmplan import ActionFailed, Group
from vmplan.testing import FakeDriver

TOGETHER = {"groups": [Group.together("g")]}
TIES = [({}, {"beside": ["a"]}), (TOGETHER, TOGETHER)]
HOSTS = {"h1": 4, "h2": 4, "h3": 4}


@pytest.mark.parametrize(("first", "second"), TIES)
async def test_a_vm_that_has_waited_in_vain_takes_its_mates_along(first, second):
    driver, running = FakeDriver(1), {"h1": [vm("a", **first), vm("x", 3)], "h2": [vm("y", 2)]}
    async with cloud(driver, HOSTS, running=running) as c:
        await c.request([vm("b", 2, **second)])
        await until(299)
        assert sent(driver) == []
        await until(700)
        assert sent(driver) == ["migrate a h3", "deploy b h3"]
        assert {action.cause for action in driver.sent} == {"repair"}


@pytest.mark.parametrize(
    ("leader", "other"), [({"movable": False}, {}), ({"pin": "h1"}, {}), ({}, {"ttl": 1500})]
)
async def test_nothing_moves_that_may_not_or_for_room_that_is_coming(leader, other):
    driver, running = FakeDriver(1), {"h1": [vm("a", **leader), vm("x", 3, **other)]}
    async with cloud(driver, HOSTS, running=running) as c:
        await c.request([vm("b", 2, beside=["a"])])
        await until(1499)
        assert sent(driver) == []


@pytest.mark.parametrize("more", [{}, {"h4": 4}], ids=["one free host", "two"])
@pytest.mark.parametrize(("first", "second"), TIES)
async def test_vms_that_are_apart_on_full_hosts_meet_on_a_third(first, second, more):
    running = {"h1": [vm("a", **first), vm("x", 3)], "h2": [vm("b", **second), vm("y", 3)]}
    async with cloud(FakeDriver(1), HOSTS | more, running=running) as c:
        await until(10)
        assert homes(c) == {"a": "h3", "b": "h3", "x": "h1", "y": "h2"}
        assert c.status().breaches == []


async def test_explain_says_what_to_do_about_a_leader_that_is_not_known():
    async with cloud(FakeDriver(), HOSTS) as c:
        await c.request([vm("b", beside=["a"])])
        assert c.explain("b").summary.endswith("is not known; request it, or update this VM")


async def test_a_chain_of_followers_starts_although_its_last_is_tried_first():
    async with cloud(FakeDriver(1), {"h1": 4}, running={"h1": [vm("a"), vm("x", 3)]}) as c:
        await c.request([vm("c", beside=["b"]), vm("b", beside=["a"])])
        await until(400)
        await c.add_hosts([host("h2", 4)])
        await until(410)
        assert homes(c) == {"a": "h2", "b": "h2", "c": "h2", "x": "h1"}


@pytest.mark.parametrize("blame", ["host", "nobody"])
async def test_a_vm_that_cannot_migrate_does_not_send_its_mate_back_and_forth(blame):
    class Stuck(FakeDriver):
        async def apply(self, action):
            if (action.operation, action.vm) == ("migrate", "b"):
                raise ActionFailed("it is stuck", blame=blame)
            return await super().apply(action)

    driver, running = Stuck(1), {"h1": [vm("a", **TOGETHER), vm("b", **TOGETHER), vm("x", 2)]}
    async with cloud(driver, HOSTS, running=running) as c:
        await c.request([vm("w", **TOGETHER)])
        await until(4000)
        assert (sent(driver), homes(c)["b"]) == (["migrate a h2", "migrate a h1"], "h1")


async def test_explain_names_the_vms_that_move_along_in_a_fixed_order():
    running = {"h1": [vm("a"), vm("c", beside=["a"]), vm("b", beside=["a"])]}
    async with cloud(FakeDriver(), {"h1": 4, "h2": 2}, running=running) as c:
        await c.drain("h1")
        assert "it moves with b, c;" in str(c.explain("a"))
