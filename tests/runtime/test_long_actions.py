"""The timeout measures silence, and a long action can be watched and aborted."""

import asyncio

import pytest

from tests.runtime.executor_rig import Scripted, deploys, executor_on, hang, now, settle, vms
from tests.runtime.small_cloud import FailingStore, cloud, sent, until, vm, where
from vmplan import ActionFailed, InputError, Limits, Outcome
from vmplan.testing import FakeDriver, MemoryStore


@pytest.mark.rule(13)
@pytest.mark.parametrize("applies", [Outcome.RUNNING, hang])
async def test_an_action_that_probes_find_running_keeps_its_slot_until_max_duration(applies):
    driver = Scripted(applies)
    async with executor_on(driver, timeout=100, max_duration=450, tick=10) as executor:
        await executor.submit(deploys(a="h1", b="h1"))
        await asyncio.sleep(99)
        assert executor.status().overdue == []
        await asyncio.sleep(350)
        assert (vms(driver.sent), vms(executor.status().overdue)) == (["a"], ["a"])
        assert executor.explain("a").causes[0] == "it is overdue: its timeout is 100s"
        record = (await executor.wait_for("a")).actions[0]
    assert (record.state, record.changed_at) == ("timeout", 450)
    assert record.detail == "it was still running at its max_duration"


@pytest.mark.rule(13)
async def test_silence_counts_from_the_last_probe_that_found_it_running():
    driver = Scripted()
    async with executor_on(driver, timeout=100) as executor:
        await executor.submit(deploys(a="h1"))
        await asyncio.sleep(150.5)
        driver.probes = OSError("no route")
        await executor.wait_for("a")
        assert now() == 250


@pytest.mark.rule(13)
@pytest.mark.parametrize(("word", "state"), [("running", "applying"), ("unknown", "timeout")])
async def test_an_action_is_asked_before_it_times_out_however_rare_the_ticks(word, state):
    async with executor_on(Scripted(hang, Outcome(word)), tick=None) as executor:
        await executor.submit(deploys(a="h1"))
        await asyncio.sleep(1000)
        await executor.tick()
        await settle()
        assert executor.explain("a").actions[0].state == state


@pytest.mark.parametrize("word", [Outcome.DONE, Outcome.ABSENT, ActionFailed("half made")])
async def test_while_apply_is_open_a_probe_settles_nothing(word):
    async def slowly(action):
        await asyncio.sleep(299)
        return Outcome.DONE

    async with executor_on(driver := Scripted(slowly, word)) as executor:
        (record,) = await executor.wait(await executor.submit(deploys(a="h1")))
    assert driver.probed
    assert (record.state, record.changed_at, record.sends) == ("done", 299, 1)


async def test_a_progress_that_hangs_does_not_hide_that_a_probe_found_the_action_running():
    class Hanging(FakeDriver):
        async def progress(self, action):
            await asyncio.Event().wait()

    # A commit takes time, so the last probe begins after the tick that has called for it.
    store, limits = FailingStore(), Limits(timeout=20, probe_timeout=30)
    store.lag = 0.05
    async with cloud(Hanging(None), {"h1": 8}, store=store, limits=limits, tick=30.01) as c:
        await c.request([vm("a")])
        await until(62)
        assert vms(c.status().overdue) == ["a"]


async def test_progress_comes_from_the_driver_or_a_report_and_a_fault_in_it_does_no_harm():
    class Telling(Scripted):
        async def progress(self, action):
            return f"{now():.0f}% token=abc" if action.vm == "a" else 1 / 0

    async with executor_on(Telling(hang), timeout=8) as executor:
        _, b = (await executor.submit(deploys(a="h1", b="h2"))).accepted
        await executor.report(b.id, Outcome.RUNNING, "half way")
        await asyncio.sleep(22)
        assert executor.explain("a").causes[0].startswith("20% token=")
        assert "abc" not in str(executor.explain("a"))
        assert executor.explain("b").causes[0] == "half way"


async def test_releasing_a_vm_that_is_starting_aborts_its_deploy_and_blames_nobody():
    driver = FakeDriver(None, can_abort=True)
    async with cloud(driver, {"h1": 8}) as c:
        for name in "abcd":
            await c.request([vm(name)])
            await settle()
            await c.release([name])
            await settle()
        assert (vms(driver.aborted), c.vms()) == (list("abcd"), [])
        assert {record.detail for record in await c.history()} == {"aborted: it was stopped"}
        assert (c.status().recent_failures, c._writer.state.inventory.failing) == ([], set())


async def test_a_deploy_that_ends_in_spite_of_its_abort_is_terminated():
    class TooLate(FakeDriver):
        async def abort(self, action):
            self.aborted.append(action)

    async with cloud(driver := TooLate(30), {"h1": 8}) as c:
        await c.request([vm("a")])
        await settle()
        await c.release(["a"])
        await c.idle()
    assert (sent(driver), len(driver.aborted)) == (["deploy a h1", "terminate a h1"], 1)


async def test_an_operators_abort_leaves_the_vm_to_be_tried_again_after_a_pause():
    async with cloud(FakeDriver(30, can_abort=True), {"h1": 8}) as c:
        await c.request([vm("a")])
        await settle()
        assert await c.abort(1)
        await until(59)
        assert where(c, "a") == ("waiting", None)
        await until(91)
        assert (where(c, "a"), await c.abort(1)) == (("running", "h1"), False)


class Deaf(Scripted):
    """Its abort fails until it `hears`."""

    hears = False

    def __init__(self, **script):
        super().__init__(**script)
        self.asked_at = []

    async def abort(self, action):
        self.asked_at.append(round(now()))
        if not self.hears:
            raise OSError("no route")
        self.probes = Outcome.FAILED


async def test_an_abort_is_repeated_until_the_driver_takes_it_and_outlasts_a_restart():
    store = MemoryStore()
    async with executor_on(driver := Deaf(), store) as executor:
        await executor.submit(deploys(a="h1"))
        await executor.abort(1)
        await asyncio.sleep(10)
        assert executor.explain("a").causes[:2] == [
            "an attempt to abort it has failed: abort raised OSError: no route",
            "its driver is asked to abort it",
        ]
    assert driver.asked_at == [0, 1, 3, 7]
    driver.hears = True
    async with executor_on(driver, store) as executor:
        last = (await executor.wait_for("a")).last
    assert (last.state, last.detail, driver.asked_at[4:]) == ("error", "aborted", [10])


async def test_an_aborted_action_that_never_took_effect_is_not_sent_again():
    async with executor_on(driver := Deaf(probes=Outcome.ABSENT)) as executor:
        receipt = await executor.submit(deploys(a="h1"))
        await executor.abort(1)
        (record,) = await executor.wait(receipt)
    assert (record.state, len(driver.sent)) == ("cancelled", 1)


async def test_without_an_abort_in_the_driver_only_unsent_actions_can_be_aborted():
    async with executor_on(FakeDriver(None)) as executor:
        await executor.submit(deploys(a="h1", b="h1"))
        with pytest.raises(InputError, match="#1 deploy a on h1 cannot be aborted: the driver has"):
            await executor.abort(1)
        with pytest.raises(InputError, match="there is no action #3"):
            await executor.abort(3)
        assert await executor.abort(2)
        assert executor.explain("b").last.state == "cancelled"


@pytest.mark.rule(13)
async def test_a_restart_forgets_little_of_what_probes_have_found():
    store = MemoryStore()
    async with executor_on(Scripted(), store, timeout=100) as executor:
        await executor.submit(deploys(a="h1"))
        await asyncio.sleep(98)
    async with executor_on(Scripted(probes=Outcome.UNKNOWN), store, timeout=100) as executor:
        await executor.wait_for("a")
        assert 187 <= now() <= 198
