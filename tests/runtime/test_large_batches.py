"""A change to many things runs on a thread, and vmplan's own readers never block on it."""

import asyncio
import contextlib
import threading

import pytest
from prometheus_client import CollectorRegistry

from tests.runtime.small_cloud import cloud, vm
from vmplan import Action, Application, Plan, Queue
from vmplan.runtime import metrics, writer
from vmplan.state.commands.hosts import Fence
from vmplan.state.commands.vms import Request
from vmplan.state.persistence.rows import dump
from vmplan.state.persistence.tables import COMMANDS, Changes
from vmplan.testing import FakeDriver

pytestmark = pytest.mark.real_time


@pytest.fixture(autouse=True)
def _ten_is_large(monkeypatch):
    monkeypatch.setattr(writer, "_LARGE_BATCH", 9)


async def queued_fence(controller):
    row = 1, Fence.kind, dump(Fence("h0").to_arguments()), 0, None
    await controller._engine.store.commit(Changes(put={COMMANDS: [row]}), 0)
    await controller.tick()


@pytest.mark.parametrize(
    ("call", "large"),
    [
        (lambda c: c.sync([], unreachable={f"h{i}": "down" for i in range(10)}), True),
        (lambda c: c.fence("h0"), True),
        (queued_fence, True),
        (lambda c: c.decommission("h0", fenced=True), True),
        (lambda c: c.remove_application("app"), True),
        (lambda c: c.configure(queues=[Queue("ci")]), True),
        (lambda c: c.cancel_plan(1), True),
        (lambda c: c.release([f"v{i}" for i in range(10)]), True),
        (lambda c: c.fence("h1"), False),
        (lambda c: c.release(["v0"]), False),
    ],
)
async def test_a_short_command_that_touches_much_runs_on_a_thread(monkeypatch, call, large):
    threads, advance = set(), writer.advance
    async with cloud(FakeDriver(None), {f"h{i}": 10 for i in range(10)}, tick=None) as controller:
        await controller.add_application(Application("app"))
        await controller.adopt([vm(f"v{i}", application="app") for i in range(10)], host="h0")
        await controller.pause()
        await controller.submit(Plan([Action.poweroff(f"v{i}", host="h0") for i in range(10)]))
        monkeypatch.setattr(
            writer, "advance", lambda *given: threads.add(threading.get_ident()) or advance(*given)
        )
        await call(controller)
    assert bool(threads - {threading.get_ident()}) == large


@contextlib.asynccontextmanager
async def halfway_through_a_request(controller, monkeypatch):
    """Holds the batch's thread after 10 of 20 VMs, until the block ends or the event is set."""
    loop, run = asyncio.get_running_loop(), Request.run
    halfway, go_on = asyncio.Event(), threading.Event()

    def in_halves(command, state, now):
        run(Request(command.vms[:10]), state, now)
        loop.call_soon_threadsafe(halfway.set)
        assert go_on.wait(60), "the loop was blocked"
        run(Request(command.vms[10:]), state, now)

    monkeypatch.setattr(Request, "run", in_halves)
    call = asyncio.create_task(controller.request([vm(f"v{i}") for i in range(20)]))
    await halfway.wait()
    try:
        yield go_on
    finally:
        go_on.set()
        await call


async def test_a_large_call_leaves_the_loop_running_and_no_reader_sees_half_of_it(monkeypatch):
    async with (
        cloud(FakeDriver()) as controller,
        halfway_through_a_request(controller, monkeypatch) as go_on,
    ):
        threading.Timer(0.05, go_on.set).start()
        assert len(controller.vms()) == 20


async def test_metrics_and_the_rebalancer_wait_for_a_large_batch_off_the_loop(monkeypatch):
    monkeypatch.setattr(metrics, "PATIENCE", 100)
    registry = CollectorRegistry()

    def scrape():
        return registry.get_sample_value("vmplan_vms", {"state": "waiting"})

    async with cloud(FakeDriver(), metrics=registry) as controller:
        async with halfway_through_a_request(controller, monkeypatch):
            readers = asyncio.gather(
                asyncio.to_thread(scrape),
                controller.report_usage({"v19": {"cpu": 1}}),
                controller._engine.rebalancer._is_busy("default"),
            )
            await asyncio.sleep(0.05)
            assert scrape() is None
            assert not readers.done()
        assert await readers == [20, None, False]
