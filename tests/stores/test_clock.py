"""A stepped wall clock delays nothing, and times nothing out early."""

import asyncio
import time
import types
import uuid

import pytest

from tests.runtime.executor_rig import Accepting, action_state, deploys
from tests.stores.format_1 import APPLICATION, HOSTS, QUEUES
from vmplan import VM, Controller, Executor, Host, Limits, Unmanaged, Window
from vmplan.simulation.clock import run_virtual
from vmplan.state.persistence.tables import HISTORY, LIVE_TABLES
from vmplan.state.persistence.times import shifted
from vmplan.stores import clock
from vmplan.stores.location import client_at
from vmplan.testing import FakeDriver, MemoryStore


@pytest.fixture
def machine(monkeypatch):
    """Its clocks run with the loop's, and `step` is how far its wall clock is off."""
    machine = types.SimpleNamespace(step=0, boot="first")

    def uptime():
        return asyncio.get_running_loop().time()

    wall = types.SimpleNamespace(time=lambda: 1e9 + uptime() + machine.step)
    monkeypatch.setattr(clock, "time", wall)
    monkeypatch.setattr(clock, "uptime", uptime)
    monkeypatch.setattr(clock, "_this_boot", lambda: machine.boot)
    return machine


@pytest.mark.parametrize("step", [-3600, 0, 3600])
@pytest.mark.parametrize("when", ["running", "running, before a reboot", "stopped"])
async def test_a_deadline_keeps_its_distance_over_a_restart(machine, step, when):
    store, limits = MemoryStore(), Limits(timeout=300)
    async with Executor.open(store, Accepting(), limits=limits) as executor:
        await executor.submit(deploys(a="h1"))
        machine.step = 0 if when == "stopped" else step
        await asyncio.sleep(100)
    machine.step, machine.boot = step, "second" if "reboot" in when else "first"
    await asyncio.sleep(100)
    async with Executor.open(store, Accepting(), limits=limits) as executor:
        assert executor.status().time == pytest.approx(1e9 + 200 + step)
        await asyncio.sleep(98)
        assert action_state(executor.explain("a")) == "applying"
        await asyncio.sleep(4)
        assert action_state(executor.explain("a")) == "unknown"


async def test_a_reboot_into_the_past_delays_no_retry_and_leaves_no_history_in_the_future(machine):
    store, window = MemoryStore(), Window(retry=20)
    async with Controller.open(store, FakeDriver(failing={"a": "no"}), window=window) as c:
        await c.add_hosts([Host("h1", {"cpu": 1})])
        await c.request([VM("a", {"cpu": 1})])
        await asyncio.sleep(6)
    machine.step, machine.boot = -3600, "second"
    async with Controller.open(store, FakeDriver(), window=window) as c:
        failure, *_ = await c.history()
        assert failure.changed_at <= c.status().time
        assert c.explain("a").state == "waiting"
        await asyncio.sleep(22)
        assert c.explain("a").state == "running"


def test_every_stored_time_is_moved(monkeypatch):
    """The same story at two times leaves rows that differ by just the shift."""

    async def story(began):
        def now():
            return began + round(asyncio.get_running_loop().time() * 64) / 64

        store, driver = MemoryStore(), FakeDriver(1, slow={"slow": 500}, failing={"bad": "no"})
        async with Controller.open(store, driver, clock=now, queues=QUEUES) as c:
            await c.sync([*HOSTS, Host("h4", {})], unmanaged={"h1": [Unmanaged("x", {"cpu": 1})]})
            await c.add_application(APPLICATION)
            await c.request([VM(name, {"cpu": 1}) for name in ("good", "slow", "bad")])
            await c.request([VM("big", {"cpu": 7}, pin="h2", data=1)])
            await c.decommission("h4")
            await asyncio.sleep(20)
            await c.fence("h3")
        return await store.load()

    monkeypatch.setattr(uuid, "uuid4", lambda: uuid.UUID(int=0))  # Both get the same origin.
    early, late = run_virtual(story(2**20)), run_virtual(story(2**21))
    moved = shifted(early, 2**20, now=0)
    for table in *LIVE_TABLES, HISTORY:
        rows = {row[0]: row for row in [*early[table], *moved.get(table, [])]}
        assert list(rows.values()) == late[table] != []


@pytest.mark.real_time
@pytest.mark.parametrize("step", [-3600, 3600])
async def test_a_console_goes_by_the_owners_clock(location, monkeypatch, step):
    async with Executor.open(location, FakeDriver()) as executor:
        monkeypatch.setattr(time, "time", lambda real=time.time: real() + step)
        if "://" in location:  # From another machine, only the server's clock is shared.
            monkeypatch.setattr(clock, "_this_boot", lambda: "another")
        replica = await client_at(location).replica()
        assert replica.now == pytest.approx(executor.status().time, abs=600)
