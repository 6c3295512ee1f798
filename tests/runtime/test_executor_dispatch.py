"""Rules 7 to 11: which actions go next. Rule 12 is in `tests/plan/test_dispatch_cost.py`."""

import asyncio

import pytest

from tests.runtime.executor_rig import (
    Accepting,
    deploy,
    deploys,
    endings,
    executor_on,
    finish,
    migrate,
    now,
    settle,
    vms,
)
from vmplan import Action, InputError, Outcome, Plan, Reason
from vmplan.testing import FakeDriver, MemoryStore


async def first_pass(*plans, **limits):
    """The VMs whose actions start before any has ended."""
    driver = FakeDriver(None)
    async with executor_on(driver, **limits) as executor:
        for plan in plans:
            await executor.submit(plan if isinstance(plan, Plan) else Plan(plan))
        await settle()
    return vms(driver.sent)


@pytest.mark.rule(7)
async def test_a_saturated_host_is_skipped():
    assert await first_pass(deploys(a="h1", b="h1", c="h2", d="h1", e="h3")) == ["a", "c", "e"]


@pytest.mark.rule(7)
async def test_a_cluster_at_its_cap_stops_only_that_cluster():
    actions = [deploy(vm, f"h-{vm}", cluster=vm[0]) for vm in ("e1", "e2", "w1", "w2")]
    assert await first_pass(actions, per_cluster=1) == ["e1", "w1"]


@pytest.mark.rule(7)
async def test_actions_go_by_priority_and_then_by_age_across_hosts_and_plans():
    driver = FakeDriver(1)
    async with executor_on(driver, per_cluster=1) as executor:
        await executor.submit(deploys(first="h0"))
        await executor.submit(Plan([deploy("low", "h1", priority=-1), deploy("old", "h2")]))
        await executor.submit(Plan([migrate("middle", "h3", "h4")], optimizes="default"))
        await executor.submit(Plan([deploy("new", "h1"), deploy("urgent", "h2", priority=5)]))
        await executor.idle()
    assert vms(driver.sent) == ["first", "urgent", "old", "middle", "new", "low"]


@pytest.mark.rule(7)
async def test_actions_that_wait_hold_no_slot():
    blocked = [deploy("a", "h1"), deploy("b", "h2", after=["a"]), migrate("c", "h1", "h3")]
    assert await first_pass(blocked, deploys(d="h2", e="h3"), per_cluster=3) == ["a", "d", "e"]


@pytest.mark.rule(8)
async def test_the_default_caps_are_one_a_host_and_thirty_a_cluster():
    actions = [deploy(f"vm{i}", f"h{i // 2}") for i in range(80)]
    assert await first_pass(actions) == [f"vm{i}" for i in range(0, 60, 2)]


@pytest.mark.rule(8)
async def test_caps_count_across_plans():
    moves = Plan([deploy("b", "h1"), deploy("c", "h2"), deploy("d", "h3")], optimizes="default")
    assert await first_pass(deploys(a="h1"), moves, per_cluster=2) == ["a", "c"]


@pytest.mark.rule(8)
async def test_a_migration_takes_a_slot_on_both_hosts_and_one_of_the_clusters():
    others = deploys(source="h1", target="h2", elsewhere="h3", over="h4")
    assert await first_pass([migrate("m", "h1", "h2")], others, per_cluster=2) == ["m", "elsewhere"]


@pytest.mark.rule(8)
@pytest.mark.parametrize("busy", ["h1", "h2"])
async def test_a_migration_waits_for_either_of_its_hosts(busy):
    assert await first_pass([deploy("a", busy), migrate("m", "h1", "h2")]) == ["a"]


@pytest.mark.rule(8)
async def test_a_host_can_have_its_own_cap_or_none():
    actions = [deploy(f"{host}{i}", host) for host in "abc" for i in range(3)]
    sent = await first_pass(actions, hosts={"b": 2, "c": None})
    assert sent == ["a0", "b0", "b1", "c0", "c1", "c2"]


@pytest.mark.rule(8)
async def test_a_cluster_can_have_its_own_cap_or_none():
    actions = [deploy(f"{name}{i}", f"{name}{i}", cluster=name) for name in "abc" for i in range(3)]
    sent = await first_pass(actions, per_cluster=1, clusters={"b": 2, "c": None})
    assert sent == ["a0", "b0", "b1", "c0", "c1", "c2"]


@pytest.mark.rule(8)
@pytest.mark.parametrize(("cap", "held"), [("migrations_in", "in2"), ("migrations_out", "out2")])
async def test_migrations_in_and_out_can_have_a_lower_cap(cap, held):
    actions = [
        migrate("in1", "a", "hub"),
        migrate("in2", "b", "hub"),
        migrate("out1", "hub", "c"),
        migrate("out2", "hub", "d"),
        deploy("new", "hub"),
    ]
    expected = [vm for vm in vms(actions) if vm != held]
    assert await first_pass(actions, per_host=10, **{cap: 1}) == expected


@pytest.mark.rule(8)
async def test_a_cap_lowered_at_a_restart_holds_back_new_actions_until_it_is_met():
    driver, store = FakeDriver(None), MemoryStore()
    async with executor_on(driver, store, per_host=2) as executor:
        await executor.submit(deploys(a="h1", b="h1", c="h1"))
        await settle()
    async with executor_on(driver, store, per_host=1) as executor:
        driver.finish("a")
        await executor.wait_for("a")
        await settle()
        assert vms(driver.sent) == ["a", "b"]
        driver.finish("b")
        await executor.wait_for("b")
        await settle()
        assert vms(driver.sent) == ["a", "b", "c"]


@pytest.mark.rule(8)
@pytest.mark.case("R3")
async def test_a_restart_during_a_move_never_lets_a_second_into_the_same_host():
    driver, store = FakeDriver(10), MemoryStore()
    limits = {"per_host": None, "per_cluster": None, "migrations_in": 1}
    async with executor_on(driver, store, **limits) as executor:
        await executor.submit(Plan([migrate(f"vm{i}", f"h{i}", "h4") for i in (1, 2, 3)]))
        await asyncio.sleep(4)
        assert vms(driver.sent) == ["vm1"]
    async with executor_on(driver, store, **limits) as executor:
        await executor.idle()
        records = (await executor.history())[::-1]
    assert vms(driver.sent) == ["vm1", "vm2", "vm3"]
    assert [(r.sent_at, r.changed_at) for r in records] == [(0, 10), (10, 20), (20, 30)]
    assert {record.state for record in records} == {"done"}


@pytest.mark.rule(9)
async def test_a_completion_or_a_failure_dispatches_without_waiting_for_the_timer():
    async with executor_on(FakeDriver(2, failing={"b": "no image"}), tick=15) as executor:
        records = await executor.wait(await executor.submit(deploys(a="h1", b="h1", c="h1")))
    assert [record.sent_at for record in records] == [0, 2, 4]


@pytest.mark.rule(9)
async def test_a_report_dispatches_at_once():
    driver = Accepting()
    async with executor_on(driver, tick=None) as executor:
        a, _ = (await executor.submit(deploys(a="h1", b="h1"))).accepted
        await executor.report(a.id, Outcome.DONE)
        await settle()
        assert vms(driver.sent) == ["a", "b"]


def crossfire():
    """h1 and h2 are never free together: h1 frees at 10, 20, ... and h2 at 5, 15, ..."""
    streams = [deploy(f"{host}-{i}", host) for i in range(20) for host in ("h1", "h2")]
    plan = Plan([*streams[:2], migrate("m", "h1", "h2"), *streams[2:]])
    return FakeDriver(10, slow={"h2-0": 5}), plan


@pytest.mark.rule(10)
async def test_a_migration_past_its_patience_keeps_the_first_slot_to_come_free():
    driver, plan = crossfire()
    async with executor_on(driver, patience=58) as executor:
        records = await executor.wait(await executor.submit(plan))
    starts = {record.action.vm: record.sent_at for record in records}
    assert (starts["h1-5"], starts["h2-6"]) == (50, 55), "it keeps nothing before its time"
    assert (starts["m"], starts["h1-6"], starts["h2-7"]) == (65, 75, 75)


@pytest.mark.rule(10)
async def test_a_kept_slot_is_still_kept_after_a_restart():
    (driver, plan), store = crossfire(), MemoryStore()
    async with executor_on(driver, store, patience=58) as executor:
        await executor.submit(plan)
        await asyncio.sleep(62)
    async with executor_on(driver, store, patience=58) as executor:
        await executor.idle()
        assert (await executor.history(vm="m"))[0].sent_at == 65


@pytest.mark.rule(10)
async def test_of_two_migrations_of_one_age_only_one_keeps_a_host_even_after_a_restart():
    driver, store = FakeDriver(None, slow={"instant": 0}), MemoryStore()
    actions = [
        *deploys(a="h1", b="h2", c="h3", instant="h4").actions,
        migrate("ready-second", "h1", "h2", after=["instant"]),
        migrate("ready-first", "h1", "h3"),
        deploy("d", "h2"),
    ]
    async with executor_on(driver, store, patience=0) as executor:
        await executor.submit(Plan(actions))
        await finish(driver, "a")
    async with executor_on(driver, store, patience=0) as executor:
        await finish(driver, "b")
        await executor.tick()
        await settle()
    assert sorted(driver.running) == ["c", "d"]


@pytest.mark.rule(10)
async def test_cancelling_a_migration_gives_up_the_slot_that_it_kept():
    driver, plan = crossfire()
    async with executor_on(driver, patience=58) as executor:
        migration = (await executor.submit(plan)).accepted[2]
        await asyncio.sleep(62)
        assert "h1-6" not in driver.running
        await executor.cancel(migration.id)
        await settle()
        assert "h1-6" in driver.running


@pytest.mark.rule(10)
async def test_a_paused_clusters_migration_keeps_no_slot_from_another_cluster():
    driver = FakeDriver(None)
    actions = [*deploys(a="h1", b="h2").actions, migrate("m", "h1", "h2", cluster="east")]
    async with executor_on(driver, patience=0) as executor:
        await executor.submit(Plan([*actions, deploy("c", "h1")]))
        await finish(driver, "a")
        assert vms(driver.sent) == ["a", "b"]
        await executor.pause("east")
        await settle()
        assert vms(driver.sent) == ["a", "b", "c"]


@pytest.mark.rule(10)
async def test_migrations_in_a_ring_do_not_deadlock_on_kept_slots():
    driver = FakeDriver(1, slow={"h0": 3, "h1": 5, "h2": 7})
    ring = [migrate(f"m{i}", f"h{i}", f"h{(i + 1) % 3}") for i in range(3)]
    async with executor_on(driver, patience=0) as executor:
        await executor.submit(deploys(h0="h0", h1="h1", h2="h2"))
        records = await executor.wait(await executor.submit(Plan(ring)))
    assert [record.sent_at for record in records] == [5, 7, 8]


@pytest.mark.rule(11)
@pytest.mark.parametrize("reference", ["old", "departure"])
async def test_an_arrival_waits_for_the_departure_that_it_names(reference):
    plan = Plan(
        [deploy("new", "h1", after=[reference]), migrate("old", "h1", "h2", name="departure")]
    )
    async with executor_on(FakeDriver(5), per_host=None) as executor:
        new, old = await executor.wait(await executor.submit(plan))
    assert (old.sent_at, new.sent_at) == (0, 5)
    assert new.action.after == (old.action.id,)


@pytest.mark.rule(11)
async def test_an_action_waits_for_all_that_it_follows_in_earlier_plans_over_a_restart():
    driver, store = FakeDriver(slow={"b": 5, "c": 9}), MemoryStore()
    async with executor_on(driver, store) as executor:
        earlier = (await executor.submit(deploys(a="h1", b="h2", c="h3"))).accepted
        await settle()
        await executor.submit(Plan([deploy("d", "h4", after=[action.id for action in earlier])]))
    async with executor_on(driver, store) as executor:
        await executor.idle()
        assert (await executor.history(vm="d"))[0].sent_at == pytest.approx(9, abs=0.01)


@pytest.mark.rule(11)
def test_a_cycle_is_refused_and_named():
    with pytest.raises(InputError, match=r"cycle: actions\[1\].*b.* after actions\[2\].*c"):
        Plan([deploy("a", "h1"), deploy("b", "h1", after=["c"]), deploy("c", "h1", after=["b"])])


@pytest.mark.rule(11)
@pytest.mark.parametrize("ending", ["error", "timeout"])
async def test_an_action_that_does_not_succeed_cancels_its_dependants_and_theirs(ending):
    driver = FakeDriver(1, slow={"a": 1 if ending == "error" else None}, failing={"a": "no image"})
    actions = [
        deploy("a", "h1"),
        deploy("other", "h2"),
        deploy("b", "h3", after=["a", "other"]),
        deploy("c", "h4", after=["b"]),
        Action.poweroff("c", host="h4"),
    ]
    async with executor_on(driver) as executor:
        records = await executor.wait(await executor.submit(Plan(actions)))
    assert [record.state for record in records] == [ending, "done", *["cancelled"] * 3]
    assert f"deploy a on h1, which ended in {ending}" in records[2].detail
    assert vms(driver.sent) == ["a", "other"]


@pytest.mark.rule(11)
async def test_a_failure_runs_down_a_very_long_line_of_dependants():
    line = [deploy(f"vm{i}", "h1", after=[f"vm{i - 1}"] if i else []) for i in range(3000)]
    async with executor_on(FakeDriver(failing={"vm0": "no image"})) as executor:
        records = await executor.wait(await executor.submit(Plan(line)))
    assert [record.state for record in records] == ["error"] + ["cancelled"] * 2999
    assert now() == 0


@pytest.mark.rule(11)
async def test_an_action_that_follows_a_failed_or_refused_one_is_refused():
    driver = FakeDriver(slow={"busy": None}, failing={"bad": "no image"})
    async with executor_on(driver) as executor:
        bad, _ = (await executor.submit(deploys(bad="h1", busy="h2"))).accepted
        await settle()
        later = [deploy("a", "h3", after=[bad.id]), deploy("b", "h4", after=["busy"])]
        receipt = await executor.submit(Plan([*later, deploy("busy", "h5")]))
    assert [r.reason for r in receipt.refused] == [Reason.DEPENDENCY] * 2 + [Reason.VM_BUSY]


@pytest.mark.rule(11)
async def test_an_action_that_follows_a_forgotten_one_is_refused_and_not_guessed_at():
    async with executor_on(FakeDriver(failing={"bad": "no image"}), history=1) as executor:
        bad, _ = await executor.wait(await executor.submit(deploys(bad="h1", good="h1")))
        receipt = await executor.submit(Plan([deploy("a", "h1", after=[bad.action.id])]))
        assert "too long ago" in receipt.refused[0].message
        assert await endings(executor) == {"good": "done"}
