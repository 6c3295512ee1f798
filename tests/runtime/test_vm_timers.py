"""A timer that `VMRecord.timers` names is set, whichever way the record came into the books."""

import math

import pytest

from tests.runtime.small_cloud import cloud, vm
from vmplan.cluster.record import VMRecord
from vmplan.cluster.wakeups import Timer
from vmplan.testing import FakeDriver, MemoryStore


@pytest.fixture(autouse=True)
def every_vm_has_a_timer(monkeypatch):
    monkeypatch.setattr(VMRecord, "timers", lambda _: {Timer.RETRY: 100})


def next_timer(controller):
    return controller._engine.writer.state.wakeups.next_timer()


async def test_a_request_sets_it_and_forgetting_the_vm_clears_it():
    async with cloud(FakeDriver()) as c:
        await c.request([vm("a")])
        assert next_timer(c) == 100
        await c.release(["a"])
        assert next_timer(c) == math.inf


async def test_a_restart_sets_it_for_a_running_vm():
    store = MemoryStore()
    async with cloud(FakeDriver(), {"h1": 8}, running={"h1": [vm("a")]}, store=store):
        pass
    async with cloud(FakeDriver(), store=store) as c:
        assert next_timer(c) == 100
