"""A timer that `VMRecord.timers` names is set, whichever way the record came into the state."""

import math

import pytest

from tests.runtime.small_cloud import cloud, until, vm
from vmplan.cluster.record import VMRecord
from vmplan.cluster.wakeups import Timer
from vmplan.testing import FakeDriver, MemoryStore


@pytest.fixture
def every_vm_has_a_timer(monkeypatch):
    monkeypatch.setattr(VMRecord, "timers", lambda _: {Timer.RETRY: 100})


def next_timer(controller):
    return controller._engine.writer.state.wakeups.next_timer()


async def test_a_request_sets_it_and_forgetting_the_vm_clears_it(every_vm_has_a_timer):
    async with cloud(FakeDriver()) as c:
        await c.request([vm("a")])
        assert next_timer(c) == 100
        await c.release(["a"])
        assert next_timer(c) == math.inf


async def test_a_restart_sets_it_for_a_running_vm(every_vm_has_a_timer):
    store = MemoryStore()
    async with cloud(FakeDriver(), {"h1": 8}, running={"h1": [vm("a")]}, store=store):
        pass
    async with cloud(FakeDriver(), store=store) as c:
        assert next_timer(c) == 100


async def test_a_timer_that_has_fired_is_not_set_again_by_an_unrelated_change():
    """Otherwise each new error text would start another cycle, with no pause."""
    calls = []

    def unreachable(vm, hosts):
        calls.append(vm.id)
        raise TimeoutError(f"request {min(len(calls), 50)} timed out")

    hosts, running = {"h1": 8, "h2": 8}, {"h1": [vm("a")]}
    async with cloud(FakeDriver(), hosts, running=running, filters=[unreachable]) as c:
        await c.fence("h1")
        await until(1)
        assert calls == ["a", "a"]  # One cycle asks for a restart, and then as for any request.
