"""Events: what they hold, and how streams resume."""

import asyncio
import contextlib
import json
import typing

import pytest

from tests.runtime.executor_rig import Disk, deploys
from tests.runtime.small_cloud import cloud, host, now, settle, vm
from tests.runtime.test_controller_after_faults import UnsureStore
from vmplan import (
    Action,
    ActionState,
    Application,
    ApplicationState,
    Closed,
    DatabaseInUse,
    EventsLost,
    Executor,
    HostState,
    InputError,
    Limits,
    Outcome,
    Plan,
    PlanState,
    StoreError,
    VMState,
)
from vmplan.state.persistence.event_rows import PAGE_SIZE
from vmplan.state.persistence.tables import EVENTS
from vmplan.state.queries.events import EventState
from vmplan.testing import FakeDriver, MemoryStore


async def read(stream):
    """All that a stream has at present."""
    stream.close()
    return [event async for event in stream]


def numbers(events):
    return [event.seq for event in events]


def story(events, kind):
    return [f"{event.state} {event.reason}" for event in events if event.kind == kind]


async def work(executor, count, prefix="vm"):
    """One plan, which makes three events an action and two of its own."""
    await executor.submit(deploys(**{f"{prefix}{i}": f"h{i % 30}" for i in range(count)}))
    await executor.idle()


def executor_on(store, **limits):
    return Executor.open(store, FakeDriver(), clock=now, limits=Limits(**limits))


async def test_events_of_every_kind_say_why_and_are_replayed_as_they_were():
    store = MemoryStore()
    async with cloud(FakeDriver(1), store=store) as c:
        stream = c.events()
        await c.add_hosts([host("h1"), host("h2")])
        await c.add_application(Application("ci"))
        await c.request([vm("web", 1.5, application="ci")])
        await c.idle()
        for call in c.drain("h1"), c.fence("h2"), c.undrain("h1"), c.remove_application("ci"):
            await call
            await c.idle()
        await c.decommission("h2")
        live = await read(stream)
    async with cloud(FakeDriver(), store=store) as c:
        assert await read(c.events(after=0)) == live
        assert await read(c.events(after=7)) == live[7:]
    assert numbers(live) == list(range(1, len(live) + 1))
    assert story(live, "vm") == [
        *("waiting request", "starting request", "running request", "running drain"),
        *("waiting lost", "starting restart", "running restart", "gone release"),
    ]
    assert [event.reason for event in live if event.kind == "host"] == [
        *("added", "added", "drain", "fence", "undrain", "decommission")
    ]
    assert story(live, "drain") == ["moving drain", "done empty"]
    assert story(live, "plan")[:2] == ["applying opened", "done ended"]
    assert story(live, "application")[:3] == ["new added", "accepted request", "running active"]
    assert story(live, "application")[-1] == "expired removed"
    assert all(event.reason == event.action.cause for event in live if event.action)
    sizes = [(event.resources, event.application) for event in live if event.kind == "vm"]
    assert sizes == [({"memory": 1.5}, "ci")] * 8
    assert {type(event.state) for event in live if event.kind == "vm"} == {VMState}


async def test_an_event_has_its_whole_action_but_not_its_data():
    plan = Plan(
        [
            Action.prefetch("debian", host="h2"),
            Action.migrate("db", source="h1", host="h2", name="first", data="hunter2"),
            Action.deploy('"雲"', host="h1", after=["first"], cluster="east", priority=-3),
            Action.terminate("old", host="h3"),
        ]
    )
    driver = FakeDriver(
        operations={"prefetch", "migrate", "deploy", "terminate"},
        failing={"old": "password=hunter2\nwas refused"},
    )
    async with Executor.open(store := MemoryStore(), driver) as executor:
        receipt = await executor.submit(plan)
        await executor.idle()
        events = await read(executor.events(after=0))
    for action in receipt.accepted:
        assert [event.action for event in events].count(action) >= 3
    assert [e.detail for e in events if e.detail] == ["password=*** was refused"]
    as_json = json.dumps([event.as_dict() for event in events])
    assert "hunter2" not in as_json + repr(await store.events(0, 100))
    first = json.loads(as_json)[0]
    assert (first["seq"], first["state"], first["action"]["image"]) == (1, "ready", "debian")


def test_the_type_of_an_events_state_names_every_state():
    enums = ActionState, PlanState, VMState, HostState, ApplicationState
    states = {state.value for enum in enums for state in enum}
    assert set(typing.get_args(EventState)) == states | {"moving", "blocked"}


async def test_a_replay_goes_on_live_with_no_gap_and_no_repeat():
    async with executor_on(Disk(seconds=0.01)) as executor:
        await work(executor, 500)
        working, seen = asyncio.create_task(work(executor, 100, "more")), []
        async for event in executor.events(after=0):
            seen.append(event.seq)
            await asyncio.sleep(0.001)
            if event.seq == 1804:
                break
        await working
    assert seen == list(range(1, 1805))


async def test_a_slow_reader_falls_back_on_the_database(monkeypatch):
    monkeypatch.setattr("vmplan.runtime.streams._BUFFER", 5)
    async with executor_on(MemoryStore()) as executor:
        streams = executor.events(), executor.events(5, after=0)
        await work(executor, 200)
        for stream in streams:
            assert sum(page.last - page.first + 1 for page in stream._live) < 100
            assert (numbers(await read(stream)), stream.missed) == (list(range(1, 603)), 0)


async def test_a_reader_that_falls_behind_the_retention_is_told(monkeypatch):
    monkeypatch.setattr("vmplan.runtime.streams._BUFFER", 5)
    async with executor_on(MemoryStore(), events=100) as executor:
        plain, resumed = executor.events(), executor.events(after=0)
        await work(executor, 200)
        with pytest.raises(EventsLost, match="begin at 503"):
            await anext(resumed)
        assert (numbers(await read(plain)), plain.missed) == (list(range(503, 603)), 502)


async def test_a_reader_that_is_behind_when_the_block_ends_is_told(monkeypatch):
    monkeypatch.setattr("vmplan.runtime.streams._BUFFER", 5)
    async with executor_on(MemoryStore()) as executor:
        plain, resumed = executor.events(), executor.events(after=0)
        await work(executor, 200)
    with pytest.raises(Closed):
        await anext(resumed)
    rest = numbers(await read(plain))
    assert rest == list(range(plain.missed + 1, 603))
    assert 5 <= len(rest) < 100


async def test_a_number_that_cannot_be_resumed_from_is_refused_by_the_call_itself():
    store = MemoryStore()
    async with executor_on(store, events=10) as executor:
        await work(executor, 10)
        origin = executor.events().origin
    async with executor_on(MemoryStore()) as other:
        await work(other, 10)
        with pytest.raises(EventsLost, match="another database's"):
            other.events(after=30, origin=origin)
    async with executor_on(store) as executor:  # A longer retention brings nothing back.
        for after, why in (0, "no longer stored"), (21, "Limits.events"), (33, "the latest is 32"):
            with pytest.raises(EventsLost, match=f"{why}.*checkpoint.*after=22") as lost:
                executor.events(after=after)
            assert lost.value.oldest == 23
        assert numbers(await read(executor.events(after=22, origin=origin))) == list(range(23, 33))
        assert await read(executor.events(after=32)) == []
        for bad in -1, "3", 1.5, True:
            with pytest.raises(InputError, match="after must be"):
                executor.events(after=bad)


async def test_the_stored_events_stay_within_the_retention_in_rows_of_bounded_size():
    async with executor_on(store := MemoryStore(), events=1000) as executor:
        for _ in range(3):
            await work(executor, 300)
            sizes = [last - first + 1 for last, first, *_ in await store.events(0, 10_000)]
            assert max(sizes) <= PAGE_SIZE
        assert 1000 <= sum(sizes) <= 1010 + PAGE_SIZE


@pytest.mark.parametrize("unreadable", [False, True])
async def test_a_commit_that_seemed_to_fail_but_landed_reaches_every_stream_once(unreadable):
    async with executor_on(disk := Disk()) as executor:
        streams = executor.events(), executor.events(100), executor.events(after=0)
        await executor.pause()
        disk.lose_next_answer, disk.unreadable = True, unreadable
        with pytest.raises(StoreError):
            await executor.submit(deploys(a="h1"))
        await asyncio.sleep(3)
        disk.unreadable = False
        await executor.tick()
    for stream in streams:
        assert [(e.seq, e.kind) for e in await read(stream)] == [(1, "action"), (2, "plan")]


async def test_a_commit_that_was_lost_uses_up_no_number():
    async with executor_on(disk := Disk()) as executor:
        stream, disk.full = executor.events(), True
        with pytest.raises(StoreError):
            await executor.submit(deploys(lost="h1"))
        disk.full = False
        await work(executor, 1)
        events = await read(stream)
    assert (numbers(events), {event.vm for event in events}) == ([1, 2, 3, 4, 5], {"vm0", None})


async def test_a_database_that_goes_back_in_time_reuses_no_number():
    async with executor_on(disk := Disk()) as executor:
        await work(executor, 1)
        earlier = {table: rows.copy() for table, rows in disk._tables.items()}
        await work(executor, 1)
        stream = executor.events(after=10)
        disk._tables, disk.full = earlier, True
        with pytest.raises(StoreError):
            await executor.pause()
        disk.full = False
        await work(executor, 2)
        with pytest.raises(EventsLost) as lost:
            await anext(stream)
        assert lost.value.oldest > 10
        assert all(first > 10 for _, first, *_ in disk._tables[EVENTS].values())


async def test_a_resumed_stream_on_a_deposed_owner_says_so():
    async with cloud(FakeDriver(), {"h1": 8}, store=(store := UnsureStore()), tick=None) as c:
        waiting = asyncio.create_task(anext(c.events(after=1)))
        await settle()
        store.lease.end()
        with pytest.raises(StoreError, match="lease"):
            c.events(after=2)
        store.deposed = True
        with pytest.raises(DatabaseInUse):
            await c.cordon("h1")
        with pytest.raises(DatabaseInUse):
            await waiting
        with pytest.raises(DatabaseInUse):
            c.events(after=2)


async def test_any_checkpoint_and_the_events_after_it_give_the_controllers_books():
    async def churn():
        for number in range(8):
            await c.request([vm(f"vm{number}"), vm(f"brief{number}", ttl=2), vm(f"bad{number}")])
            await asyncio.sleep(0.7)
        await c.resize("vm1", {"memory": 3})
        await c.update([vm("old", 2)])
        await c.stop(["vm2"])
        await c.fence("h1")
        await c.drain("h2")
        await asyncio.sleep(300)

    def books(vms):
        return {each.vm.id: (each.state, each.host, each.resources) for each in vms}

    driver = FakeDriver(0.3, failing={f"bad{number}": "no image" for number in range(8)})
    hosts, running = {"h1": 8, "h2": 8, "h3": 16}, {"h3": [vm("old")]}
    async with cloud(driver, hosts, running=running, store=Disk(seconds=0.1)) as c:
        churning, starts = asyncio.create_task(churn()), []
        for _ in range(60):
            starts.append(await c.checkpoint())
            await asyncio.sleep(0.13)
        await churning
        final = await c.checkpoint()
        assert (final.vms, final.hosts) == (c.find(), c.hosts())
        assert len({start.seq for start in starts}) > 20
        for start in starts:
            mine = books(start.vms)
            events = await read(c.events(after=start.seq, origin=start.origin))
            for event in (event for event in events if event.kind == "vm"):
                entry = event.state, event.host, event.resources
                assert mine.pop(event.vm, None) != entry
                if event.state != "gone":
                    mine[event.vm] = entry
            assert mine == books(final.vms)


class Recorder:
    """A driver that notes its calls. Its actions run for ever."""

    def __init__(self):
        self.calls = []

    async def apply(self, action):
        self.calls.append("apply")
        return Outcome.RUNNING

    async def probe(self, action):
        self.calls.append("probe")
        return Outcome.RUNNING

    async def abort(self, action):
        self.calls.append("abort")


async def left_with_work():
    """A store whose next owner, with a cap of two, sends, probes and aborts at once."""
    async with Executor.open(store := MemoryStore(), Recorder()) as executor:
        await executor.submit(deploys(a="h1", b="h1"))
        await executor.abort(1)
    return store


@pytest.mark.parametrize("by_task", [False, True])
async def test_the_blocks_first_statements_come_before_the_driver_and_miss_no_event(by_task):
    async def watch(executor):
        return await anext(executor.events())

    store, driver = await left_with_work(), Recorder()
    async with contextlib.AsyncExitStack() as stack:
        opening = Executor.open(store, driver, limits=Limits(per_host=2), tick=None)
        entering = stack.enter_async_context(opening)
        executor = await (asyncio.wait_for(entering, 5) if by_task else entering)
        stream, watching = executor.events(), asyncio.create_task(watch(executor))
        assert driver.calls == []
        await settle()
        assert set(driver.calls) == {"apply", "probe", "abort"}
        assert [(e.vm, e.state) for e in await read(stream)] == [("b", "applying")]
        assert (await watching).vm == "b"
        assert await read(executor.events()) == []


async def test_an_open_that_is_cancelled_at_any_moment_calls_no_driver():
    async def enter(store, driver):
        async with Executor.open(store, driver, limits=Limits(per_host=2)):
            driver.calls.append("entered")

    first_calls = set()
    for turns in range(25):
        store, driver = await left_with_work(), Recorder()
        task = asyncio.create_task(enter(store, driver))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        first_calls.add(next(iter(driver.calls), None))
    assert first_calls == {None, "entered"}
