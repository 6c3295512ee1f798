"""Rules 1 to 6: how a submitted plan joins the running ones."""

import asyncio

import pytest

from tests.runtime.executor_rig import (
    Accepting,
    action_state,
    deploy,
    deploys,
    endings,
    executor_on,
    finish,
    migrate,
    plan_status,
    settle,
    vms,
)
from vmplan import Action, InputError, Outcome, Plan, Reason
from vmplan.testing import FakeDriver, MemoryStore


def moves(*names, cluster="default"):
    return Plan([migrate(vm, f"{vm}-from", f"{vm}-to") for vm in names], optimizes=cluster)


@pytest.mark.rule(1)
async def test_actions_pass_through_the_states_in_order():
    driver = FakeDriver(1, slow={"slow": None}, failing={"bad": "no image"})
    async with executor_on(driver, timeout=10) as executor:
        stream = executor.events()
        followers = [deploy("next", "h4", after=["good"]), deploy("never", "h5", after=["bad"])]
        await executor.submit(Plan([*deploys(good="h1", bad="h2", slow="h3").actions, *followers]))
        await executor.idle()
    paths = {}
    async for event in stream:
        if event.kind == "action":
            paths.setdefault(event.vm, []).append(event.state)
    assert paths == {
        "good": ["ready", "applying", "done"],
        "bad": ["ready", "applying", "error"],
        "slow": ["ready", "applying", "timeout"],
        "next": ["waiting", "ready", "applying", "done"],
        "never": ["waiting", "cancelled"],
    }


@pytest.mark.rule(2)
async def test_a_plan_that_arrives_during_a_slow_boot_starts_at_once():
    driver = FakeDriver(None)
    async with executor_on(driver, tick=None) as executor:
        first = await executor.submit(deploys(slow="h1"))
        second = await executor.submit(deploys(a="h2", b="h3"))
        await settle()
        assert vms(driver.sent) == ["slow", "a", "b"]
        assert second.plan == first.plan


@pytest.mark.rule(2)
async def test_a_plan_that_arrives_after_the_last_has_ended_is_a_new_plan():
    async with executor_on(FakeDriver()) as executor:
        first = await executor.submit(deploys(a="h1"))
        await executor.idle()
        second = await executor.submit(deploys(a="h1"))
        assert second.plan == first.plan + 1
        assert vms(second.accepted) == ["a"]


async def test_an_empty_plan_opens_nothing():
    async with executor_on(FakeDriver()) as executor:
        receipt = await executor.submit(Plan([]))
        assert (receipt.accepted, receipt.refused, receipt.plan) == ([], [], None)
        assert await executor.wait(receipt) == []
        assert executor.status().plans == []


@pytest.mark.rule(2)
@pytest.mark.case("R2")
async def test_merging_twice_into_a_running_plan_sends_each_vm_once_and_keeps_the_order():
    driver = FakeDriver(None)
    async with executor_on(driver, per_host=1, per_cluster=3) as executor:
        await executor.submit(deploys(a="h1", b="h1"))
        merged = deploys(a="h2", c="h2", d="h3", e="h4")
        first, again = await executor.submit(merged), await executor.submit(merged)
        await settle()
        assert (vms(first.accepted), vms(first.refused)) == (["c", "d", "e"], ["a"])
        assert (vms(again.accepted), vms(again.refused)) == ([], ["a", "c", "d", "e"])
        assert vms(driver.sent) == ["a", "c", "d"]
        assert "h1" in str(executor.explain("b"))
        assert "at its cap of 3" in str(executor.explain("e"))
        await finish(driver, "a")
        assert vms(driver.sent) == ["a", "c", "d", "b"]
        await finish(driver, "c")
        assert vms(driver.sent) == ["a", "c", "d", "b", "e"]


@pytest.mark.rule(3)
async def test_a_late_report_of_a_pruned_action_does_not_finish_another_vms():
    async with executor_on(Accepting()) as executor:
        _, pruned = (await executor.submit(deploys(slow="h1", a="h2"))).accepted
        await executor.report(pruned.id, Outcome.DONE)
        await executor.submit(deploys(b="h2"))
        assert not await executor.report(pruned.id, Outcome.DONE)
        assert action_state(executor.explain("b")) == "applying"


@pytest.mark.rule(3)
async def test_ids_never_repeat_across_plans_and_restarts_that_leave_no_trace():
    store, ids = MemoryStore(), []
    for _ in range(3):
        async with executor_on(FakeDriver(1, slow={"b": 0}), store, history=1) as executor:
            for plan in deploys(a="h1", b="h2"), moves("a", "b"):
                ids += [action.id for action in (await executor.submit(plan)).accepted]
                await executor.idle()
    assert ids == list(range(1, 13))


@pytest.mark.rule(4)
async def test_actions_for_one_vm_run_in_their_order_whatever_their_priority():
    driver = FakeDriver(None)
    chain = [
        deploy("a", "h1"),
        migrate("a", "h1", "h2", priority=5),
        Action.terminate("a", host="h2", priority=9),
    ]
    async with executor_on(driver, per_host=None) as executor:
        accepted = (await executor.submit(Plan(chain))).accepted
        for count in 1, 2, 3:
            await settle()
            assert driver.sent == accepted[:count]
            driver.finish("a")


@pytest.mark.rule(4)
@pytest.mark.parametrize("optimizes", [None, "default"])
@pytest.mark.parametrize("busy", ["applying", "ready", "waiting"])
async def test_a_busy_vm_is_refused_action_by_action_and_the_rest_goes_ahead(busy, optimizes):
    driver = FakeDriver(None)
    running = [
        deploy("applying", "h1"),
        deploy("ready", "h1"),
        deploy("waiting", "h2", after=["ready"]),
    ]
    later = [migrate(busy, "h3", "h4"), deploy("free", "h5"), Action.terminate(busy, host="h4")]
    async with executor_on(driver) as executor:
        await executor.submit(Plan(running))
        receipt = await executor.submit(Plan(later, optimizes=optimizes))
        await settle()
    assert [refusal.action for refusal in receipt.refused] == [later[0], later[2]]
    assert {refusal.reason for refusal in receipt.refused} == {Reason.VM_BUSY}
    assert f"is {busy} in plan 1" in str(receipt.refused[0])
    assert vms(driver.sent) == ["applying", "free"]


@pytest.mark.rule(4)
async def test_of_many_submissions_for_one_vm_at_the_same_moment_one_is_accepted():
    driver = FakeDriver(None)
    async with executor_on(driver) as executor:
        receipts = await asyncio.gather(*(executor.submit(deploys(a=f"h{i}")) for i in range(20)))
        await settle()
    assert [len(receipt.accepted) for receipt in receipts] == [1] + [0] * 19
    assert len(driver.sent) == 1


@pytest.mark.rule(5)
async def test_an_optimisation_plan_starts_by_itself_apart_from_the_placement_plan():
    driver = FakeDriver(None)
    async with executor_on(driver) as executor:
        planner = await executor.submit(deploys(a="h1"))
        optimisation = await executor.submit(moves("b"))
        await settle()
    assert optimisation.plan != planner.plan
    assert vms(driver.sent) == ["a", "b"]


@pytest.mark.rule(5)
async def test_an_optimisation_plan_is_refused_only_while_its_own_clusters_is_applying():
    driver = FakeDriver(None)
    async with executor_on(driver) as executor:
        await executor.submit(moves("a", cluster="east"))
        refused = await executor.submit(moves("b", "c", cluster="east"))
        assert [refusal.reason for refusal in refused.refused] == [Reason.PLAN_APPLYING] * 2
        assert refused.plan is None
        await executor.submit(moves("d", cluster="west"))
        await finish(driver, "a")
        await executor.submit(moves("b", cluster="east"))
        await settle()
    assert [(a.vm, a.cluster) for a in driver.sent] == [("a", "east"), ("d", "west"), ("b", "east")]


@pytest.mark.rule(5)
async def test_a_manual_clusters_plan_waits_for_approval_over_a_restart():
    driver, store = FakeDriver(), MemoryStore()
    async with executor_on(driver, store, manual=["default"]) as executor:
        receipt = await executor.submit(moves("a"))
        await executor.submit(deploys(placed="h1"))
        await asyncio.sleep(100)
    async with executor_on(driver, store, manual=["default"]) as executor:
        await asyncio.sleep(100)
        assert vms(driver.sent) == ["placed"]
        assert plan_status(executor, receipt.plan).state == "proposed"
        assert await executor.approve(receipt.plan)
        assert not await executor.approve(receipt.plan)
        await executor.idle()
    assert vms(driver.sent) == ["placed", "a"]


@pytest.mark.rule(5)
async def test_approval_does_not_lift_dependencies_and_an_approved_plan_does_not_expire():
    driver = FakeDriver(50)
    plan = Plan([deploy("a", "h1"), deploy("b", "h2", after=["a"])], optimizes="default")
    async with executor_on(driver, manual=["default"], approval_timeout=10) as executor:
        await executor.approve((await executor.submit(plan)).plan)
        await asyncio.sleep(49)
        assert vms(driver.sent) == ["a"]
        await executor.idle()
        assert await endings(executor) == {"a": "done", "b": "done"}


@pytest.mark.rule(5)
async def test_a_newer_proposal_replaces_the_older_and_takes_over_its_vms():
    driver = FakeDriver()
    async with executor_on(driver, manual=["default"]) as executor:
        old = await executor.submit(moves("a", "b"))
        new = await executor.submit(moves("b", "c"))
        assert [record.state for record in await executor.wait(old)] == ["cancelled"] * 2
        assert not await executor.approve(old.plan)
        assert await executor.approve(new.plan)
        await executor.idle()
    assert vms(driver.sent) == ["b", "c"]


@pytest.mark.rule(5)
async def test_a_submission_with_bad_input_replaces_no_proposal():
    async with executor_on(FakeDriver(), manual=["default"]) as executor:
        old = await executor.submit(moves("a"))
        with pytest.raises(InputError, match=r"actions\[0\].*#99"):
            await executor.submit(Plan([deploy("b", "h1", after=[99])], optimizes="default"))
        assert await executor.approve(old.plan)


@pytest.mark.rule(5)
async def test_an_unapproved_plan_expires_and_frees_its_vms():
    async with executor_on(FakeDriver(), manual=["default"], approval_timeout=60) as executor:
        receipt = await executor.submit(moves("a"))
        (record,) = await executor.wait(receipt)
        assert (record.state, record.changed_at) == ("cancelled", 60)
        assert "expired" in record.detail
        assert (await executor.submit(deploys(a="h1"))).accepted


@pytest.mark.rule(5)
async def test_an_approval_that_comes_too_late_is_refused_even_before_the_next_tick():
    driver = FakeDriver()
    async with executor_on(driver, tick=None, manual=["default"], approval_timeout=60) as executor:
        receipt = await executor.submit(moves("a"))
        await asyncio.sleep(61)
        assert not await executor.approve(receipt.plan)
        await settle()
    assert driver.sent == []


@pytest.mark.rule(6)
@pytest.mark.parametrize(
    ("names", "verdict"),
    [(["good"], "done"), (["slow", "good"], "timeout"), (["bad", "slow", "good"], "error")],
)
async def test_a_verdict_counts_actions_that_even_the_history_has_dropped(names, verdict):
    driver = FakeDriver(1, slow={"slow": None}, failing={"bad": "no image"})
    async with executor_on(driver, history=1, timeout=10) as executor:
        receipt = await executor.submit(deploys(**dict.fromkeys(names, "h1")))
        await executor.idle()
        assert vms(await executor.history()) == ["good"]
        plan = plan_status(executor, receipt.plan)
        assert (plan.state, sum(plan.actions.values())) == (verdict, len(names))


@pytest.mark.rule(6)
async def test_a_late_result_amends_the_verdict_however_many_plans_have_come_since():
    driver = FakeDriver(slow={"slow": None})
    async with executor_on(driver, timeout=10) as executor:
        receipt = await executor.submit(deploys(slow="h1"))
        for _ in range(150):
            await executor.idle()
            await executor.submit(deploys(a="h1"))
        await executor.idle()
        stream = executor.events()
        await finish(driver, "slow")
    verdicts = [(event.plan, event.state) async for event in stream if event.kind == "plan"]
    assert verdicts == [(receipt.plan, "done")]


@pytest.mark.rule(6)
async def test_the_history_keeps_the_newest_entries_across_restarts():
    store = MemoryStore()
    async with executor_on(FakeDriver(), store, history=3) as executor:
        await executor.wait(await executor.submit(deploys(a="h1", b="h1", c="h1", d="h1")))
        assert vms(await executor.history()) == ["d", "c", "b"]
    async with executor_on(FakeDriver(), store, history=2) as executor:
        assert vms(await executor.history()) == ["d", "c"]
        await executor.wait(await executor.submit(deploys(e="h1")))
        assert vms(await executor.history()) == ["e", "d"]


@pytest.mark.rule(6)
async def test_the_history_tells_when_and_why_and_can_be_filtered():
    async with executor_on(FakeDriver(5, failing={"b": "no image"})) as executor:
        await executor.wait(await executor.submit(deploys(a="h1", b="h1")))
        moved = await executor.submit(Plan([migrate("c", "h1", "h2")]))
        await executor.idle()
        (b,) = await executor.history(state="error")
        assert (b.submitted_at, b.sent_at, b.changed_at, b.detail) == (0, 5, 10, "no image")
        assert vms(await executor.history(vm="a")) == ["a"]
        assert vms(await executor.history(plan=moved.plan)) == ["c"]
        assert vms(await executor.history(host="h1", limit=2)) == ["c", "b"]
