"""Rules 13 to 15: deadlines, drivers' faults and reports."""

import asyncio

import pytest

from tests.runtime.executor_rig import (
    Accepting,
    Disk,
    Scripted,
    action_state,
    deploy,
    deploys,
    endings,
    executor_on,
    finish,
    hang,
    migrate,
    settle,
    vms,
)
from vmplan import ActionFailed, Outcome, Plan, Reason
from vmplan.testing import FakeDriver, MemoryStore


@pytest.mark.rule(13)
async def test_a_silent_action_times_out_after_300_seconds_and_gives_back_its_slots():
    async def answer(action):
        return Outcome.RUNNING if action.vm == "a" else Outcome.DONE

    driver = Scripted(answer, Outcome.UNKNOWN)
    plan = Plan([migrate("a", "h1", "h2"), migrate("b", "h1", "h2")])
    async with executor_on(driver, per_cluster=1, migrations_in=1, migrations_out=1) as executor:
        a, b = await executor.wait(await executor.submit(plan))
    assert (a.state, a.changed_at) == ("timeout", 300)
    assert (b.state, b.sent_at) == ("done", 300)


@pytest.mark.rule(13)
async def test_each_operation_can_have_its_own_timeout_counted_from_the_send():
    plan = Plan([deploy("a", "h1"), migrate("b", "h1", "h2")])
    async with executor_on(Accepting(), timeout=10, timeouts={"migrate": 50}) as executor:
        records = await executor.wait(await executor.submit(plan))
    assert [record.changed_at for record in records] == [10, 60]


@pytest.mark.rule(13)
async def test_a_running_report_restarts_the_deadline_even_past_max_duration():
    driver = Scripted(probes=Outcome.RUNNING)
    async with executor_on(driver, timeout=10, max_duration=5) as executor:
        receipt = await executor.submit(deploys(reported="h1", probed="h2"))
        await asyncio.sleep(7)
        assert await executor.report(receipt.accepted[0].id, Outcome.RUNNING)
        records = await executor.wait(receipt)
    assert "probed" in vms(driver.probed)
    assert [(r.state, r.changed_at) for r in records] == [("timeout", 17), ("timeout", 10)]


@pytest.mark.rule(13)
async def test_a_timeout_aborts_nothing_and_the_drivers_late_result_settles_it():
    async def slowly(action):
        await asyncio.sleep(20)
        return Outcome.DONE

    async with executor_on(Scripted(slowly, Outcome.UNKNOWN), timeout=10) as executor:
        await executor.submit(deploys(a="h1"))
        assert action_state(await executor.wait_for("a")) == "unknown"
        await asyncio.sleep(11)
        history = await executor.history()
    assert [(r.state, r.changed_at) for r in history] == [("done", 20), ("timeout", 10)]


@pytest.mark.rule(13)
@pytest.mark.parametrize("by", ["report", "probe"])
@pytest.mark.parametrize(
    ("word", "ending"),
    [(Outcome.DONE, "done"), (Outcome.FAILED, "error"), (Outcome.ABSENT, "error")],
)
async def test_a_vm_gets_no_other_action_until_its_unknown_outcome_is_settled(by, word, ending):
    driver, store = Scripted(probes=Outcome.UNKNOWN), MemoryStore()
    async with executor_on(driver, store, timeout=10, history=1) as executor:
        a, _ = await executor.wait(await executor.submit(deploys(a="h1", pushes_a_out="h1")))
    async with executor_on(driver, store) as executor:
        assert not await executor.report(a.action.id, Outcome.RUNNING)
        (refusal,) = (await executor.submit(deploys(a="h2"))).refused
        assert refusal.reason is Reason.OUTCOME_UNKNOWN
        if by == "report":
            assert await executor.report(a.action.id, word)
        else:
            driver.probes = word
            await asyncio.sleep(5)
        assert (await endings(executor))["a"] == ending
        assert vms(driver.sent).count("a") == 1
        assert (await executor.submit(deploys(a="h2"))).accepted


@pytest.mark.rule(13)
async def test_absent_counts_for_nothing_while_apply_has_not_returned():
    driver = Scripted(hang, Outcome.ABSENT)
    async with executor_on(driver, timeout=10) as executor:
        (a,) = (await executor.submit(deploys(a="h1"))).accepted
        assert not await executor.report(a.id, Outcome.ABSENT)
        await asyncio.sleep(60)
        assert driver.probed
        assert action_state(executor.explain("a")) == "unknown"
        assert len(driver.sent) == 1


@pytest.mark.rule(13)
async def test_an_old_unknown_outcome_is_probed_about_once_a_minute():
    driver = Scripted(probes=Outcome.UNKNOWN)
    async with executor_on(driver, tick=5, timeout=10) as executor:
        await executor.submit(deploys(a="h1"))
        await asyncio.sleep(1000)
        driver.probed.clear()
        await asyncio.sleep(600)
    assert len(driver.probed) == 10


async def test_probes_keep_to_their_interval():
    driver = Scripted()
    async with executor_on(driver, probe_interval=10) as executor:
        await executor.submit(deploys(a="h1"))
        await asyncio.sleep(50)
    assert len(driver.probed) == 5


@pytest.mark.rule(14)
@pytest.mark.parametrize(
    ("applies", "detail"),
    [(ActionFailed("disk: no space"), "disk: no space"), (Outcome.FAILED, "no reason given")],
)
async def test_a_definite_failure_is_not_probed_and_frees_the_vm(applies, detail):
    driver = Scripted(applies)
    async with executor_on(driver) as executor:
        (record,) = await executor.wait(await executor.submit(deploys(a="h1")))
        assert record.state == "error"
        assert record.detail.endswith(detail)
        assert (await executor.submit(deploys(a="h2"))).accepted
        await asyncio.sleep(5)
    assert driver.probed == []


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


class Abort(BaseException):
    pass


async def cancels_its_own_task(action):
    asyncio.current_task().cancel()
    await asyncio.sleep(1)


FAULTS = [
    ConnectionResetError("reset"),
    TimeoutError(),
    Unprintable(),
    SystemExit(1),
    Abort(),
    asyncio.CancelledError(),
    ExceptionGroup("several", [ValueError(), ActionFailed("one of them")]),
    cancels_its_own_task,
    None,
    "done",
    Outcome.UNKNOWN,
]


def fault_id(fault):
    return getattr(fault, "__name__", type(fault).__name__)


@pytest.mark.rule(14)
@pytest.mark.parametrize("fault", FAULTS, ids=fault_id)
async def test_any_other_fault_of_apply_is_probed_at_once(fault):
    driver = Scripted(fault, Outcome.DONE)
    async with executor_on(driver, tick=None) as executor:
        records = await executor.wait(await executor.submit(deploys(a="h1", b="h1")))
    assert [record.state for record in records] == ["done", "done"]
    assert vms(driver.sent) == vms(driver.probed) == ["a", "b"]


@pytest.mark.rule(14)
@pytest.mark.parametrize("fault", [*FAULTS, hang], ids=fault_id)
async def test_a_faulty_probe_settles_nothing_and_is_tried_again(fault):
    driver = Scripted(probes=fault)
    async with executor_on(driver, probe_timeout=5) as executor:
        receipt = await executor.submit(deploys(a="h1", b="h1"))
        await asyncio.sleep(20)
        assert vms(driver.sent) == ["a"]
        driver.probes = Outcome.DONE
        assert [record.state for record in await executor.wait(receipt)] == ["done", "done"]


@pytest.mark.rule(14)
async def test_without_a_probe_an_unknown_outcome_holds_its_slot_until_the_deadline():
    class Unreachable:
        async def apply(self, action):
            raise ConnectionError("no route")

    async with executor_on(Unreachable(), timeout=10) as executor:
        a, b = await executor.wait(await executor.submit(deploys(a="h1", b="h1")))
    assert (a.state, a.detail) == ("timeout", "apply raised ConnectionError: no route")
    assert b.sent_at == 10


@pytest.mark.rule(14)
async def test_an_action_that_never_takes_effect_fails_after_five_sends():
    driver = Scripted(ConnectionError("no route"), Outcome.ABSENT)
    async with executor_on(driver) as executor:
        (record,) = await executor.wait(await executor.submit(deploys(a="h1")))
    assert driver.sent == [record.action] * 5
    assert record.state == "error"
    assert "5 sends" in record.detail
    assert "no route" in record.detail


@pytest.mark.rule(14)
async def test_an_absent_that_speaks_of_an_earlier_send_does_not_fail_the_last_one():
    disk, answers = Disk(), asyncio.Queue()
    driver = Scripted(probes=lambda action: answers.get())
    async with executor_on(driver, disk, tick=None) as executor:
        await executor.submit(deploys(a="h1"))
        for _ in range(4):
            await settle()
            await executor.tick()
            await settle()
            if len(driver.probed) < 4:
                answers.put_nowait(Outcome.ABSENT)
        # The fourth ABSENT comes during a tick's commit, so that tick asks about send 4 again.
        disk.seconds = 1
        slow_tick = asyncio.gather(executor.tick(), executor.pause("elsewhere"))
        await settle()
        answers.put_nowait(Outcome.ABSENT)
        await slow_tick
        await asyncio.sleep(2)
        assert (len(driver.sent), len(driver.probed)) == (5, 5)
        answers.put_nowait(Outcome.ABSENT)
        await asyncio.sleep(2)
        assert action_state(executor.explain("a")) == "applying"


@pytest.mark.rule(14)
@pytest.mark.parametrize("kind", [ActionFailed, ConnectionError])
async def test_secrets_in_a_drivers_error_reach_no_record_and_no_log(kind, caplog):
    error = kind("GET https://admin:hunter2@cloud/?token=hunter2 failed\n\x1b[2J")
    async with executor_on(Scripted(error, error), timeout=10) as executor:
        (record,) = await executor.wait(await executor.submit(deploys(a="h1")))
        seen = repr([record, executor.status(), await executor.history()]) + caplog.text
    assert "https://***@cloud/?token=*** failed" in record.detail
    assert record.detail.isprintable()
    assert "hunter2" not in seen


@pytest.mark.rule(15)
@pytest.mark.parametrize("second", list(Outcome))
async def test_a_second_report_changes_nothing_and_frees_no_second_slot(second):
    driver = Accepting()
    async with executor_on(driver) as executor:
        a, *_ = (await executor.submit(deploys(a="h1", b="h1", c="h1"))).accepted
        assert await executor.report(a.id, Outcome.DONE)
        assert not await executor.report(a.id, second, "again")
        await settle()
        assert [record.state for record in await executor.history()] == ["done"]
    assert vms(driver.sent) == ["a", "b"]


@pytest.mark.rule(15)
async def test_a_repeated_doubt_changes_nothing():
    async with executor_on(Accepting()) as executor:
        (a,) = (await executor.submit(deploys(a="h1"))).accepted
        assert await executor.report(a.id, Outcome.UNKNOWN, "the agent is silent")
        assert not await executor.report(a.id, Outcome.UNKNOWN, "the agent is silent")


@pytest.mark.rule(15)
async def test_a_late_result_does_not_free_the_slot_that_another_action_has_taken():
    driver = FakeDriver(None)
    async with executor_on(driver, timeout=10) as executor:
        await executor.submit(deploys(a="h1", b="h1", c="h1"))
        await asyncio.sleep(12)
        await finish(driver, "a")
        assert await endings(executor) == {"a": "done"}
    assert vms(driver.sent) == ["a", "b"]


@pytest.mark.rule(15)
@pytest.mark.parametrize("then", [Outcome.RUNNING, Outcome.DONE, Outcome.FAILED, None])
async def test_a_report_from_within_apply_stands_whatever_apply_then_returns(then):
    async def report_first(action):
        await executor.report(action.id, Outcome.DONE)
        return then

    driver = Scripted(report_first, Outcome.ABSENT)
    async with executor_on(driver) as executor:
        await executor.submit(deploys(a="h1", b="h1"))
        await asyncio.sleep(400)
        assert [record.state for record in await executor.history()] == ["done", "done"]
    assert vms(driver.sent) == ["a", "b"]


@pytest.mark.rule(15)
@pytest.mark.parametrize("outcome", list(Outcome))
async def test_a_report_of_an_action_that_was_never_sent_is_ignored(outcome):
    async with executor_on(Accepting()) as executor:
        _, b = (await executor.submit(deploys(a="h1", b="h1"))).accepted
        for action_id in b.id, 999, 0, -1:
            assert not await executor.report(action_id, outcome, "news")
        assert action_state(executor.explain("b")) == "ready"
