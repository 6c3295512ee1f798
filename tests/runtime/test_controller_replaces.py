"""Replaces: the replaced VM gets a legal host and moves, and only then does its replacer start."""

import random

import pytest

from tests.planners import instant
from tests.runtime.small_cloud import cloud, homes, sent, settle, until, vm
from vmplan import InputError
from vmplan.state.commands.vms import Request
from vmplan.testing import FakeDriver, MemoryStore

TWO = {"h1": 8, "h2": 8}


@pytest.mark.case("P1")
async def test_the_replacer_takes_the_emptier_host_and_its_target_moves():
    driver, running = FakeDriver(1), {"h0": [vm("A")], "h1": [vm("B"), vm("C", beside=["B"])]}
    async with cloud(driver, {"h0": 8, "h1": 8}, running=running) as c:
        await c.request([vm("K", replaces=["A"])])
        await until(200)
        assert sent(driver) == ["migrate A h1", "deploy K h0"]
        assert homes(c) == {"A": "h1", "B": "h1", "C": "h1", "K": "h0"}


@pytest.mark.case("P1")
def test_that_is_so_in_a_thousand_shuffled_runs():
    dice = random.Random(0)
    for _ in range(1000):
        a, b, c, k = dice.sample("abcdefgh", 4)
        h0, h1 = hosts = dice.sample(["x", "y"], 2)
        running = dice.sample([(vm(a), h0), (vm(b), h1), (vm(c, beside=[b]), h1)], 3)
        state = instant.state_of(dict.fromkeys(dice.sample(hosts, 2), 8), running)
        Request([vm(k, replaces=[a])]).run(state, 0)
        assert [(action.vm, action.host) for action in instant.run(state)] == [(a, h1), (k, h0)]


@pytest.mark.case("P2")
@pytest.mark.parametrize(
    ("resident", "replaces", "expected"),
    [
        ([], ["Y"], ["deploy X h1"]),
        ([vm("Y")], ["Y"], ["migrate Y h2", "deploy X h1"]),
        ([vm("Y", replaces=["X"])], [], []),
    ],
)
async def test_replaces_has_a_direction(resident, replaces, expected):
    driver = FakeDriver()
    async with cloud(driver, TWO, running={"h1": resident}) as c:
        await c.request([vm("X", pin="h1", replaces=replaces)])
        await until(100)
        assert sent(driver) == expected


@pytest.mark.case("P2")
@pytest.mark.case("R19")
@pytest.mark.parametrize("names", ["ab", "abc"])
async def test_vms_that_replace_each_other_are_refused(names):
    circle = [vm(name, replaces=[names[i - 1]]) for i, name in enumerate(names)]
    async with cloud(FakeDriver(), TWO) as c:
        with pytest.raises(InputError, match=r"VM a: replaces\[0\] makes a cycle"):
            await c.request(circle)
        assert c.vms() == []


@pytest.mark.case("R19")
async def test_the_replacer_waits_for_a_destination_and_then_for_the_move_across_a_restart():
    driver, store = FakeDriver(None), MemoryStore()
    async with cloud(driver, {"h1": 8}, running={"h1": [vm("old")]}, store=store) as c:
        await c.request([vm("new", pin="h1", replaces=["old"])])
        await until(100)
        assert sent(driver) == []
        assert "it replaces old on h1, which has to move first" in c.explain("new").summary
        assert "old cannot move: there are no other hosts" in c.explain("new").causes
    async with cloud(driver, TWO, store=store):
        await settle()
    async with cloud(driver, store=store):
        await until(110)
        assert sent(driver) == ["migrate old h2"]
        driver.finish("old")
        await until(150)
        assert sent(driver) == ["migrate old h2", "deploy new h1"]


async def test_every_target_leaves_with_its_followers_and_that_may_be_what_makes_room():
    driver = FakeDriver(1)
    running = {"h1": [vm("old.0", 3), vm("old.1", 3), vm("log", beside=["old.1"])]}
    async with cloud(driver, TWO, running=running) as c:
        await c.request([vm("new", 8, pin="h1", replaces=["old.*"])])
        await c.idle()
        assert homes(c) == {"old.0": "h2", "old.1": "h2", "log": "h2", "new": "h1"}
        assert sent(driver)[3:] == ["deploy new h1"]


async def test_nothing_moves_unless_every_target_can():
    driver, running = FakeDriver(), {"h1": [vm("old.0"), vm("old.1", pin="h1")]}
    async with cloud(driver, TWO, running=running) as c:
        await c.request([vm("new", pin="h1", replaces=["old.*"])])
        await until(100)
        assert sent(driver) == []
        assert "old.1 cannot move: no host can take it: it is pinned to h1" in str(c.explain("new"))


async def test_a_target_that_is_placed_in_the_same_cycle_moves_once_it_runs():
    driver = FakeDriver(1)
    async with cloud(driver, TWO) as c:
        await c.request([vm("old"), vm("new", pin="h1", replaces=["old"])])
        await c.idle()
        assert sent(driver) == ["deploy old h1", "migrate old h2", "deploy new h1"]


async def test_the_replacer_never_starts_beside_a_target_that_failed_to_move():
    driver = FakeDriver(1, failing={"old": "too busy"})
    async with cloud(driver, TWO, running={"h1": [vm("old")]}) as c:
        await c.request([vm("new", pin="h1", replaces=["old"])])
        await until(1000)
        assert sent(driver) == ["migrate old h2"] * 8
        driver.failing.clear()
        await c.retry(["old"])
        await c.idle()
        assert homes(c) == {"old": "h2", "new": "h1"}
