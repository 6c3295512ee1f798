"""A change to many things runs on a thread, and no reader waits for it or sees half of it."""

import asyncio
import contextlib
import itertools
import threading

import attrs
import pytest
from prometheus_client import CollectorRegistry

from tests.runtime.small_cloud import cloud, vm
from vmplan import Action, Application, Plan, Queue
from vmplan.cluster.wakeups import Wake
from vmplan.runtime import writer
from vmplan.runtime.subscribers import EVERY_COMMIT
from vmplan.state import drains
from vmplan.state.commands.hosts import Fence
from vmplan.state.commands.vms import Request
from vmplan.state.copying import prepare_copy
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
        (lambda c: c.cancel(1), False),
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
    """Holds the batch's thread after 10 of 20 VMs, until the block ends."""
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
        yield
    finally:
        go_on.set()
        await call


def answers(controller):
    """What every query says."""
    return (
        attrs.evolve(controller.status(), owner=None),
        [(controller.vm(v), controller.facts(v), controller.explain(v)) for v in controller.vms()],
        controller.find(),
        controller.find(host="h0"),
        controller.hosts(),
        controller.decommissioned(),
        controller.drain_status("h1"),
        controller.application("app"),
        controller.account(application="app"),
    )


@contextlib.asynccontextmanager
async def busy_cloud(**settings):
    """VMs that run, start and wait, with rules and an application, beside a blocked drain."""
    hosts = {f"h{i}": 20 for i in range(3)}
    async with cloud(FakeDriver(None), hosts, tick=None, **settings) as c:
        c._writer.clock = itertools.repeat(c._writer.clock()).__next__
        await c.add_application(Application("app"))
        await c.adopt([vm("old", application="app"), vm("rival", conflicts=["v*"])], host="h0")
        await c.adopt([vm("pinned", pin="h1")], host="h1")
        await c.drain("h1")
        await c.request([vm("first"), vm("second"), vm("third"), vm("huge", 64)])
        await c._writer.call(lambda state, now: state.wakeups.wake(Wake.NOW))
        await c._engine.subscribers.until(EVERY_COMMIT, lambda state: state.unsent.deploys or None)
        await c._engine.cycles.catch_up()
        assert [r.vm.id for r in c.find(state="waiting")] == ["huge"]
        yield c


async def test_during_a_large_call_every_query_answers_as_it_did_before(monkeypatch):
    async with busy_cloud() as controller:
        before = answers(controller)
        async with halfway_through_a_request(controller, monkeypatch):
            assert answers(controller) == before
        assert len(controller.vms()) == len(before[1]) + 20


async def test_the_readers_copy_is_untouched_by_whatever_happens_next():
    async with busy_cloud() as controller:
        before, copy = answers(controller), prepare_copy(controller._writer.state)()
        await controller.fence("h0")
        await controller.undrain("h1")
        await controller.release(["huge", "first", "second"])
        await controller.remove_application("app")
        await controller.decommission("h2", fenced=True)
        controller._writer._copy = copy
        assert answers(controller) == before
        controller._writer._copy = None


async def test_metrics_are_read_during_a_large_batch(monkeypatch):
    registry = CollectorRegistry()

    def scrape():
        return registry.get_sample_value("vmplan_vms", {"state": "waiting"})

    async with (
        busy_cloud(metrics=registry) as controller,
        halfway_through_a_request(controller, monkeypatch),
    ):
        assert (scrape(), await asyncio.to_thread(scrape)) == (1, 1)


@pytest.mark.parametrize(("vms", "on_a_thread"), [(3, False), (4, True)])
async def test_a_stalled_drain_among_many_vms_is_judged_on_a_thread(monkeypatch, vms, on_a_thread):
    threads, verdict = set(), drains.drain_verdict

    def noting_its_thread(*given, **options):
        threads.add(threading.get_ident())
        return verdict(*given, **options)

    monkeypatch.setattr(writer, "_LARGE_SEARCH", 3)
    monkeypatch.setattr(drains, "drain_verdict", noting_its_thread)
    async with cloud(FakeDriver(), {"h0": 8, "h1": 8}) as controller:
        await controller.adopt([vm(f"v{i}", pin="h0") for i in range(vms)], host="h0")
        await controller.drain("h0")
        assert (await controller.wait_drained("h0", or_blocked=True)).progress == "blocked"
    assert threads
    assert (threading.get_ident() not in threads) == on_a_thread
