"""What the fault simulation has found, each case at its smallest."""

import asyncio
import contextlib

import pytest

from tests.runtime.small_cloud import cloud, host, now, settle, vm, where
from vmplan import (
    VM,
    Action,
    Application,
    DatabaseInUse,
    Host,
    InputError,
    Limits,
    Outcome,
    Plan,
    Queue,
    StoreError,
)
from vmplan.planners.planner import Planner
from vmplan.stores.lease import Lease
from vmplan.testing import FakeDriver, MemoryStore


class UnsureStore(MemoryStore):
    """Once `deposed` it refuses commits. With `breaks`, the next one lands but seems to fail."""

    deposed = breaks = False

    def __init__(self):
        super().__init__()
        self.lease = Lease(10, now)

    async def commit(self, changes, at):
        if self.deposed:
            raise DatabaseInUse("another process has taken it over")
        await super().commit(changes, at)
        if self.breaks:
            self.breaks = False
            raise StoreError("the connection broke")


@pytest.mark.rule(17)
async def test_a_deposed_owner_acknowledges_nothing_even_if_it_sees_nothing_to_change():
    async with cloud(FakeDriver(), {"h1": 8}, store=(store := UnsureStore()), tick=None) as c:
        await settle()
        store.lease.end()
        store.deposed = True
        with pytest.raises(DatabaseInUse):
            await c.release(["requested-from-the-new-owner"])


@pytest.mark.parametrize("name", ["h1", "added-by-the-new-owner"])
async def test_a_deposed_owner_ends_no_wait_with_what_it_last_knew(name):
    async with cloud(FakeDriver(), {"h1": 8}, store=(store := UnsureStore()), tick=None) as c:
        await settle()
        store.lease.end()
        store.deposed = True
        with pytest.raises(DatabaseInUse):
            await c.wait_drained(name)


async def test_a_cluster_is_rebalanced_although_a_followers_leader_is_gone():
    running = {"h1": [vm("follower", beside=["gone"]), vm("a", 3), vm("b", 3)]}
    async with cloud(FakeDriver(), {"h1": 8, "h2": 8}, running=running) as c:
        assert (await c.rebalance()).receipt.accepted


@pytest.mark.parametrize("breaks", [False, True])
async def test_an_open_apply_is_cancelled_when_its_host_is_fenced(breaks):
    effects = []

    class Hanging(FakeDriver):
        async def apply(self, action):
            await asyncio.sleep(20 if action.host == "h1" else 0)
            effects.append(action.host)
            return Outcome.DONE

    async with cloud(Hanging(), {"h1": 8}, store=(store := UnsureStore())) as c:
        await c.request([vm("a")])
        await c.add_hosts([host("h2", 2)])
        await settle()
        store.breaks = breaks
        with pytest.raises(StoreError) if breaks else contextlib.nullcontext():
            await c.fence("h1")
        await asyncio.sleep(60)
    assert effects == ["h2"]


async def test_an_old_look_does_not_lose_a_vm_whose_next_action_was_called_off():
    async with cloud(FakeDriver(), {"h1": 8, "h2": 2}) as c:
        await c.pause()
        await c.request([vm("a", 2)])
        await asyncio.sleep(10)
        await c.resume()  # The look is taken now, and shows no VM.
        await c.idle()
        await c.pause()
        receipt = await c.submit(Plan([Action.poweroff("a", host="h1")]))
        await c.cancel(receipt.accepted[0].id)
        await c.sync([host("h1", 8), host("h2", 2)], running={"h1": []}, age=5)
        assert where(c, "a") == ("running", "h1")


async def test_a_fenced_host_stays_fenced_until_a_migration_into_it_has_a_result():
    driver = FakeDriver(slow={"a": None})
    async with cloud(driver, {"h1": 8, "h2": 8}, running={"h1": [vm("a")]}) as c:
        await c.submit(Plan([Action.migrate("a", source="h1", host="h2")]))
        await c.fence("h2")
        with pytest.raises(InputError, match="must wait for the result of #1 migrate a"):
            await c.undrain("h2")
        driver.slow.clear()
        driver.finish("a")  # It had arrived, and went down with its host.
        await c.idle()
        await c.undrain("h2")
        assert where(c, "a") == ("running", "h1")


async def test_a_victim_whose_poweroff_ends_after_its_deadline_is_not_left_off():
    queues = [Queue("prod", guarantee={"memory": 8}, preempt=True, preempt_after=1), Queue("batch")]
    driver = FakeDriver(slow={"victim": 20})
    async with cloud(
        driver, {"h1": 8}, queues=queues, limits=Limits(timeout=10, max_duration=10)
    ) as c:
        for queue in "prod", "batch":
            await c.add_application(Application(queue, queue=queue))
        await c.adopt([vm("victim", 8, application="batch")], host="h1")
        await c.request([vm("urgent", 8, application="prod")])
        await asyncio.sleep(15)
        assert where(c, "victim") == ("unknown", "h1")
        await c.release(["urgent"])
        await asyncio.sleep(100)
        assert where(c, "victim") == ("running", "h1")


async def test_a_fault_in_a_planner_is_shown_and_stops_no_action(monkeypatch, caplog):
    def broken(self, snapshot, now):
        yield 1 / 0

    async with cloud(FakeDriver(5), {"h1": 8}) as c:
        await c.request([vm("a"), vm("b")])
        await settle()
        with monkeypatch.context() as patch:
            patch.setattr(Planner, "decide", broken)
            await c.request([vm("c")])
            assert (await c.wait_for("b")).state == "running"
            assert "ZeroDivisionError" in c.status().alerts["scheduler"]
        assert (await c.wait_for("c")).state == "running"
        assert c.status().alerts == {}
    assert caplog.text.count("a planner has failed") == 1
    caplog.clear()


async def test_an_old_look_loses_no_vm_whose_deploy_has_dropped_out_of_memory():
    async with cloud(FakeDriver(), {"h1": 8}, limits=Limits(history=2)) as c:
        await asyncio.sleep(10)
        await c.pause()
        await c.request([vm(name) for name in "abcd"])
        await asyncio.sleep(10)
        await c.resume()  # The look is taken now, and shows no VM.
        await c.idle()
        await c.sync([host("h1")], running={"h1": []}, age=5)
        assert c.vms() == list("abcd")
        await asyncio.sleep(10)
        await c.sync([host("h1")], running={"h1": []}, age=5)
        assert c.vms() == []


async def test_cycles_end_when_two_reservations_of_one_host_pass_the_bound_together(monkeypatch):
    def sized(name, cpu, memory, **options):
        return VM(name, {"cpu": cpu, "memory": memory}, **options)

    def decide(planner, snapshot, at):
        cycles.append(at)
        return real(planner, snapshot, at) if len(cycles) < 100 else iter(())

    cycles, real = [], Planner.decide
    monkeypatch.setattr(Planner, "decide", decide)
    async with cloud(FakeDriver()) as c:
        await c.add_hosts(Host(name, {"cpu": 8, "memory": 8}) for name in ("h1", "h2"))
        await c.adopt([sized("stays", 7, 3), sized("leaves", 1, 5)], host="h1")
        await c.adopt([sized("other", 8, 4)], host="h2")
        await c.request([sized("a", 8, 4, pin="h1"), sized("b", 1, 3, pin="h1")])
        await c.request([sized("c", 1, 8, pin="h2")])
        await asyncio.sleep(5)
        await c.release(["leaves"])
        await asyncio.sleep(5)
        assert len(cycles) < 100
        held = [(c.vm(r.vm), c.host(r.host).free) for r in c.status().reservations]
        assert sum(min(vm.resources["memory"], free["memory"]) for vm, free in held) <= 8


@pytest.mark.parametrize("removed", [False, True])
async def test_a_terminate_that_a_fence_has_ended_cannot_take_effect_later(removed):
    class Late(FakeDriver):
        async def apply(self, action):
            await asyncio.sleep(5)
            return await super().apply(action)

    async with cloud(driver := Late(), {"h1": 8}, running={"h1": [vm("a")]}) as c:
        await c.release(["a"])
        await settle()
        await (c.decommission("h1", fenced=True) if removed else c.fence("h1"))
        await asyncio.sleep(10)
        assert (driver.sent, c.vms()) == ([], [])
