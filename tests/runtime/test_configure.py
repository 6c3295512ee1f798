"""Changing settings while actions are in flight."""

import asyncio
import random

import pytest

from tests.runtime.executor_rig import (
    Accepting,
    Disk,
    deploy,
    deploys,
    executor_on,
    finish,
    migrate,
    vms,
)
from tests.runtime.small_cloud import cloud, homes, host, now, settle, until, vm
from vmplan import (
    Action,
    Application,
    Conflict,
    Executor,
    InputError,
    Limits,
    Plan,
    Queue,
    Quota,
    Rebalancing,
    StoreError,
    Tuning,
    Window,
)
from vmplan.state.commands.settings import Reconfigure
from vmplan.state.persistence.mirror import Mirror
from vmplan.testing import FakeDriver, MemoryStore

FOUR = deploys(a="h1", b="h1", c="h1", d="h1")
ANN = [Quota(user="ann", resources={"memory": 1})]


async def configure(front, **limits):
    await front.configure(limits=Limits(**limits))
    await settle()


async def stored_settings(store):
    """What a console sees."""
    return Mirror(await store.load(), now()).state.settings


async def test_a_raised_cap_sends_at_once_and_a_lowered_one_waits_for_room():
    async with executor_on(driver := FakeDriver(None), tick=None) as executor:
        waiting = asyncio.create_task(executor.wait(await executor.submit(FOUR)))
        await configure(executor, per_host=3)
        assert list(driver.running) == ["a", "b", "c"]
        await configure(executor, per_host=1)
        await finish(driver, "a", "b")
        assert list(driver.running) == ["c"]
        await finish(driver, "c")
        await finish(driver, "d")
        assert [record.state for record in await waiting] == ["done"] * 4
        assert vms(driver.sent) == list("abcd")


async def test_an_action_in_flight_moves_with_its_operation_into_a_pool_and_out():
    plan = Plan([Action.terminate("old", host="h1"), *FOUR.actions])
    async with executor_on(driver := FakeDriver(None)) as executor:
        await executor.submit(plan)
        await configure(executor, operations={"terminate": 1})
        assert list(driver.running) == ["old", "a"]
        await configure(executor)
        await finish(driver, "a")
        assert list(driver.running) == ["old"]
        await finish(driver, "old")
        assert list(driver.running) == ["b"]


async def test_pauses_stay_also_for_a_new_pool():
    async with executor_on(driver := FakeDriver(None)) as executor:
        await executor.pause("default")
        await executor.submit(FOUR)
        await configure(executor, operations={"deploy": 2})
        assert (driver.sent, executor.status().clusters[0].paused) == ([], True)
        await executor.resume("default")
        await settle()
        assert vms(driver.sent) == ["a", "b"]


async def test_a_migration_keeps_the_slot_that_it_has_waited_for():
    async with executor_on(driver := FakeDriver(None), patience=0) as executor:
        await executor.submit(deploys(a="h1", b="h2"))
        await executor.submit(Plan([migrate("m", "h1", "h2"), deploy("late", "h1")]))
        await finish(driver, "a")
        await configure(executor, per_cluster=9)
        assert list(driver.running) == ["b"]
        await finish(driver, "b")
        assert list(driver.running) == ["m"]


async def test_a_move_stays_held_for_an_unreachable_host():
    async with cloud(driver := FakeDriver(), {"h1": 8}, running={"h1": [vm("a")]}) as c:
        await c.sync([host("h1")], unreachable={"h1": "no route"})
        await c.release(["a"])
        await configure(c, per_host=2)
        assert driver.sent == []
        await c.sync([host("h1")])
        await c.idle()
        assert vms(driver.sent) == ["a"]


async def test_tenants_keep_their_turns():
    async def order(reconfigured):
        async with cloud(driver := FakeDriver(1), {"h1": 99}) as c:
            await c.pause()
            for user in "ann", "bob":
                await c.add_application(Application(user, user=user))
                await c.request([vm(f"{user}{n}", application=user) for n in range(3)])
                await settle()
            if reconfigured:
                await configure(c, per_cluster=9)
            await c.resume()
            await c.idle()
            return vms(driver.sent)

    assert await order(True) == await order(False) != sorted(await order(False))


@pytest.mark.parametrize("seed", range(8))
async def test_whatever_the_caps_become_nothing_is_sent_past_them_and_no_slot_is_idle(seed):
    draw, hosts = random.Random(seed), ["h1", "h2", "h3", "h4"]
    actions = [
        draw.choice([migrate(f"v{n}", *draw.sample(hosts, 2)), deploy(f"v{n}", draw.choice(hosts))])
        for n in range(40)
    ]
    limits = Limits(patience=9999)

    def fits(action, others):
        pool = limits.operations.get(action.operation) and action.operation
        rivals = [o for o in others if (limits.operations.get(o.operation) and o.operation) == pool]
        cap = limits.operations.get(pool, limits.per_host)
        return len(rivals) < limits.per_cluster and all(
            sum(each in (o.host, o.source) for o in rivals) < cap
            for each in filter(None, (action.host, action.source))
        )

    async with executor_on(driver := FakeDriver(None), patience=9999) as executor:
        unsent = (await executor.submit(Plan(actions))).accepted
        await settle()
        while driver.running:
            count = len(driver.sent)
            if draw.random() < 0.5:
                await finish(driver, draw.choice(list(driver.running)))
            else:
                pools = draw.choice([{}, {"migrate": 1}, {"deploy": 2}])
                caps = {"per_host": draw.randint(1, 3), "per_cluster": draw.randint(1, 6)}
                limits = Limits(**caps, operations=pools, patience=9999)
                await executor.configure(limits=limits)
                await settle()
            running = list(driver.running.values())
            assert all(fits(a, running[: running.index(a)]) for a in driver.sent[count:])
            assert not any(fits(a, running) for a in unsent if a not in driver.sent)
        assert len(driver.sent) == 40


@pytest.mark.parametrize(("timeouts", "first_at"), [([50], 50), ([5], 20), ([5, 20, 5, 20], 30)])
async def test_a_longer_timeout_extends_what_is_in_flight_and_a_shorter_one_spares_it(
    timeouts, first_at
):
    async with executor_on(Accepting(), timeout=20) as executor:
        await executor.submit(FOUR)
        await until(10)
        for timeout in timeouts:
            await executor.configure(limits=Limits(timeout=timeout))
        assert ((await executor.wait(1)).state, now()) == ("timeout", first_at)
        assert ((await executor.wait(2)).state, now()) == ("timeout", first_at + timeouts[-1])


async def test_a_shorter_history_is_trimmed_and_a_longer_one_brings_nothing_back():
    async with executor_on(FakeDriver(1)) as executor:
        await executor.wait(await executor.submit(FOUR))
        await configure(executor, history=2)
        await configure(executor, history=9)
        ledger = executor._writer.state.ledger
        assert (vms(await executor.history()), list(ledger.recent.last)) == (["d", "c"], ["c", "d"])
        assert ledger.recent.forgotten_at == 3


async def test_a_new_policy_places_the_next_vms_and_other_settings_stay():
    async with cloud(FakeDriver(), {"h1": 8, "h2": 8}, limits=Limits(per_cluster=7)) as c:
        await c.request([vm("a")])
        await c.idle()
        await c.configure(policy="pack")
        await c.request([vm("b")])
        await c.idle()
        await c.configure(policy=lambda vm, hosts: hosts.free("memory"))
        await c.configure(tuning=Tuning(attempts=2))
        await c.request([vm("c")])
        await c.idle()
        assert (homes(c), c.status().clusters[0].cap) == ({"a": "h1", "b": "h1", "c": "h2"}, 7)


async def test_a_waiting_vm_and_a_blocked_drain_are_tried_under_new_filters():
    settings = {"filters": [lambda vm, hosts: False], "running": {"h1": [vm("old")]}}
    async with cloud(FakeDriver(), {"h1": 8, "h2": 8}, tick=None, **settings) as c:
        await c.request([vm("new")])
        await c.drain("h1")
        await c.idle()
        assert c.drain_status("h1").progress == "blocked"
        await c.configure(filters=[])
        assert (await c.wait_drained("h1", or_blocked=True)).progress == "done"
        assert (homes(c), now()) == ({"new": "h2", "old": "h2"}, 0)


async def test_requests_that_wait_for_the_window_go_by_the_new_one():
    async with cloud(FakeDriver(), {"h1": 8}, window=Window(age=100)) as c:
        await c.request([vm("a")])
        await until(5)
        await c.configure(limits=Limits(per_host=2))
        await c.configure(window=Window(age=8))
        assert ((await c.wait_for("a")).state, now()) == ("running", 8)


async def test_new_tuning_and_a_new_retry_govern_failures():
    async with cloud(driver := FakeDriver(failing={"a": "no disk"}), {"h1": 8}) as c:
        await c.configure(tuning=Tuning(attempts=3), window=Window(retry=0.25))
        await c.request([vm("a")])
        assert ((await c.wait_for("a")).state, len(driver.sent), now()) == ("parked", 3, 0.5)


async def test_new_tuning_governs_when_a_host_is_set_aside():
    async with cloud(driver := FakeDriver(None), {"h1": 8, "h2": 8}) as c:
        await c.configure(tuning=Tuning(strikes=1))
        await c.request([vm("a")])
        await finish(driver, "a", error="no disk")
        await until(5)
        await finish(driver, "a")
        assert "set aside" in c.host("h1").reason


async def test_reservations_and_alerts_stay():
    async with cloud(FakeDriver(), {"h1": 8}, running={"h1": [vm("a", 6)]}) as c:
        await c.request([vm("big", 4)])
        await c.alert("storage", "it is slow")
        await until(5)
        before = c.status()
        await c.configure(limits=Limits(per_host=2), policy="pack", window=Window(count=5))
        await settle()
        assert len(before.reservations) == len(before.alerts) == 1
        assert (c.status().reservations, c.status().alerts) == (before.reservations, before.alerts)


async def test_timed_rebalancing_is_turned_on_and_off():
    running = {"h1": [vm(name) for name in "abcd"]}
    async with cloud(driver := FakeDriver(), {"h1": 8, "h2": 8}, running=running) as c:
        await c.configure(rebalancing=Rebalancing(mode="automatic", interval=10, budget=1))
        await until(15)
        assert len(driver.sent) == 1
        await c.configure(rebalancing=Rebalancing(interval=10))
        await until(50)
        assert len(driver.sent) == 1


async def test_a_recommendation_that_is_being_planned_is_dropped_once_the_timer_is_off():
    running, asked = {"h1": [vm(name) for name in "abcd"]}, []

    def turns_it_off(vm, hosts):
        asked.append(vm)
        c._writer.post(Reconfigure(rebalancing=Rebalancing()).run)
        return True

    settings = {"filters": [turns_it_off], "rebalancing": Rebalancing(mode="recommend", interval=5)}
    async with cloud(driver := FakeDriver(), {"h1": 8, "h2": 8}, running=running, **settings) as c:
        await until(20)
        assert asked
        assert (driver.sent, c.status().plans) == ([], [])


async def test_a_console_sees_the_settings_and_the_next_open_replaces_them():
    store, limits = MemoryStore(), Limits(per_host=3)
    async with cloud(FakeDriver(), store=store) as c:
        await c.configure(limits=limits, policy=lambda vm, hosts: 0, quotas=ANN)
        seen = await stored_settings(store)
        assert (seen.limits, seen.policy) == (limits, "custom")
    async with cloud(FakeDriver(), store=store) as c:
        assert (await stored_settings(store)).limits == Limits()
        assert c.account(user="ann").maximum == {"memory": 1}


@pytest.mark.parametrize(
    ("wrong", "error"),
    [
        ({"policy": "balance"}, InputError),
        ({"filters": ["rack"]}, InputError),
        ({"window": 5}, InputError),
        ({"limits": Limits(timeouts={"deplyo": 5})}, InputError),
        ({"queues": []}, Conflict),
    ],
)
async def test_one_wrong_setting_changes_none(wrong, error):
    async with cloud(FakeDriver(), store=(store := MemoryStore()), queues=[Queue("ci")]) as c:
        await c.add_application(Application("app", queue="ci"))
        before = await store.load()
        with pytest.raises(error):
            await c.configure(**{"limits": Limits(per_host=2), "quotas": ANN, **wrong})
        await c.tick()
        assert await store.load() == before


@pytest.mark.parametrize("failure", ["full", "lose_next_answer"])
async def test_a_failed_commit_keeps_the_settings_of_the_last_one_that_succeeded(failure):
    async with cloud(FakeDriver(), {"h1": 8, "h2": 8}, store=(disk := Disk())) as c:
        await c.configure(limits=Limits(per_cluster=7), policy=lambda vm, hosts: hosts.vms)
        await c.alert("storage", "it is slow")
        setattr(disk, failure, True)
        with pytest.raises(StoreError):
            await c.configure(limits=Limits(per_cluster=9), policy="spread", quotas=ANN)
        disk.full = False
        await c.request([vm("a"), vm("b")])
        await c.idle()
        assert (homes(c), c.account(user="ann").maximum) == ({"a": "h1", "b": "h1"}, {})
        assert (await stored_settings(disk)).limits.per_cluster == c.status().clusters[0].cap == 7
        assert c.status().alerts == {"storage": "it is slow"}


@pytest.mark.parametrize("field", ["operations", "timeouts"])
async def test_limits_name_only_operations_that_are_built_in_or_declared(field):
    driver = FakeDriver(operations=["deploy", "snapshot"])
    right, wrong = (Limits(**{field: {name: 2, "reboot": 2}}) for name in ("snapshot", "snapshto"))
    async with Executor.open(":memory:", driver, limits=right) as executor:
        with pytest.raises(InputError, match=f"limits.{field}.snapshto"):
            await executor.configure(limits=wrong)
    with pytest.raises(InputError, match=f"limits.{field}.snapshto"):
        async with Executor.open(":memory:", driver, limits=wrong):
            pass
