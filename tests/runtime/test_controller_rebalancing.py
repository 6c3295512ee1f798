import asyncio
import threading

import pytest

from tests.runtime.small_cloud import cloud, sent, settle, until, vm
from vmplan import (
    Application,
    Controller,
    Facts,
    Gang,
    Host,
    InputError,
    Limits,
    PlanState,
    Rebalancing,
)
from vmplan.testing import FakeDriver

HOSTS = {"h1": 8, "h2": 8}
FOUR = {"h1": [vm(name, 2) for name in "abcd"]}


def plans(controller):
    return {plan.id: plan.state for plan in controller.status().plans}


async def test_a_rebalancing_runs_at_once_and_a_second_moves_nothing():
    driver = FakeDriver(12)
    async with cloud(driver, HOSTS, running=FOUR) as controller:
        result = await controller.rebalance("default")
        assert [(host.before, host.after) for host in result.preview.hosts] == [(1, 0.5), (0, 0.5)]
        assert [action.vm for action in result.receipt.accepted] == ["a", "b"]
        meanwhile = (await controller.rebalance("default")).preview
        assert (meanwhile.moves, meanwhile.note) == (
            [],
            "optimisation plan 1 is still being applied",
        )
        await controller.idle()
        assert (await controller.rebalance("default")).receipt.plan is None
        assert sent(driver) == ["migrate a h2", "migrate b h2"]
        await controller.add_hosts([Host("h3", {"memory": 8})])
        assert (await controller.rebalance("default")).preview.seconds == pytest.approx(12)


async def test_a_dry_run_changes_nothing():
    driver = FakeDriver()
    async with cloud(driver, HOSTS, running=FOUR) as controller:
        result = await controller.rebalance("default", dry_run=True)
        await until(1000)
        assert (len(result.preview.moves), result.receipt.plan, driver.sent) == (2, None, [])


@pytest.mark.case("R18")
@pytest.mark.parametrize("policy", ["spread", "pack"])
async def test_a_vm_that_would_overload_any_host_is_never_moved(policy):
    driver, settings = FakeDriver(), Rebalancing(mode="automatic", interval=1, cooldown=0)
    hosts, running = {"h1": 16, "h2": 16}, {"h1": [vm("big", 12)]}
    async with cloud(driver, hosts, running=running, rebalancing=settings, policy=policy):
        await until(101)
    assert driver.sent == []


@pytest.mark.parametrize("tick", [1, None])
async def test_the_timer_rebalances_each_cluster_after_an_interval(tick):
    driver, settings = FakeDriver(), Rebalancing(mode="automatic", interval=60)
    async with cloud(driver, HOSTS, running=FOUR, rebalancing=settings, tick=tick) as controller:
        await controller.add_hosts(
            Host(name, {"memory": 2}, cluster="west") for name in ("w1", "w2")
        )
        await controller.adopt([vm("x"), vm("y")], host="w1")
        for time, expected in (59, []), (61, ["a", "b", "x"]):
            await until(time)
            await controller.tick()
            await asyncio.sleep(0.1)
            assert sorted(action.vm for action in driver.sent) == expected


async def test_a_recommendation_waits_for_approval_and_only_a_request_replaces_it():
    driver, settings = FakeDriver(), Rebalancing(mode="recommend", interval=10)
    async with cloud(driver, HOSTS, running=FOUR, rebalancing=settings) as controller:
        await until(100)
        assert (plans(controller), driver.sent) == ({1: PlanState.PROPOSED}, [])
        result = await controller.rebalance("default")
        assert (len(result.receipt.accepted), result.receipt.refused) == (2, [])
        assert plans(controller) == {1: PlanState.CANCELLED, 2: PlanState.PROPOSED}
        await controller.request([vm("new")])
        assert await controller.approve(2)
        await controller.idle()
        assert sorted(sent(driver)) == ["deploy new h2", "migrate a h2", "migrate b h2"]


async def test_a_manual_cluster_awaits_approval_in_automatic_mode_too():
    settings = {"rebalancing": Rebalancing(mode="automatic"), "limits": Limits(manual=["default"])}
    async with cloud(FakeDriver(), HOSTS, running=FOUR, **settings) as controller:
        await until(400)
        assert plans(controller) == {1: PlanState.PROPOSED}


async def test_the_timer_leaves_a_moved_vm_for_two_intervals_and_a_request_does_not():
    driver, settings = FakeDriver(), Rebalancing(mode="automatic", interval=100)
    running = {"h1": [vm("a", 2), vm("rock", 4, movable=False)]}
    async with cloud(driver, HOSTS, running=running, rebalancing=settings) as controller:
        await until(110)
        await controller.release(["rock"])
        await controller.adopt([vm("stone", 4, movable=False)], host="h2")
        await until(290)
        assert sent(driver) == ["migrate a h2", "terminate rock h1"]
        assert (await controller.rebalance("default", dry_run=True)).preview.moves
        await until(410)
        assert sent(driver)[2:] == ["migrate a h1"]


async def test_the_timer_outlives_a_run_that_is_refused(caplog):
    driver, settings = FakeDriver(), Rebalancing(mode="automatic", interval=10, weights={"gpu": 1})
    async with cloud(driver, HOSTS, running=FOUR, rebalancing=settings):
        await until(25)
    assert caplog.text.count("cluster default was not rebalanced: no host") == 2


async def test_reported_usage_is_the_load_and_a_bad_report_changes_nothing():
    running = {"h1": [vm("a", 2), vm("b", 2)], "h2": [vm("c", 2), vm("d", 2)]}
    settings = Rebalancing(load="usage")
    async with cloud(FakeDriver(), HOSTS, running=running, rebalancing=settings) as controller:
        await controller.report_usage({name: {"memory": 0} for name in ("c", "d", "unknown")})
        with pytest.raises(InputError, match=r"usage\.b\.memory must be zero or more"):
            await controller.report_usage({"a": {"memory": 0}, "b": {"memory": -1}})
        preview = (await controller.rebalance("default")).preview
        assert [(host.before, host.after) for host in preview.hosts] == [(0.5, 0.25), (0, 0.25)]


async def test_a_failed_departure_cancels_the_arrival_that_needs_its_room():
    driver = FakeDriver(5, failing={"b": "no route"})
    running = {
        "h1": [vm("a", 5, movable=False), vm("b", 2)],
        "h2": [vm("c", 8)],
        "h3": [vm("d", 5)],
    }
    async with cloud(driver, dict.fromkeys(running, 10), running=running, policy="pack") as c:
        ends = await c.wait((await c.rebalance("default")).receipt)
        await settle()
        assert ([end.state for end in ends], sent(driver)) == (
            ["error", "cancelled"],
            ["migrate b h2"],
        )


@pytest.mark.real_time
async def test_deploys_go_on_while_it_plans_and_a_move_whose_room_they_took_is_refused():
    planning, deployed = threading.Event(), threading.Event()

    def slow_filter(vm, hosts):
        if vm.id != "new":
            planning.set()
            deployed.wait(100)
        return True

    async with Controller.open(":memory:", FakeDriver(), filters=[slow_filter]) as controller:
        await controller.add_hosts(Host(name, {"memory": size}) for name, size in HOSTS.items())
        await controller.adopt(FOUR["h1"], host="h1")
        run = asyncio.create_task(controller.rebalance("default"))
        await asyncio.to_thread(planning.wait, 100)
        await controller.request([vm("new", 6)])
        await controller.idle()
        assert (controller.explain("new").state, run.done()) == ("running", False)
        deployed.set()
        receipt = (await run).receipt
        assert (len(receipt.accepted), [r.reason for r in receipt.refused]) == (1, ["no_room"])


async def hold_on_h1(controller, size):
    gang = Gang(count=1, resources={"memory": size})
    await controller.add_application(Application("gang", user="ann", gang=gang))
    await settle()
    assert controller.host("h1").free == {"memory": 6}


@pytest.mark.parametrize("beside_it", [[], [vm("a", 1)]])
async def test_pack_fills_a_host_with_a_placeholder_and_does_not_try_to_empty_it(beside_it):
    async with cloud(FakeDriver(), HOSTS, rebalancing=Rebalancing(goal="pack")) as controller:
        await hold_on_h1(controller, 2)
        await controller.adopt(beside_it, host="h1")
        await controller.adopt([vm("b", 4)], host="h2")
        moves = (await controller.rebalance("default")).preview.moves
        assert [(move.vm, move.host) for move in moves] == [("b", "h1")]


async def test_a_batch_counts_a_host_with_a_placeholder_as_in_use():
    async with cloud(FakeDriver(), {"h1": 12, "h2": 4}, policy="pack") as controller:
        await hold_on_h1(controller, 6)
        await controller.request([vm("a", 2), vm("b", 2)])
        await controller.idle()
        assert controller.host("h1").vms == ["a", "b"]


async def test_the_timer_outlives_a_fault_of_the_planner(monkeypatch, caplog):
    driver, settings = FakeDriver(), Rebalancing(mode="automatic", interval=100)
    async with cloud(driver, HOSTS, running=FOUR, rebalancing=settings):
        with monkeypatch.context() as patch:
            patch.setattr("vmplan.state.rebalancing.rebalance", lambda *_, **__: 1 / 0)
            await until(150)
        assert (sent(driver), caplog.text.count("a planner has failed")) == ([], 1)
        await until(250)
        assert sent(driver) == ["migrate a h2", "migrate b h2"]
    caplog.clear()


@pytest.mark.parametrize(
    "exempt",
    [
        lambda c: c.update(vm(name, 2, movable=False) for name in "abcd"),
        lambda c: c.record_facts({name: Facts(rebalance=False) for name in "abcd"}),
    ],
    ids=["movable", "facts"],
)
async def test_a_move_that_is_still_unsent_is_cancelled_once_its_vm_is_exempt(exempt):
    async with cloud(driver := FakeDriver(12), HOSTS, running=FOUR) as controller:
        assert len((await controller.rebalance()).receipt.accepted) == 2
        await exempt(controller)
        await controller.idle()
        assert len(sent(driver)) == 1
