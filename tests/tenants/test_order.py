"""Who is placed first, and who is sent first."""

import pytest

from tests.runtime.small_cloud import host, now, until, vm, where
from tests.tenants.farm import farm, gang, member, members, memory, named, used
from vmplan import Application, Limits, Queue
from vmplan.tenants.snapshot import TenantSnapshot
from vmplan.testing import FakeDriver, MemoryStore


async def served(c, driver, count, size=1):
    """The applications that get the room as it is added, a VM at a time."""
    for index in range(count):
        await c.add_hosts([host(f"new{index}", size)])
        await c.idle()
    return [name.partition(".")[0] for name in named(driver, "deploy")]


@pytest.mark.case("P19")
@pytest.mark.parametrize(
    ("by_priority", "order"), [(True, ["q3", "q0", "q2", "q1"]), (False, ["q0", "q3", "q2", "q1"])]
)
async def test_queues_go_by_priority_and_by_share_of_their_guarantee(by_priority, order):
    shares = {"q0": (200, 500), "q1": (300, 300), "q2": (100, 200), "q3": (100, 200)}
    queues = [Queue(name, guarantee=memory(whole)) for name, (_, whole) in shares.items()]
    queues.append(Queue("root", by_priority=by_priority))
    running = {"h1": [member(f"{name}.old", usage) for name, (usage, _) in shares.items()]}
    driver = FakeDriver()
    async with farm(driver, {"h1": 700}, shares, running=running, queues=queues) as c:
        await c.request(member(f"{q}.new", priority=3 if q == "q3" else 1) for q in shares)
        assert await served(c, driver, 4) == order


async def test_one_cycle_shares_the_room_in_proportion_to_the_guarantees():
    queues = [Queue("p.a", guarantee=memory(3)), Queue("p.b", guarantee=memory(9))]
    async with farm(FakeDriver(), {"h1": 8}, "ab", queues=queues) as c:
        await c.request([*members("a", 8), *members("b", 8)])
        await c.idle()
        assert [used(c, user=name) for name in "ab"] == [2, 6]


@pytest.mark.parametrize(
    ("options", "priority", "order"),
    [
        ({}, 0, "aabb"),
        ({}, 1, "bbaa"),
        ({"by_priority": False}, 1, "aabb"),
        ({"order": "fair"}, 0, "abab"),
        ({"order": "fair", "by_priority": False}, 1, "baba"),
    ],
)
async def test_the_order_of_applications_in_a_leaf(options, priority, order):
    driver, queues = FakeDriver(), [Queue("default", **options)]
    async with farm(driver, {}, "ab", queues=queues) as c:
        await c.request([*members("b", 2, priority=priority), *members("a", 2)])
        assert await served(c, driver, 4) == list(order)


@pytest.mark.parametrize(
    ("queue", "order"),
    [
        (Queue("b"), "ba"),
        (Queue("b", priority=-3), "ab"),
        (Queue("b", priority_fence=True), "ab"),
        (Queue("b", priority=2, priority_fence=True), "ba"),
    ],
)
async def test_a_queues_offset_and_fence_change_the_priority_that_its_parent_sees(queue, order):
    driver = FakeDriver()
    async with farm(driver, {}, "ab", queues=[Queue("a"), queue]) as c:
        await c.request([member("a.0", priority=1), member("b.0", priority=3)])
        assert await served(c, driver, 2) == list(order)


async def test_a_reservation_yields_to_a_queue_of_higher_priority():
    queues = [Queue("a"), Queue("b", priority=1)]
    async with farm(
        FakeDriver(), {"h1": 4}, "ab", running={"h1": [vm("x", 2)]}, queues=queues
    ) as c:
        await c.request([member("a.big", 4)])
        await until(5)
        assert c.host("h1").reserved_for == ["a.big"]
        await c.request([member("b.0", 2)])
        await c.idle()
        assert where(c, "b.0") == ("running", "h1")


@pytest.mark.parametrize("queues", [[Queue("a"), Queue("b")], [Queue("default", order="fair")]])
async def test_a_backlogs_reservations_yield_to_a_smaller_share(queues):
    running = {"h1": members("a", 2)}
    async with farm(FakeDriver(), {"h1": 2}, "ab", running=running, queues=queues) as c:
        await c.request([member("a.more")])
        await until(5)
        assert c.host("h1").reserved_for == ["a.more"]
        await c.request([member("b.0")])
        await c.release(["a.0"])
        await c.idle()
        assert where(c, "b.0") == ("running", "h1")


async def test_a_reservation_holds_against_an_older_application_in_its_leaf():
    async with farm(FakeDriver(), {"h1": 2}, "ab", running={"h1": members("a", 2)}) as c:
        await c.request([member("b.big", 2)])
        await until(5)
        await c.request([member("a.more")])
        for name in "a.0", "a.1":
            await c.release([name])
            await c.idle()
        assert where(c, "b.big") == ("running", "h1")


async def test_a_gang_is_not_starved_by_younger_reservations():
    async with farm(FakeDriver(), {"h1": 2}, running={"h1": [vm("x"), vm("y")]}) as c:
        await c.add_application(gang("g", 2, 1))
        await c.add_application(Application("late"))
        await c.request(members("late", 3))
        for name in "xy":
            await until(now() + 5)
            await c.release([name])
        await c.idle()
        assert used(c, application="g") == 2


async def test_what_cannot_fit_is_skipped():
    async with farm(FakeDriver(), {"h1": 4}, "ab") as c:
        await c.request([member("a.0", 5), member("b.0")])
        await c.idle()
        assert where(c, "b.0") == ("running", "h1")


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("hosts", "limits"), [(1, Limits(per_host=1)), (10, Limits(per_cluster=1))]
)
async def test_one_tenants_burst_does_not_take_all_the_slots(hosts, limits, restart):
    driver, store = FakeDriver(5), MemoryStore()
    sizes = {f"h{i}": 100 for i in range(hosts)}
    async with farm(driver, sizes, "ab", limits=limits, store=store) as c:
        await c.request(members("a", 30))
        await until(22)
        await c.request(members("b", 3))
        await until(23 if restart else 200)
    async with farm(driver, limits=limits, store=store) as c:
        await c.idle()
    owners = "".join(name[0] for name in named(driver, "deploy"))
    assert (len(owners), owners[5:11].count("b")) == (33, 3)


async def test_without_applications_no_cycle_does_any_work_for_tenants(monkeypatch):
    made, real = [], TenantSnapshot.__init__
    monkeypatch.setattr(TenantSnapshot, "__init__", lambda *given: made.append(real(*given)))
    async with farm(FakeDriver(), {"h1": 4}, running={"h1": [vm("x", 2)]}) as c:
        await c.request([vm("big", 4), vm("short", ttl=60)])
        await until(700)
        assert made == []
        await c.add_application(Application("a"))
        await c.request([member("a.0")])
        await c.idle()
        assert made


@pytest.mark.parametrize("large", ["vm", "gang", "vm in a fair leaf"])
async def test_a_deep_backlog_of_large_requests_does_not_keep_more_than_about_its_share(large):
    one_leaf = "leaf" in large
    queues = [Queue("default", order="fair")] if one_leaf else [Queue("big"), Queue("small")]
    hosts = {f"h{n}": 4 for n in range(6)}
    applications = ["small"] if large == "gang" else ["small", "big"]
    async with farm(FakeDriver(), hosts, applications, queues=queues, tick=10) as c:
        for n in range(40):
            if large == "gang":
                await c.add_application(gang(f"g{n}", 2, 2, timeout=9000, queue="big"))
                await c.request(members(f"g{n}", 2, 2, ttl=600 + 70 * (n % 7)))
            else:
                await c.request([member(f"big.{n}", 4, ttl=600 + 70 * (n % 7))])
        await until(5)
        await c.request(member(f"small.{n}", ttl=600 + 30 * (n % 11)) for n in range(100))
        samples = []
        for time in range(1200, 3600, 100):
            await until(time)
            samples.append(used(c, application="small"))
        assert 8 <= sum(samples) / len(samples) <= 16
