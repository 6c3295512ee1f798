"""A guarantee holds for each resource by itself. Queue b asks, and queue a has the room."""

import pytest

from tests.runtime.small_cloud import homes, until
from tests.tenants.farm import farm, gang, member, members, memory, named
from vmplan import VM, Application, Host, Queue
from vmplan.testing import FakeDriver


def owned(name, cpu, gpu=0):
    return VM(name, {"cpu": cpu, "gpu": gpu}, application=name[0])


async def stopped(cpus, running, requests, a, b):
    driver = FakeDriver(5)
    queues = [Queue("a", guarantee=a, preempt=True), Queue("b", guarantee=b, preempt=True)]
    async with farm(driver, {}, "ab", queues=queues) as c:
        await c.add_hosts([Host("h1", {"cpu": cpus, "gpu": 2})])
        await c.adopt(running, host="h1")
        await c.request(requests)
        await until(2000)
        return named(driver, "poweroff")


@pytest.mark.parametrize(
    ("cpus", "a", "b", "expected"),
    [
        pytest.param(64, {}, {"cpu": 4, "gpu": 1}, 1, id="b borrows cpu"),
        pytest.param(12, {}, {"cpu": 4, "gpu": 1}, 1, id="b borrows cpu, which lacks too"),
        pytest.param(64, {"cpu": 8}, {"gpu": 1}, 1, id="a is within its cpu"),
        pytest.param(12, {"cpu": 8}, {"gpu": 1}, 0, id="b would borrow a's guaranteed cpu"),
        pytest.param(64, {"gpu": 2}, {"gpu": 1}, 0, id="a is within its gpus"),
        pytest.param(64, {}, {"cpu": 32}, 1, id="b is short of all that it is guaranteed"),
        pytest.param(64, {"cpu": 8}, {"cpu": 32}, 0, id="b lacks nothing that it is guaranteed"),
    ],
)
async def test_a_queue_takes_back_its_gpus(cpus, a, b, expected):
    running = [owned("b.old", 8), owned("a.0", 2, 1), owned("a.1", 2, 1)]
    assert await stopped(cpus, running, [owned("b.0", 2, 1)], a, b) == ["a.1"] * expected


async def test_queues_with_opposite_guarantees_do_not_evict_each_other_in_turn():
    waiting = [owned(f"{name}.{n}", 4, 2) for name in "ab" for n in range(3)]
    assert len(await stopped(4, [owned("a.old", 4, 2)], waiting, {"cpu": 2}, {"gpu": 1})) <= 1


async def test_room_is_not_lent_while_a_queue_waits_to_take_it_back():
    driver = FakeDriver(5)
    queues = [Queue("a"), Queue("b", guarantee={"cpu": 1, "gpu": 2}, preempt=True)]
    async with farm(driver, {}, "ab", queues=queues) as c:
        await c.add_hosts([Host("h1", {"cpu": 64, "gpu": 1})])
        await c.adopt([owned("b.old", 8)], host="h1")
        await c.request([owned("a.0", 1, 1), owned("b.0", 1, 1)])
        await until(200)
        assert [action.vm for action in driver.sent] == ["b.0"]


@pytest.mark.parametrize(
    ("b", "time", "why"),
    [
        ({}, 60, "it preempts nobody: queue b is owed nothing"),
        ({"gpu": 1}, 10, "queue b is short of its guarantee of gpu, so it may preempt in 20s"),
        ({"gpu": 1}, 60, "but no VMs that may be evicted make room for it"),
    ],
)
async def test_explain_says_why_a_request_has_not_preempted(b, time, why):
    queues = [Queue("a", guarantee={"gpu": 2}), Queue("b", guarantee=b, preempt=True)]
    async with farm(FakeDriver(), {}, "ab", queues=queues) as c:
        await c.add_hosts([Host("h1", {"cpu": 8, "gpu": 2})])
        await c.adopt([owned("a.0", 1, 2)], host="h1")
        await c.request([owned("b.0", 1, 1)])
        await until(time)
        last = c.explain("b.0").reasons[-1]
        assert (last.kind, why in last.message) == ("preemption", True)


@pytest.mark.parametrize("limit", ["host", "maximum"])
@pytest.mark.parametrize("as_a_gang", [False, True])
@pytest.mark.parametrize(("ttl", "evicts"), [(33, False), (59, False), (70, True)])
async def test_nobody_is_evicted_for_room_that_a_ttl_soon_frees(limit, as_a_gang, ttl, evicts):
    driver, asking = FakeDriver(), gang("b", 2, 1, timeout=900, queue="p.b")
    queues = [Queue("p.a"), Queue("p.b", guarantee=memory(2), preempt=True)]
    queues.append(Queue("p", maximum=memory(4) if limit == "maximum" else {}))
    running = {"h1": [member("a.short", 2, ttl=ttl), member("a.long", 2)]}
    hosts = {"h1": 4 if limit == "host" else 64}
    async with farm(driver, hosts, "a", running=running, queues=queues) as c:
        await c.add_application(asking if as_a_gang else Application("b", queue="p.b"))
        await c.request(members("b", 2) if as_a_gang else members("b", 1, 2))
        await until(31 if evicts else ttl + 1)
        assert (named(driver, "poweroff"), homes(c)["b.0"]) == (["a.long"] * evicts, "h1")


@pytest.mark.parametrize(
    ("ends", "stopped"), [([50], ["a.long"]), ([45, 46], []), ([45, 46, 47], [])]
)
async def test_requests_share_the_room_of_the_ttls_and_count_none_of_it_twice(ends, stopped):
    driver, queues = FakeDriver(), [Queue("a"), Queue("b", guarantee=memory(4), preempt=True)]
    running = [*(member(f"a.{end}", 2, ttl=end) for end in ends), member("a.long", 2)]
    hosts = {"h1": 2 * len(running)}
    async with farm(driver, hosts, "ab", running={"h1": running}, queues=queues) as c:
        await c.request(members("b", 2, 2))
        await until(31)
        waits = c.explain("b.0").causes[-1]
        assert f"within 29s; that of a.{ends[0]} ends in {ends[0] - 31}s" in waits
        assert named(driver, "poweroff") == stopped
