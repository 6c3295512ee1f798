"""When cycles run, what a long one holds up, and when the controller is idle."""

import asyncio
import threading

import pytest

from tests.runtime.small_cloud import (
    FailingStore,
    Watcher,
    books,
    cloud,
    host,
    now,
    sent,
    settle,
    until,
    vm,
    where,
)
from vmplan import Action, Closed, Limits, Plan, StoreError, Window
from vmplan.planners.planner import Planner
from vmplan.testing import FakeDriver

either_timer = pytest.mark.parametrize("tick", [1.0, None])


@pytest.fixture
def cycles(monkeypatch):
    """The time of each cycle, even of one that has nothing to ask a filter about."""
    times, choices = [], Planner.decide

    def counted(self, snapshot, now):
        times.append(now)
        assert len(times) < 1000, "the controller spins"
        return choices(self, snapshot, now)

    monkeypatch.setattr(Planner, "decide", counted)
    return times


@pytest.mark.rule(21)
@either_timer
async def test_the_window_closes_when_enough_new_requests_wait(tick):
    driver = FakeDriver()
    async with cloud(driver, {"h1": 8}, window=Window(count=3, age=100), tick=tick) as c:
        await c.request([vm("a"), vm("withdrawn")])
        await c.release(["withdrawn"])
        await c.request([vm("a"), vm("b")])
        await until(50)
        assert driver.sent == []
        await c.request([vm("c")])
        await settle()
        assert [action.vm for action in driver.sent] == ["a", "b", "c"]


@pytest.mark.rule(21)
async def test_the_window_closes_at_the_age_of_its_oldest_request_between_ticks():
    watcher = Watcher()
    async with cloud(
        FakeDriver(), {"h1": 8}, window=Window(age=5), tick=60, filters=[watcher]
    ) as c:
        for time, name in (1, "a"), (4, "b"), (7, "c"):
            await until(time)
            await c.request([vm(name)])
        await until(100)
    assert watcher.looks == [("a", 6), ("b", 6), ("c", 12)]


@pytest.mark.rule(21)
async def test_without_a_timer_the_window_closes_at_the_first_tick_past_its_age():
    async with cloud(FakeDriver(None), {"h1": 8}, window=Window(age=5), tick=None) as c:
        await c.request([vm("a")])
        await until(4)
        await c.tick()
        await until(50)
        assert where(c, "a") == ("waiting", None)
        await c.tick()
        assert where(c, "a") == ("starting", "h1")


@pytest.mark.rule(21)
@either_timer
@pytest.mark.parametrize(
    "free",
    [
        lambda c: c.release(["old"]),
        lambda c: c.submit(Plan([Action.migrate("old", source="h1", host="small")])),
        lambda c: c.add_hosts([host("h1", 12)]),
        lambda c: c.add_hosts([host("h2", 8)]),
    ],
    ids=["a release", "a migration", "a larger host", "a new host"],
)
async def test_freed_capacity_starts_a_cycle_at_once(free, tick):
    hosts, running = {"h1": 8, "small": 4}, {"h1": [vm("old", 4)]}
    async with cloud(FakeDriver(), hosts, running=running, window=Window(age=30), tick=tick) as c:
        await c.request([vm("big", 8)])
        await c.idle()
        await c.request([vm("withdrawn")])
        await c.release(["withdrawn"])
        assert where(c, "big") == ("waiting", None)
        await free(c)
        await settle()
        assert where(c, "big")[0] == "running"


@pytest.mark.rule(21)
async def test_freed_capacity_does_not_close_the_window_on_new_requests_alone():
    running, window = {"h1": [vm("old")]}, Window(age=30)
    async with cloud(FakeDriver(), {"h1": 8}, running=running, window=window) as c:
        await c.request([vm("a")])
        await c.release(["old"])
        await c.wait_for("a")
        assert now() == 30


@pytest.mark.rule(21)
async def test_a_vm_that_is_left_waiting_is_tried_again_at_each_retry_time():
    watcher = Watcher(allow=False)
    async with cloud(FakeDriver(), {"h1": 8}, window=Window(retry=20), filters=[watcher]) as c:
        await c.request([vm("a")])
        await until(50)
        watcher.allow = True
        await until(200)
    assert [time for _, time in watcher.looks] == [0, 2, 22, 42, 62], "at 2 it may reserve"


@pytest.mark.rule(21)
@either_timer
async def test_vms_that_fit_nowhere_cost_one_cycle_for_each_retry_time(tick, cycles):
    store, filters = FailingStore(), [Watcher(allow=False)]
    async with cloud(FakeDriver(), {"h1": 8}, store=store, filters=filters, tick=tick) as c:
        await c.request([vm("huge", 9), vm("vetoed")])
        await c.idle()
        cycles.clear()
        store.commits = 0
        await until(310)
        assert cycles == ([2, 62, 122, 182, 242, 302] if tick else [])
        assert store.commits <= (310 / 5 if tick else 0), "more than the heartbeat was written"


class Gate:
    """A scorer that holds the cycle's thread at the VM `slow`, and favours the first host."""

    def __init__(self):
        self._loop = asyncio.get_running_loop()
        self.reached, self.opened = asyncio.Event(), threading.Event()
        self.scored = []

    def __call__(self, vm, hosts):
        self.scored.append(vm.id)
        if vm.id == "slow" and not self.opened.is_set():
            self._loop.call_soon_threadsafe(self.reached.set)
            self.opened.wait(100)
            self.scored.append("(opened)")
        return 0

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.opened.set()


@pytest.mark.rule(21)
@pytest.mark.real_time
async def test_a_long_cycle_holds_up_no_call_and_no_dispatch_and_no_cycle_overlaps_it():
    driver = FakeDriver(slow={"first": None})
    with Gate() as gate:
        async with cloud(driver, {"h1": 8}, running={"h1": [vm("old")]}, policy=gate) as c:
            await c.request([vm("first"), vm("queued")])
            while not driver.sent or where(c, "queued")[0] == "waiting":
                await c.tick()
            await c.request([vm("slow")])
            await gate.reached.wait()
            await c.request([vm("next")])
            idle = asyncio.create_task(c.idle())
            await c.release(["old"])
            driver.finish("first")
            assert (await c.wait_for("queued")).state == "running"
            assert (await c.wait_for("old")).state == "gone"
            assert not idle.done()
            gate.opened.set()
            await idle
            assert gate.scored == ["first", "queued", "slow", "(opened)", "next"]


@pytest.mark.rule(19)
@pytest.mark.rule(20)
@pytest.mark.real_time
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda c: c.adopt([vm("squatter", 8)], host="h1"), ["deploy slow h2"]),
        (lambda c: c.adopt([vm("slow", 8)], host="h2"), []),
        (lambda c: c.release(["slow"]), []),
    ],
    ids=["its room is taken", "it is adopted", "it is released"],
)
async def test_a_choice_that_went_stale_during_its_cycle_is_not_sent(change, expected):
    driver, window = FakeDriver(), Window(retry=10_000)
    with Gate() as gate:
        async with cloud(driver, {"h1": 8, "h2": 8}, policy=gate, window=window) as c:
            await c.request([vm("slow", 8)])
            await gate.reached.wait()
            await change(c)
            gate.opened.set()
            await c.wait_for("slow")
            await c.idle()
    assert sent(driver) == expected


@pytest.mark.rule(21)
@pytest.mark.real_time
async def test_leaving_the_block_does_not_wait_for_a_long_cycle():
    with Gate() as gate:
        async with cloud(FakeDriver(), {"h1": 8}, policy=gate) as c:
            await c.request([vm("slow")])
            await gate.reached.wait()
            idle = asyncio.create_task(c.idle())
            await c.wait_for("any")
        assert gate.scored == ["slow"]
        with pytest.raises(Closed):
            await idle


@either_timer
async def test_idle_waits_for_all_that_each_completion_sets_off(tick):
    running, window = {"h1": [vm("old", 8)]}, Window(age=1000)
    async with cloud(FakeDriver(5), {"h1": 8}, running=running, window=window, tick=tick) as c:
        await c.request([vm("a", 4), vm("b", 4), vm("huge", 9)])
        await c.release(["old"])
        await c.idle()
        assert (now(), books(c, "h1")) == (15, (8, 0))


@either_timer
async def test_idle_takes_in_the_requests_that_come_while_it_waits(tick):
    async with cloud(FakeDriver(5), {"h1": 8}, window=Window(age=1000), tick=tick) as c:
        await c.request([vm("a")])
        idlers = asyncio.gather(c.idle(), c.idle())
        await until(2)
        await c.request([vm("b")])
        await idlers
        assert (now(), books(c, "h1")) == (10, (2, 0))


@either_timer
async def test_idle_ends_with_a_cycle_that_has_seen_every_earlier_choice(tick):
    def beside_another(vm, hosts):
        return vm.id == "leader" or hosts.vms > 0

    async with cloud(FakeDriver(5), {"h1": 8}, filters=[beside_another], tick=tick) as c:
        await c.request([vm("follower"), vm("leader")])
        await c.idle()
        assert (now(), books(c, "h1")) == (10, (2, 0))


async def test_idle_waits_for_no_back_off_no_approval_and_no_unknown_outcome():
    driver = FakeDriver(slow={"hangs": None}, failing={"bad": "no image"})
    limits = Limits(manual=["default"], per_host=None, timeout=10, max_duration=10)
    async with cloud(driver, {"h1": 8}, running={"h1": [vm("old")]}, limits=limits) as c:
        await c.submit(Plan([Action.poweroff("old", host="h1")], optimizes="default"))
        await c.request([vm("bad"), vm("hangs")])
        await c.idle()
        assert now() == 10
        assert [where(c, n)[0] for n in ("old", "bad", "hangs")] == [
            "running",
            "waiting",
            "unknown",
        ]


async def test_a_cycle_of_many_chunks_places_every_vm_once():
    async with cloud(driver := FakeDriver(), {f"h{i}": 100 for i in range(9)}) as c:
        await c.request(vm(f"v{i}") for i in range(901))
        await c.idle()
        assert sorted(action.vm for action in driver.sent) == sorted(f"v{i}" for i in range(900))


@either_timer
@pytest.mark.parametrize("unreadable", [False, True])
async def test_a_cycle_outlasts_a_failing_database_and_does_not_hammer_it(tick, unreadable, cycles):
    driver, store = FakeDriver(), FailingStore()
    async with cloud(driver, {"h1": 8}, store=store, window=Window(age=1000), tick=tick) as c:
        await c.request([vm("a")])
        store.broken, store.unreadable, store.commits = True, unreadable, 0
        idle = asyncio.create_task(c.idle())
        await until(20)
        assert (idle.done(), driver.sent) == (False, [])
        assert store.commits < 100
        store.broken = False
        await idle
        assert sent(driver) == ["deploy a h1"]


async def test_a_cycle_never_plans_on_a_host_whose_commit_then_fails():
    driver, store = FakeDriver(), FailingStore()
    async with cloud(driver, store=store, window=Window(age=5), tick=100) as c:
        await c.request([vm("a")])
        store.broken, store.lag = True, 10
        with pytest.raises(StoreError):
            await c.add_hosts([host("lost")])
        store.broken, store.lag = False, 0
        await c.add_hosts([host("spare")])
        await c.idle()
        assert sent(driver) == ["deploy a spare"]
