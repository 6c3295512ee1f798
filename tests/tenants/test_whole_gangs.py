"""A gang reserves, preempts, is preempted and recovers as one thing."""

import pytest

from tests.runtime.small_cloud import books, homes, host, kinds, now, settle, until, vm, where
from tests.tenants.farm import farm, gang, member, members, memory, named, placeholders
from vmplan import Application, Gang, Group, Queue, Quota, TaskGroup
from vmplan.planners.backtracking import Way
from vmplan.planners.placement.reservations import Reservations
from vmplan.planners.tenancy.gathering import Gathering
from vmplan.testing import FakeDriver, MemoryStore

THREE = {"h1": 4, "h2": 4, "h3": 4}


def queues(a=0, b=4):
    guarantees = {"a": a, "b": b}
    return [Queue(q, guarantee=memory(n), preempt=True) for q, n in guarantees.items()]


async def start(c, name, count, size, **options):
    await c.add_application(gang(name, count, size, **{"hard": True, "timeout": 900, **options}))
    await c.request(members(name, count, size))
    await c.idle()


def running(c, name):
    return len(c.find(state="running", application=name))


@pytest.mark.parametrize("held_first", [False, True])
async def test_a_hard_gang_whose_rules_leave_one_member_out_starts_none(held_first):
    driver = FakeDriver()
    async with farm(driver, {"h1": 8, "h2": 8}, [gang("g", 3, 2, hard=True)]) as c:
        await (c.idle() if held_first else settle())
        await c.request(members("g", 3, 2, groups=[Group.apart("g")]))
        await until(30)
        assert (driver.sent, books(c, "h1")) == ([], (0, 0))
        assert "the hosts hold only 2 of its 3" in str(c.explain("g.0"))
        await c.add_hosts([host("h3")])
        await c.idle()
        assert sorted(homes(c).values()) == ["h1", "h2", "h3"]


async def test_a_gangs_members_follow_their_soft_rules_and_preferences():
    async with farm(FakeDriver(), THREE, [gang("g", 3, 1)], policy="pack") as c:
        await c.idle()
        apart = [Group.apart("g", hard=False)]
        await c.request([member("g.0", prefers=["h3"]), *members("g", 3, groups=apart)[1:]])
        await c.idle()
        assert (homes(c)["g.0"], homes(c)["g.1"] != homes(c)["g.2"]) == ("h3", True)


async def test_a_placeholder_leaves_a_host_that_loses_its_label():
    workers = TaskGroup("w", 1, memory(4), requires={"gpu": "yes"})
    async with farm(FakeDriver()) as c:
        await c.add_hosts(host(name, 4, labels={"gpu": "yes"}) for name in ("h1", "h2"))
        await c.add_application(Application("g", gang=Gang(task_groups=[workers])))
        await c.idle()
        await c.add_hosts([host("h1", 4)])
        await c.idle()
        assert (books(c, "h1"), books(c, "h2")) == ((0, 0), (0, 4))


async def test_a_gang_reserves_the_hosts_that_its_members_do_not_fit_yet_also_across_a_restart():
    driver, store = FakeDriver(), MemoryStore()
    small = {name: [vm(f"{name}.{n}", 2) for n in range(2)] for name in ("h1", "h2")}
    async with farm(driver, {"h1": 4, "h2": 4}, running=small, store=store) as c:
        await start(c, "g", 2, 4)
    async with farm(driver, store=store) as c:
        await c.request([vm("late", 2)])
        await c.release(["h1.0", "h2.0"])
        await until(10)
        assert (c.host("h1").reserved_for, kinds(c, "g.0")[-1]) == (["gang g"], "reserved")
        assert c.explain("g.0").causes[0] == "h1 lacks 2 MiB memory, h2 lacks 2 MiB memory"
        assert "is reserved for gang g" in c.explain("late").summary
        await c.release(["h1.1", "h2.1"])
        await c.idle()
        assert named(driver, "deploy") == ["g.0", "g.1"]


async def test_a_gang_lets_its_room_go_when_the_rest_cannot_be_expected():
    async with farm(FakeDriver(), THREE, running={"h1": [vm("fixture")]}) as c:
        await start(c, "g", 3, 4, timeout=4000)
        await c.request([vm("late", 4)])
        assert ((await c.wait_for("late")).state, now()) == ("running", pytest.approx(300, abs=1))
        assert (placeholders(c, "g"), kinds(c, "g.0")[-1]) == ({"pending": 3}, "unreserved")


@pytest.mark.parametrize(("spare", "evicted"), [(4, 2), (8, 0)])
async def test_a_gang_preempts_for_all_its_members_or_for_none(spare, evicted):
    driver, full = FakeDriver(5), {name: [member(f"a.{name}", 4)] for name in THREE}
    async with farm(driver, THREE, "a", running=full, queues=queues(a=spare)) as c:
        await start(c, "g", 2, 4, queue="b")
        await until(200)
        order = [action.operation for action in driver.sent if action.operation != "poweroff"]
        assert order == ["terminate"] * evicted + ["deploy"] * evicted
        assert (running(c, "g"), running(c, "a")) == (evicted, 3 - evicted)


async def test_a_gang_preempts_under_a_shared_maximum():
    tree = [
        Queue("p", maximum=memory(8), preempt=True),
        Queue("p.a"),
        Queue("p.b", guarantee=memory(4)),
    ]
    async with farm(
        FakeDriver(5), {"h1": 64}, "a", running={"h1": members("a", 4, 2)}, queues=tree
    ) as c:
        await start(c, "g", 2, 2, queue="p.b")
        await until(200)
        assert (running(c, "g"), running(c, "a")) == (2, 2)


@pytest.mark.parametrize(
    ("loose", "guarantee", "stopped"),
    [(True, 0, ["a.0"]), (False, 0, ["g.0", "g.1"]), (False, 4, [])],
    ids=["a loose VM first", "else the whole gang", "not below its guarantee"],
)
async def test_a_gang_is_preempted_whole_or_not_at_all(loose, guarantee, stopped):
    driver, first = FakeDriver(5), member("a.0", 4) if loose else vm("nobodys", 4)
    async with farm(driver, THREE, "ab", running={"h1": [first]}, queues=queues(guarantee)) as c:
        await start(c, "g", 2, 4, queue="a")
        await c.request([member("b.0", 4)])
        await until(200)
        assert sorted(named(driver, "poweroff")) == stopped


@pytest.mark.parametrize("stop", [36, 43, 100])
async def test_a_preempted_hard_gang_starts_again_only_as_a_whole_however_long_that_takes(stop):
    driver, store, sizes = FakeDriver(5), MemoryStore(), {"h1": 4, "h2": 4}
    async with farm(driver, sizes, "b", queues=queues(), store=store) as c:
        await start(c, "g", 2, 4, queue="a", timeout=60)
        await c.request([member("b.0", 4)])
        await until(stop)
    async with farm(driver, store=store) as c:
        await until(1000)
        assert (running(c, "g"), where(c, "b.0")[0]) == (0, "running")
        assert "starts again as a whole" in c.explain("g.0").summary
        await c.release(["b.0"])
        await c.idle()
        assert (running(c, "g"), c.application("g").state) == (2, "running")


async def test_a_preempted_gang_that_is_released_holds_nothing():
    async with farm(FakeDriver(5), {"h1": 4, "h2": 4}, "b", queues=queues()) as c:
        await start(c, "g", 2, 4, queue="a")
        await c.request([member("b.0", 4)])
        await until(100)
        await c.release(["g.0", "g.1"])
        await until(200)
        assert (c.application("g").state, c.status().reservations) == ("completed", [])


async def test_a_gang_runs_on_if_the_member_in_the_way_can_migrate():
    driver = FakeDriver(5)
    async with farm(driver, {"h1": 4, "h2": 4}, "b", queues=queues()) as c:
        await start(c, "g", 2, 2, queue="a")
        await c.request([member("b.0", 4)])
        await until(200)
        assert (named(driver, "poweroff"), running(c, "g"), running(c, "b")) == ([], 2, 1)


@pytest.mark.parametrize("quota", [False, True])
async def test_a_member_that_loses_its_host_has_first_claim_on_room(quota):
    quotas = [Quota(user="u", resources=memory(8))] * quota
    old = Application("old", user="u")
    async with farm(FakeDriver(), {"h1": 4, "h2": 4}, [old], quotas=quotas) as c:
        await c.request([member("old.first")])
        await c.release(["old.first"])
        await start(c, "g", 2, 4)
        await c.add_application(old)
        await c.request([member("old.0", 4)])
        await until(400)
        await c.fence(lost := homes(c)["g.1"])
        await until(500)
        await c.undrain(lost)
        await c.idle()
        assert (homes(c)["g.1"], homes(c)["old.0"]) == (lost, None)


@pytest.mark.parametrize(
    ("other", "starts"),
    [
        (vm("x", 4), False),
        (vm("x", 4, priority=1), True),
        (vm("x", 4, ttl=500), True),
        (vm("x", 4, ttl=1500), False),
        (member("b.x", 4), True),
    ],
    ids=["an equal", "a higher priority", "a short ttl", "a long ttl", "a guarantee"],
)
async def test_the_room_that_a_gang_has_gathered_yields_to(other, starts):
    blocker = {"h1": [vm("nobodys", 4, ttl=1000)]}
    async with farm(FakeDriver(), THREE, "b", running=blocker, queues=queues()) as c:
        await start(c, "g", 3, 4, queue="a", timeout=2000)
        assert placeholders(c, "g") == {"held": 2, "pending": 1}
        await c.request([other])
        await until(10)
        assert (homes(c)[other.id] is not None) is starts
        assert f"holds room for {1 if starts else 2} of 3" in c.explain("g.0").summary


async def test_a_gang_holds_no_hosts_for_a_ttl_that_is_hours_away():
    async with farm(FakeDriver(), THREE, running={"h1": [vm("x", 1, ttl=72_000)]}) as c:
        await start(c, "g", 3, 4, timeout=86_400)
        await c.request([vm("late", 4)])
        assert ((await c.wait_for("late")).state, now()) == ("running", pytest.approx(300, abs=1))


async def test_gangs_that_want_different_hosts_gather_side_by_side():
    async with farm(
        FakeDriver(), {"h1": 4, "h2": 4}, running={"h1": [vm("x")], "h2": [vm("y")]}
    ) as c:
        for name, pin in ("g", "h1"), ("k", "h2"):
            await c.add_application(gang(name, 2, 2))
            await c.request(members(name, 2, 2, pin=pin))
        await c.idle()
        assert [each.reserved_for for each in c.hosts()] == [["gang g"], ["gang k"]]


async def test_a_member_that_cannot_be_stopped_costs_the_others_one_restart_at_most():
    driver = FakeDriver(5)
    async with farm(driver, THREE, "b", queues=queues()) as c:
        await start(c, "g", 3, 4, queue="a")
        driver.failing["g.1"] = "it hangs"
        await c.request([member("b.0", 4, hosts=[homes(c)["g.1"]])])
        await until(1000)
        stops = named(driver, "poweroff")
        assert (stops.count("g.0"), stops.count("g.1") > 5, running(c, "g")) == (1, True, 3)


async def test_a_preemption_that_is_called_off_midway_still_restarts_the_gang_whole():
    driver = FakeDriver(5)
    async with farm(driver, {"h1": 3}, "b", queues=queues()) as c:
        await start(c, "g", 3, 1, queue="a")
        await c.request([member("b.0", 3)])
        while not named(driver, "poweroff"):
            await until(now() + 1)
        await c.release(["b.0"])
        await until(300)
        assert (sorted(named(driver, "terminate")), running(c, "g")) == (["g.0", "g.1", "g.2"], 3)


async def test_a_hard_gang_that_runs_without_a_member_says_so():
    async with farm(FakeDriver(failing={"g.1": "no image"}), THREE) as c:
        await start(c, "g", 2, 4)
        await c.wait_for("g.1")
        assert c.status().alerts == {"gang g": "it runs without g.1 (parked)"}
        assert c.application("g").detail == "it runs without g.1 (parked)"
        await c.release(["g.1"])
        assert c.status().alerts == {}


@pytest.mark.parametrize(
    ("count", "size", "pending"), [(0, 2, 6), (2, 2, 6), (3, 1, 6), (3, 2, 6), (4, 2, 8), (3, 3, 9)]
)
async def test_a_member_and_its_placeholder_are_pending_once(count, size, pending):
    async with farm(FakeDriver(), {"h1": 1}, [gang("g", 3, 2, hard=True)]) as c:
        await c.request(members("g", count, size))
        await settle()
        usages = c.account(user="u"), c.account(queue="root"), c.application("g").usage
        assert [usage.pending for usage in usages] == [memory(pending)] * 3


async def test_a_member_whose_placeholder_has_a_host_is_not_pending_while_its_gang_waits():
    async with farm(FakeDriver(), {"h1": 4, "h2": 2}, running={"h2": [vm("x", 2)]}) as c:
        await c.add_application(gang("g", 3, 2))
        await c.request(members("g", 3, 2))
        await settle()
        account = c.account(user="u")
        assert (account.assumed, account.pending) == (memory(4), memory(2))


async def test_cycles_that_only_wake_each_other_slow_down(monkeypatch):
    def swap_hosts(self, gang, *, limited):
        rows.append(len(rows) % 2)
        return self.on_hosts(gang, Way([rows[-1]] * 2, [()] * 2), anew=False)

    rows, running = [], {"h1": [vm("x", 2)], "h2": [vm("y", 2)]}
    monkeypatch.setattr(Gathering, "reserve", swap_hosts)
    async with farm(FakeDriver(), {"h1": 2, "h2": 2}, [], running=running) as c:
        await c.add_application(gang("g", 2, 1))
        await until(10)
        assert 10 < len(rows) < 20


async def test_cycles_that_only_ask_for_another_slow_down(monkeypatch):
    cycles = []
    monkeypatch.setattr(Reservations, "over_bound", property(lambda _: not cycles.append(1)))
    async with farm(FakeDriver(), {"h1": 2}, [], running={"h1": [vm("x", 2)]}) as c:
        await c.request([vm("waits", 2, pin="h1")])
        await until(10)
        assert 10 < len(cycles) < 20
