"""Waiting for a drain: it returns for an empty host, and never waits for what cannot happen."""

import asyncio

import pytest

from tests.runtime.executor_rig import Accepting
from tests.runtime.small_cloud import cloud, host, now, settle, vm
from vmplan import Conflict, Limits, NotFound
from vmplan.state.queries import drain
from vmplan.testing import FakeDriver, MemoryStore


def two_vms(driver, room=8, **settings):
    return cloud(driver, {"h1": 8, "h2": room}, running={"h1": [vm("a"), vm("b")]}, **settings)


async def waiting(controller, **options):
    await controller.drain("h1")
    task = asyncio.create_task(controller.wait_drained("h1", **options))
    await settle()
    return task


@pytest.mark.parametrize("or_blocked", [False, True])
async def test_it_returns_as_the_last_vm_leaves_and_at_once_from_then_on(or_blocked):
    async with two_vms(FakeDriver(5), tick=None) as c:
        status = await (await waiting(c, or_blocked=or_blocked))
        assert (status.progress, status.total, status.left, now()) == ("done", 2, 0, 10)
        assert await c.wait_drained("h1") == status == c.drain_status("h1")


async def test_it_follows_a_drain_that_an_earlier_run_began():
    store, driver = MemoryStore(), FakeDriver(5)
    async with two_vms(driver, store=store) as c:
        await c.drain("h1")
    async with cloud(driver, store=store) as c:
        assert (await c.wait_drained("h1")).progress == "done"
        assert c.host("h2").vms == ["a", "b"]


async def test_it_waits_through_a_blockage_unless_asked_not_to():
    async with two_vms(FakeDriver(5), room=1) as c:
        patient = await waiting(c)
        blocked = await c.wait_drained("h1", or_blocked=True)
        assert (blocked.progress, blocked.left, len(blocked.blockers)) == ("blocked", 1, 1)
        assert now() == 5
        await asyncio.sleep(100)
        assert not patient.done()
        await c.add_hosts([host("h3")])
        assert (await patient).progress == "done"


async def test_a_migration_that_times_out_counts_as_a_blockage():
    limits = Limits(timeout=5, per_host=2)
    async with two_vms(Accepting(), limits=limits) as c:
        status = await (await waiting(c, or_blocked=True))
        assert (status.progress, now()) == ("blocked", 5)


@pytest.mark.parametrize(
    ("end", "error", "message"),
    [
        (lambda c: c.undrain("h1"), Conflict, "h1 is not being drained"),
        (lambda c: c.decommission("h1", fenced=True), NotFound, "h1 was decommissioned"),
    ],
)
async def test_it_raises_once_the_drain_cannot_be_done(end, error, message):
    async with two_vms(FakeDriver(), room=0.5) as c:
        task = await waiting(c)
        await end(c)
        with pytest.raises(error, match=message):
            await task


async def test_a_cordon_is_no_drain():
    async with two_vms(FakeDriver()) as c:
        await c.cordon("h2")
        with pytest.raises(Conflict, match="h2 is not being drained"):
            await c.wait_drained("h2")


async def test_a_fenced_host_is_drained_once_no_vm_is_booked_on_it():
    async with two_vms(driver := FakeDriver(None)) as c:
        task = await waiting(c)
        await c.fence("h1")
        await settle()
        assert not task.done()
        driver.finish(*driver.running)
        status = await task
        assert (status.progress, status.reason, status.left) == ("done", "fenced", 0)


async def test_a_fenced_host_is_blocked_by_a_migration_whose_outcome_is_unknown():
    async with two_vms(Accepting(), limits=Limits(timeout=5)) as c:
        task = await waiting(c, or_blocked=True)
        await c.fence("h1")
        status = await task
        assert (status.progress, now()) == ("blocked", 5)
        assert "is unknown" in status.blockers[0].reason


@pytest.mark.parametrize("or_blocked", [False, True])
async def test_other_commits_cost_no_verdict(monkeypatch, or_blocked):
    async with two_vms(FakeDriver(50)) as c:
        task = await waiting(c, or_blocked=or_blocked)
        with monkeypatch.context() as patch:
            patch.setattr(drain, "drain_verdict", None)
            for number in range(20):
                await c.alert("noise", str(number))
        assert (await task).progress == "done"
