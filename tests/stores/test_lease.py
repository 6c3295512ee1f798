"""What an owner and a standby do about a lease, to the second, on the virtual clock."""

import asyncio

import pytest

from vmplan import Action, DatabaseInUse, Executor, Outcome, Plan
from vmplan.simulation.clock import now
from vmplan.stores.lease import Lease
from vmplan.stores.memory import MemoryStore
from vmplan.stores.postgres import PostgresStore
from vmplan.testing import FakeDriver


class LeasedStore(MemoryStore):
    """Nothing renews its lease but the test."""

    async def acquire(self, at):
        self.lease = Lease(10, now)
        self.lease.extend(now())
        return await super().acquire(at)


class SlowToStart:
    """An action takes effect five seconds into its `apply`."""

    def __init__(self):
        self.effects = []

    async def apply(self, action):
        await asyncio.sleep(5)
        self.effects.append((action.vm, now()))
        return Outcome.DONE

    async def probe(self, action):
        return Outcome.DONE if action.vm in dict(self.effects) else Outcome.ABSENT


def deploy(vm):
    return Plan([Action.deploy(vm, host=vm)])


@pytest.mark.parametrize("tick", [1, None])
async def test_sending_stops_before_the_lease_ends_and_goes_on_when_it_is_renewed(tick):
    driver, store = FakeDriver(), LeasedStore()
    async with Executor.open(store, driver, tick=tick, clock=now) as executor:
        await asyncio.sleep(8.9)
        await executor.submit(deploy("early"))
        await asyncio.sleep(0.2)
        await executor.submit(deploy("late"))
        await asyncio.sleep(60)
        assert [action.vm for action in driver.sent] == ["early"]
        store.lease.extend(now())
        await executor.idle()
    assert [action.vm for action in driver.sent] == ["early", "late"]


async def test_a_renewal_that_was_slow_to_be_answered_counts_from_when_it_was_asked():
    lease = Lease(10, now)
    lease.extend(0)
    await asyncio.sleep(8.5)
    lease.extend(1)
    await asyncio.sleep(1.4)
    assert lease.held
    await asyncio.sleep(0.2)
    assert not lease.held


async def test_a_lease_that_ran_out_is_not_regained_for_just_a_moment():
    lease = Lease(10, now)
    lease.extend(0)
    await asyncio.sleep(100)
    for asked_at, held in (90, False), (92, False), (96, True):
        lease.extend(asked_at)
        assert lease.held == held


async def test_a_slow_renewal_is_followed_by_the_next_at_once(monkeypatch):
    store, lapses, delays = PostgresStore("postgresql:///unused", None, 10), [], [3.9, 3.9]
    store.lease = Lease(10, now)
    store.lease.on_lapse = lambda: lapses.append(now())

    async def select(*arguments, timeout):
        await asyncio.sleep(delays.pop(0) if delays else 0)
        return [(now(),)]

    monkeypatch.setattr(store._renewing, "select", select)
    store.lease.extend(0)
    renewer = asyncio.create_task(store._keep_renewing())
    await asyncio.sleep(60)
    renewer.cancel()
    assert (lapses, store.lease.held) == ([], True)


async def test_an_open_apply_is_cancelled_before_the_lease_ends_and_sent_again_after(caplog):
    driver, store = SlowToStart(), LeasedStore()
    async with Executor.open(store, driver, clock=now) as executor:
        await asyncio.sleep(4.5)
        await executor.submit(deploy("a"))
        await asyncio.sleep(55.5)
        assert "the lease ran out" in caplog.text
        assert "#1 deploy a on a: its apply is cancelled" in caplog.text
        store.lease.extend(now())
        await executor.idle()
    assert driver.effects == [("a", 65)]


async def test_a_lapse_between_a_commit_and_its_calls_loses_no_action():
    driver, store = FakeDriver(), LeasedStore()
    commit = store.commit

    async def commit_and_lapse(changes, at):
        store.commit = commit
        await commit(changes, at)
        asyncio.get_running_loop().call_soon(store.lease._lapse)

    async with Executor.open(store, driver, tick=None, clock=now) as executor:
        store.commit = commit_and_lapse
        await executor.submit(deploy("a"))
        await asyncio.sleep(1)
        assert not driver.sent
        store.lease.extend(now())
        await executor.idle()
    assert len(driver.sent) == 1


@pytest.mark.parametrize("ends", [0.01, 3.33, 10, 60.21])
async def test_a_standby_dispatches_within_half_a_second_of_the_leases_end(ends):
    class Refusing(MemoryStore):
        ends = 0

        async def acquire(self, at):
            if at < self.ends:
                raise DatabaseInUse("in use")
            return await super().acquire(at)

    store = Refusing()
    async with Executor.open(store, SlowToStart(), clock=now) as executor:
        await executor.submit(deploy("a"))
    store.ends = ends
    async with Executor.open(store, FakeDriver(), standby=True, tick=None, clock=now) as executor:
        await executor.idle()
        (record,) = await executor.history()
    assert record.sends == 2
    assert ends <= record.sent_at <= ends + 0.5


@pytest.mark.rule(17)
async def test_the_driver_is_handed_the_epoch_of_whoever_calls_it():
    store, calls = MemoryStore(), []

    class Driver:
        async def apply(self, action):
            calls.append(("apply", action.epoch))
            return Outcome.RUNNING if action.epoch == 1 else Outcome.DONE

        async def probe(self, action):
            calls.append(("probe", action.epoch))
            return Outcome.ABSENT

    async with Executor.open(store, Driver(), tick=None) as executor:
        await executor.submit(plan := deploy("a"))
    async with Executor.open(store, Driver(), tick=None) as executor:
        await executor.idle()
    assert calls == [("apply", 1), ("probe", 2), ("apply", 2)]
    assert plan.actions[0].epoch == 0
