"""Room that is held under a queue's maximum or a quota."""

import pytest

from tests.runtime.small_cloud import homes, host, kinds, settle, until
from tests.tenants.farm import farm, gang, member, members, memory, named
from vmplan import Application, Controller, Group, Queue, Quota
from vmplan.testing import FakeDriver, MemoryStore

APPS = [Application(name, user="u", groups=["dev"], queue="p.q") for name in "ab"]
LIMITS = {
    "queue p.q": {"queues": [Queue("p.q", maximum=memory(4))]},
    "queue p": {"queues": [Queue("p", maximum=memory(4)), Queue("p.q")]},
    "user u": {"queues": [Queue("p.q")], "quotas": [Quota(user="u", resources=memory(4))]},
    "group dev": {"queues": [Queue("p.q")], "quotas": [Quota(group="dev", resources=memory(4))]},
}


def limited(driver, running, limit="queue p.q", **settings):
    return farm(driver, {"h1": 64}, APPS, running={"h1": running}, **LIMITS[limit], **settings)


@pytest.mark.parametrize("limit", LIMITS)
async def test_a_large_vm_gets_the_room_that_comes_free_also_across_a_restart(limit):
    driver, store = FakeDriver(), MemoryStore()
    async with limited(driver, members("a", 4), limit, store=store) as c:
        await c.request([member("b.big", 3)])
        await until(3)
    async with farm(driver, store=store) as c:
        await c.release(["a.0"])
        await c.request([member("a.new")])
        await settle()
        assert [(r.vm, r.host, r.limit) for r in c.status().reservations] == [
            ("b.big", None, limit)
        ]
        assert f"under the limit of {limit} is reserved for b.big" in c.explain("a.new").summary
        assert kinds(c, "b.big") == ["quota", "reserved"]
        await c.release(["a.1", "a.2"])
        await c.idle()
        assert named(driver, "deploy") == ["b.big"]


@pytest.mark.parametrize(
    ("options", "starts"),
    [({}, False), ({"priority": 1}, True), ({"ttl": 500}, True), ({"ttl": 1500}, False)],
)
async def test_it_yields_to_priority_and_to_a_ttl_that_ends_in_time(options, starts):
    async with limited(FakeDriver(), [member("a.0", 2, ttl=1000)]) as c:
        await c.request([member("b.big", 4)])
        await until(3)
        await c.request([member("a.new", **options)])
        await settle()
        assert (homes(c)["a.new"] == "h1") is starts


@pytest.mark.parametrize("end", ["lapse", "release"])
async def test_the_room_goes_to_others_as_soon_as_the_reservation_ends(end):
    async with limited(FakeDriver(), [member("a.0", 2)]) as c:
        await c.request(members("b", 5, 4))
        await until(3)
        await c.request([member("a.new")])
        await until(300)
        assert homes(c)["a.new"] is None
        await (until(303) if end == "lapse" else c.release(f"b.{n}" for n in range(5)))
        await settle()
        assert homes(c)["a.new"] == "h1"


@pytest.mark.parametrize("big", [member("b.big", 5), member("b.big", 4, pin="nowhere")])
async def test_a_vm_that_could_never_start_reserves_nothing(big):
    async with limited(FakeDriver(), [member("a.0", 2)]) as c:
        await c.request([big])
        await until(3)
        assert c.status().reservations == []


async def test_a_user_over_a_quota_holds_nothing_under_the_queues_maximum():
    queues, quotas = [Queue("q", maximum=memory(8))], [Quota(user="a", resources=memory(6))]
    apps = [Application(name, user=name, queue="q") for name in "ab"]
    running = {"h1": [member("a.0", 2)]}
    async with farm(
        FakeDriver(), {"h1": 64}, apps, running=running, queues=queues, quotas=quotas
    ) as c:
        await c.request([member("a.big", 5)])
        await until(3)
        await c.request([member("b.0", 6)])
        await settle()
        assert ([r.limit for r in c.status().reservations], homes(c)["b.0"]) == (["user a"], "h1")


async def test_a_vm_that_has_reserved_a_host_keeps_its_room_under_the_limit():
    running = {"h1": [member("a.0")]}
    async with farm(
        FakeDriver(), {"h1": 3, "h2": 2}, APPS, running=running, **LIMITS["user u"]
    ) as c:
        await c.request([member("b.big", 3)])
        await until(3)
        await c.request([member("a.new", 2)])
        await c.release(["a.0"])
        await c.idle()
        assert homes(c) == {"a.new": None, "b.big": "h1"}


async def test_a_gang_reserves_under_a_limit_and_holds_no_host_meanwhile():
    driver = FakeDriver()
    async with limited(driver, members("a", 4)) as c:
        await c.add_application(gang("g", 2, 2, queue="p.q"))
        await c.request([*members("g", 2, 2), member("a.new")])
        for n in range(4):
            await until(5 * n + 5)
            assert [(r.vm, r.host) for r in c.status().reservations] == [("gang g", None)]
            await c.release([f"a.{n}"])
        await c.idle()
        assert named(driver, "deploy") == ["g.0", "g.1"]


@pytest.mark.parametrize(("used", "seconds"), [(990, 86_400), (980, 300)])
async def test_a_trial_that_holds_little_of_its_limit_lasts_a_day(used, seconds):
    time, queues = 1e6, [Queue("p.q", maximum=memory(1000))]
    async with Controller.open(
        ":memory:", FakeDriver(), clock=lambda: time, queues=queues, tick=None
    ) as c:
        await c.add_hosts([host("h1", 2000)])
        for app in APPS:
            await c.add_application(app)
        await c.adopt([member("a.0", used)], host="h1")
        await c.request([member("b.big", 50)])
        time = began = time + 10
        await c.idle()
        await c.request([member("a.new")])
        while homes(c)["a.new"] is None and time < began + 2 * seconds:
            time += 300
            await c.idle()
        assert time - began == seconds


async def test_nor_does_a_user_who_is_over_both():
    queues, quotas = [Queue("q", maximum=memory(8))], [Quota(user="a", resources=memory(6))]
    apps = [Application(name, user=name, queue="q") for name in "ab"]
    running = {"h1": [member("a.0", 4)]}
    async with farm(
        FakeDriver(), {"h1": 64}, apps, running=running, queues=queues, quotas=quotas
    ) as c:
        await c.request([member("a.big", 6)])
        await until(3)
        await c.request([member("b.0", 4)])
        await settle()
        assert homes(c)["b.0"] == "h1"


async def test_what_one_large_vm_leaves_over_goes_to_the_next_and_not_to_a_small_one():
    async with limited(FakeDriver(), [member("a.0", 4)]) as c:
        await c.request([*members("b", 2, 3), member("b.small")])
        await until(3)
        await c.release(["a.0"])
        await c.idle()
        assert homes(c) == {"b.0": "h1", "b.1": None, "b.small": None}


async def test_a_vm_that_is_larger_than_its_limit_is_told_so():
    async with limited(FakeDriver(), []) as c:
        await c.request([member("b.big", 5)])
        assert c.explain("b.big").causes == [
            "it cannot start until the limit of queue p.q is raised"
        ]


async def test_vms_that_only_keep_apart_do_not_pass_an_older_request_with_their_first():
    apart = [Group.apart("web")]
    async with limited(FakeDriver(), [member("a.0", 4)]) as c:
        await c.add_hosts([host("h2", 64)])
        await c.request([member("b.first", groups=apart), member("b.big", 4)])
        await c.request([member("b.late", 2, groups=apart)])
        await until(3)
        await c.release(["a.0"])
        await c.idle()
        assert [name for name, where in homes(c).items() if where] == ["b.first"]


async def test_an_overdue_request_gets_its_room_although_smaller_shares_never_stop_asking():
    queues = [Queue("p.q", maximum=memory(6), order="fair")]
    running = {"h1": [member("b.0", 4)]}
    async with farm(FakeDriver(), {"h1": 64}, APPS, running=running, queues=queues) as c:
        await c.request(members("a", 4, ttl=100))
        await until(3)
        await c.request([member("b.big", 2)])
        for second in range(0, 1000, 10):
            await until(second + 5)
            if len(c.find(state="waiting", application="a")) < 4:
                await c.request([member(f"a.at{second}", ttl=70 + second % 30)])
        assert homes(c)["b.big"] == "h1"
