"""A VM that fits nowhere is tried again when something could have helped it, and only then."""

import pytest

from tests.runtime.small_cloud import cloud, homes, host, settle, until, vm
from tests.tenants.farm import farm, member
from vmplan import Application, Facts, Gang, Group, Queue, Quota, Tuning
from vmplan.planners.planner import Planner
from vmplan.testing import FakeDriver

NO_RESERVATIONS = Tuning(reserve_for=0)


@pytest.fixture
def tried(monkeypatch):
    """The VMs that cycles have been given."""
    names, decide = set(), Planner.decide

    def noting(self, snapshot, now):
        names.update(record.vm.id for record in snapshot.work.waiting)
        return decide(self, snapshot, now)

    monkeypatch.setattr(Planner, "decide", noting)
    return names


@pytest.mark.parametrize("queues", [[], [Queue("root", preempt=True, preempt_after=1)]])
@pytest.mark.parametrize(
    "options",
    [
        {"requires": {"gpu": "a100"}},
        {"size": 100},
        {"hosts": ["full"]},
        {"requirement": "NAME = full", "groups": [Group.together("pod")]},
        {"conflicts": ["rival.*"]},
        {"beside": ["absent"]},
        {"application": "capped"},
    ],
    ids=str,
)
async def test_vms_that_come_and_go_elsewhere_do_not_have_a_backlog_tried(tried, options, queues):
    running = {"full": [vm("rival.0", 4)], "roomy": [vm("rival.1"), member("capped.0")]}
    settings = {"quotas": [Quota(user="capped", resources={"memory": 1})], "queues": queues}
    async with farm(
        FakeDriver(), {"full": 4, "roomy": 8}, ["capped"], running=running, **settings
    ) as c:
        await c.request(vm(f"old.{i}", **options) for i in range(5))
        await until(10)
        tried.clear()
        await c.request([vm("fresh")])
        assert (await c.wait_for("fresh")).host == "roomy"
        await c.release(["fresh"])
        await until(20)
        assert tried == {"fresh", *(reservation.vm for reservation in c.status().reservations)}
        assert len(tried) <= 2


HELP = {
    "room": ({}, lambda c: c.release(["x"])),
    "a new host": ({}, lambda c: c.add_hosts([host("h2")])),
    "a larger host": ({"size": 6}, lambda c: c.add_hosts([host("h1", 16)])),
    "a smaller neighbour": ({}, lambda c: c.record_facts({"x": Facts(resources={"memory": 1})})),
    "less outside load": ({}, lambda c: c.occupy("h1", {})),
    "a smaller size": ({}, lambda c: c.update([vm("a", 1)])),
    "a label": (
        {"size": 1, "requires": {"k": "v"}},
        lambda c: c.add_hosts([host("h1", 5, labels={"k": "v"})]),
    ),
    "a rival's release": ({"size": 1, "conflicts": ["x"]}, lambda c: c.release(["x"])),
    "a leader": ({"size": 0.5, "beside": ["l"]}, lambda c: c.request([vm("l", 0.5)])),
    "a leader's adoption": (
        {"size": 0.5, "beside": ["l"]},
        lambda c: c.adopt([vm("l", 0.5)], host="h1"),
    ),
}


@pytest.mark.parametrize("tuning", [Tuning(), NO_RESERVATIONS], ids=["reserving", "not reserving"])
@pytest.mark.parametrize("what", HELP)
async def test_a_blocked_vm_starts_as_soon_as_something_helps_it(what, tuning):
    options, help_it = HELP[what]
    async with cloud(FakeDriver(), {"h1": 5}, running={"h1": [vm("x", 3)]}, tuning=tuning) as c:
        await c.occupy("h1", {"memory": 1})
        await c.request([vm("a", **{"size": 2, **options})])
        await until(10)
        assert homes(c)["a"] is None
        await help_it(c)
        await settle()
        assert c.explain("a").state == "running"


async def test_a_rivals_departure_from_its_rack_wakes_a_vm_that_could_not_use_that_host():
    apart = [Group.apart("db", by="rack")]
    async with cloud(FakeDriver()) as c:
        await c.add_hosts(host(name, labels={"rack": "r1"}) for name in ("h1", "h2"))
        await c.adopt([vm("x", groups=apart)], host="h1")
        await c.request([vm("a", groups=apart, hosts=["h2"])])
        await until(10)
        await c.release(["x"])
        await settle()
        assert homes(c) == {"a": "h2"}


@pytest.mark.parametrize(
    "help_it", [lambda c: c.release(["app.0"]), lambda c: c.configure(quotas=[])]
)
async def test_a_vm_over_its_quota_starts_as_soon_as_the_quota_allows(help_it):
    quotas, running = [Quota(user="app", resources={"memory": 1})], {"h1": [member("app.0")]}
    async with farm(FakeDriver(), {"h1": 1, "h2": 1}, ["app"], running=running, quotas=quotas) as c:
        await c.request([member("app.1", hosts=["h2"])])
        await until(10)
        await help_it(c)
        await settle()
        assert homes(c)["app.1"] == "h2"


async def test_room_that_a_reserver_gives_up_goes_to_the_blocked_vm_before_a_fresh_one():
    running = {"h1": [vm("x", 3)], "h2": [vm("y", 4)]}
    async with cloud(FakeDriver(), {"h1": 4, "h2": 4}, running=running) as c:
        await c.request([vm("large", 4)])
        await until(5)
        await c.request([vm("old", hosts=["h1"])])
        await until(10)
        assert c.host("h1").reserved_for == ["large"]
        await c.request([vm("fresh", hosts=["h1"])])
        await c.release(["y"])
        await settle()
        assert homes(c) == {"fresh": None, "large": "h2", "old": "h1", "x": "h1"}


async def test_a_filter_is_asked_again_in_every_cycle_since_its_answer_may_change():
    allowed = set()
    async with cloud(FakeDriver(), {"h1": 8}, filters=[lambda v, hosts: v.id in allowed]) as c:
        await c.request([vm("a")])
        await until(10)
        allowed.add("a")
        await c.idle()
        assert homes(c) == {"a": "h1"}


async def test_a_vm_whose_rule_an_arrival_may_satisfy_is_tried_in_every_cycle():
    async with cloud(FakeDriver(), {"h1": 8}) as c:
        await c.request([vm("a", requirement="RUNNING_VMS > 0")])
        await until(10)
        await c.request([vm("b")])
        await until(12)
        assert homes(c) == {"a": "h1", "b": "h1"}


async def test_an_adoption_wakes_a_vm_whose_rule_an_arrival_may_satisfy():
    async with cloud(FakeDriver(), {"h1": 8}) as c:
        await c.request([vm("a", requirement="RUNNING_VMS > 0")])
        await until(10)
        await c.adopt([vm("b")], host="h1")
        await settle()
        assert homes(c) == {"a": "h1", "b": "h1"}


async def test_an_application_that_begins_to_count_is_no_longer_held_back_by_their_limit():
    queues, running = [Queue("q", applications=1)], {"h1": [member("a.0")]}
    apps = [Application(name, queue="q") for name in "ab"]
    async with farm(FakeDriver(), {"h1": 8}, apps, running=running, queues=queues) as c:
        await c.request([member("b.0")])
        await until(10)
        assert homes(c)["b.0"] is None
        await c.adopt([member("b.1")], host="h1")
        await settle()
        assert homes(c)["b.0"] == "h1"


async def test_the_first_cycle_after_the_retry_time_tries_a_blocked_vm_too(tried):
    async with cloud(FakeDriver(), {"h1": 2}) as c:
        await c.request([vm("a", 3)])
        await until(10)
        tried.clear()
        for time, name, expected in (55, "b", {"b"}), (63, "c", {"a", "b", "c"}):
            await until(time)
            await c.request([vm(name)])
            await settle()
            assert tried == expected


async def test_blocked_followers_get_their_leaders_host_before_a_vm_that_came_between():
    running, tuning = {"h1": [vm("x", 3)]}, NO_RESERVATIONS
    async with cloud(FakeDriver(), {"h1": 3}, running=running, tuning=tuning) as c:
        await c.request([vm("leader"), vm("between")])
        await c.request([vm("second", beside=["leader"]), vm("third", beside=["second"])])
        await until(10)
        await c.release(["x"])
        await settle()
        assert homes(c) == {"between": None, "leader": "h1", "second": "h1", "third": "h1"}


async def test_a_follower_is_in_every_cycle_that_its_reserving_leader_is_in(tried):
    async with cloud(FakeDriver(), {"h1": 4, "h2": 1}, running={"h1": [vm("x", 3)]}) as c:
        await c.request([vm("leader", 2), vm("follower", beside=["leader"])])
        await until(10)
        tried.clear()
        await c.request([vm("fresh")])
        await settle()
        assert tried == {"fresh", "leader", "follower"}


async def test_a_vm_is_left_out_from_its_first_try_until_it_may_reserve(tried):
    async with cloud(FakeDriver(), {"h1": 4}, running={"h1": [vm("x", 2)]}) as c:
        await c.request([vm("large", 4)])
        await until(1)
        tried.clear()
        await c.request([vm("fresh")])
        await until(1.9)
        assert tried == {"fresh"}
        await until(2.1)
        assert c.host("h1").reserved_for == ["large"]


@pytest.mark.parametrize("tight", ["host", "quota"])
async def test_what_a_cycle_counted_for_both_a_member_and_its_placeholder_is_offered_again(tight):
    async with cloud(FakeDriver(None), {"h0": 1, "h1": 2}) as c:
        await c.pause()
        limit = {"memory": 3 if tight == "quota" else 9}
        await c.configure(quotas=[Quota(user="ann", resources=limit)])
        await c.add_application(Application("side", user="ann"))
        gang = Gang(count=2, resources={"memory": 1})
        await c.add_application(Application("job", user="ann", gang=gang))
        await c.request([vm("a", application="job"), vm("b", application="job")])
        await settle()
        await c.request([vm("other", priority=-1, application="side")])
        await settle()
        await c.add_hosts([host("h2", 2 if tight == "host" else 9)])
        await c.fence("h1")
        await settle()
        assert sorted(map(str, homes(c).values())) == ["h0", "h2", "h2"]
