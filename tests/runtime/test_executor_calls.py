"""The tasks that call the driver: how they are paced, bounded and ended."""

import asyncio

import pytest

from tests.runtime.executor_rig import Disk, Scripted, deploys, executor_on, hang, now, settle
from vmplan import ActionFailed, Outcome
from vmplan.testing import FakeDriver, MemoryStore


class Hanging(Scripted):
    def __init__(self, **script):
        super().__init__(self._hang, **script)
        self.ended_at = []

    async def _hang(self, action):
        try:
            await hang(action)
        finally:
            await asyncio.sleep(1)
            self.ended_at.append(round(now()))


@pytest.mark.rule(14)
async def test_an_outage_of_seconds_fails_nothing_in_the_queue():
    async def unavailable_at_first(action):
        if now() < 10:
            raise ConnectionError("503")
        return Outcome.DONE

    plan = deploys(**{f"vm{i}": f"h{i}" for i in range(100)})
    async with executor_on(Scripted(unavailable_at_first, Outcome.ABSENT)) as executor:
        ended = await executor.wait(await executor.submit(plan))
    assert {record.state for record in ended} == {"done"}


async def test_a_deadline_ends_the_pause_before_a_probe():
    """The pause after the fourth send lasts until 10.5, and the last call for a probe until 6."""
    sends = []

    async def raises_four_times(action):
        sends.append(now())
        if len(sends) <= 4:
            raise ConnectionError("503")
        return Outcome.DONE

    driver = Scripted(raises_four_times, Outcome.ABSENT)
    async with executor_on(driver, timeout=2.5, probe_timeout=1) as executor:
        (ended,) = await executor.wait(await executor.submit(deploys(a="h1")))
    assert (ended.state, sends) == ("done", [0, 0, 0.5, 2.5, 5])


@pytest.mark.rule(13)
@pytest.mark.parametrize(("outcome", "ended_at"), [(Outcome.FAILED, 101), (Outcome.DONE, 131)])
async def test_an_open_apply_outlives_its_timeout_but_not_its_result(outcome, ended_at, caplog):
    driver = Hanging()
    async with executor_on(driver, timeout=10) as executor:
        (action,) = (await executor.submit(deploys(a="h1"))).accepted
        await asyncio.sleep(100)
        await executor.report(action.id, outcome)
        await asyncio.sleep(100)
        assert driver.ended_at == [ended_at]
    assert [r.msg for r in caplog.records if not hasattr(r, "seq")] == []


async def test_a_driver_may_await_its_clean_up_when_the_block_is_left():
    driver = Hanging()
    async with executor_on(driver) as executor:
        await executor.submit(deploys(a="h1"))
    assert driver.ended_at == [1]


@pytest.mark.rule(15)
async def test_a_result_that_contradicts_the_one_that_stands_is_logged(caplog):
    async with executor_on(Scripted()) as executor:
        (action,) = (await executor.submit(deploys(a="h1"))).accepted
        await executor.report(action.id, Outcome.FAILED)
        await executor.report(action.id, Outcome.FAILED)
        assert [r.msg for r in caplog.records if not hasattr(r, "seq")] == []
        assert not await executor.report(action.id, Outcome.DONE)
    assert "#1 deploy a on h1 was recorded as error, but is now reported as done" in caplog.text


async def test_many_unknown_outcomes_are_probed_thirty_at_a_time_and_each_gets_its_turn():
    store, plan = MemoryStore(), deploys(**{f"vm{i}": f"h{i}" for i in range(100)})
    async with executor_on(Scripted(), store, timeout=1, max_duration=1) as executor:
        await executor.submit(plan)
        await executor.idle()
    driver = Scripted(probes=hang)
    async with executor_on(driver, store):
        await settle()
        assert len(driver.probed) == 30
        await asyncio.sleep(91)
    assert len(set(driver.probed)) == 100


@pytest.mark.rule(13)
async def test_a_slow_commit_does_not_use_up_the_time_of_what_it_sends():
    disk = Disk()
    async with executor_on(FakeDriver(0.8), disk, timeout=1, tick=0.1) as executor:
        disk.seconds = 1.2
        receipt = await executor.submit(deploys(a="h1"))
        disk.seconds = 0
        assert [record.state for record in await executor.wait(receipt)] == ["done"]


class SlowTicks(Disk):
    """The tick at one second reads the queued commands until 1.5."""

    async def commands(self):
        if 1 <= now() < 1.5:
            await asyncio.sleep(0.5)
        return await super().commands()


@pytest.mark.parametrize("disk_fills", [False, True])
@pytest.mark.parametrize("call", ["applies", "probes"])
@pytest.mark.parametrize("state", ["done", "error"])
async def test_an_action_whose_result_waits_for_its_batch_is_not_probed(state, call, disk_fills):
    disk = SlowTicks()

    async def answers_during_the_tick(action):
        await asyncio.sleep(1.25 - now())
        if disk_fills:
            asyncio.get_running_loop().call_later(1, setattr, disk, "full", False)
            disk.full = True
        if state == "error":
            raise ActionFailed("no")
        return Outcome.DONE

    driver = Scripted(**{"applies": ConnectionError("503"), call: answers_during_the_tick})
    async with executor_on(driver, disk) as executor:
        (ended,) = await executor.wait(await executor.submit(deploys(a="h1")))
        assert (ended.state, len(driver.sent)) == (state, 1)
        assert len(driver.probed) == (call == "probes")
        assert executor._engine.calls._results_queued == set()
