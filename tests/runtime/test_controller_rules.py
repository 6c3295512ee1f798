"""Rules about hosts and about other VMs: hard and soft, at placement and after things change."""

import re

import pytest

from tests.runtime.small_cloud import cloud, homes, host, kinds, racked, sent, settle, until, vm
from vmplan import Action, Group, InputError, Plan
from vmplan.testing import FakeDriver, MemoryStore

THREE = {"h1": 8, "h2": 8, "h3": 8}


@pytest.mark.case("P3")
async def test_vms_that_conflict_take_a_host_each_and_the_rest_wait():
    async with cloud(FakeDriver(), THREE) as c:
        await c.request(vm(f"web.{i}", conflicts=["web.*"]) for i in range(5))
        await c.idle()
        assert list(homes(c).values()) == ["h1", "h2", "h3", None, None]


@pytest.mark.case("P4")
@pytest.mark.case("R19")
@pytest.mark.parametrize("declarer", ["p", "q"])
@pytest.mark.parametrize("position", range(3))
async def test_each_pattern_of_either_side_separates_both(declarer, position):
    patterns = ["x", "y*"]
    patterns.insert(position, "[pq]")
    p, q = (vm(name, conflicts=patterns * (name == declarer)) for name in "pq")
    async with cloud(FakeDriver(), {"h1": 8}, running={"h1": [p]}) as c:
        await c.request([q])
        await c.idle()
        assert homes(c) == {"p": "h1", "q": None}
        assert c.explain("q").summary == "no host can take it: it conflicts with p on h1"
        await c.release(["p"])
        await settle()
        assert homes(c) == {"q": "h1"}


@pytest.mark.case("P5")
async def test_followers_go_with_their_leaders_even_after_a_host_is_lost():
    async with cloud(FakeDriver(1), THREE) as c:
        await c.request(vm(f"f{i}", beside=[f"l{i}"]) for i in range(3))
        await c.request(vm(f"l{i}") for i in range(3))
        for lost in None, "h2":
            if lost:
                await c.decommission(lost, fenced=True)
            await c.idle()
            found = homes(c)
            assert all(found[f"f{i}"] == found[f"l{i}"] not in (None, lost) for i in range(3))
            assert len(set(found.values())) == 3 - bool(lost)


async def test_a_follower_does_not_start_if_its_leader_fails_to():
    driver = FakeDriver(1, failing={"leader": "no disk"})
    async with cloud(driver, THREE) as c:
        await c.request([vm("leader"), vm("follower", beside=["leader"])])
        await until(600)
        assert {action.vm for action in driver.sent} == {"leader"}
        assert "must be beside leader, which has no host" in c.explain("follower").summary


@pytest.mark.case("P7")
@pytest.mark.parametrize(
    ("labels", "requires", "placed"),
    [
        ({"tier": "gold"}, {"tier": ["gold", "silver"]}, True),
        ({"tier": "gold"}, {"tier": "silver"}, False),
        ({"tier": "gold", "region": "east"}, {"region": "east", "tier": "silver"}, False),
        ({}, {"tier": "silver"}, False),
    ],
)
async def test_every_required_label_must_have_one_of_its_values(labels, requires, placed):
    async with cloud(FakeDriver()) as c:
        await c.add_hosts([host("h1", labels=labels)])
        await c.request([vm("a", requires=requires)])
        await c.idle()
        assert homes(c) == {"a": "h1" if placed else None}


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([Group.apart("g")] * 6, "a1 a2 b1 b2 bare -"),
        ([Group.apart("g", by="rack")] * 3, "a1 b1 -"),
        ([Group.apart("g", by="rack", limit=2)] * 5, "a1 a2 b1 b2 -"),
        ([Group.apart("g", by="rack", domain=d) for d in "xyxzy"], "a1 b1 a2 - b2"),
        ([Group.apart("g", by="rack", hard=False)] * 3, "a1 b1 a2"),
        ([Group.together("g")] * 3, "a1 a1 -"),
        ([Group.together("g", by="rack")] * 5, "a1 a2 a1 a2 -"),
        ([Group.together("g", hard=False)] * 3, "a1 a1 a2"),
    ],
    ids=str,
)
async def test_a_group_keeps_together_or_apart_and_still_does_after_a_restart(groups, expected):
    driver, store = FakeDriver(), MemoryStore()
    *first, last = (vm(f"v{i}", 4, groups=[group]) for i, group in enumerate(groups))
    async with cloud(driver, {"bare": 8}, store=store) as c:
        await c.add_hosts(racked(a1="a", a2="a", b1="b", b2="b"))
        await c.request(first)
        await c.idle()
    async with cloud(driver, store=store) as c:
        await c.request([last])
        await c.idle()
        assert " ".join(home or "-" for home in homes(c).values()) == expected


async def test_a_member_that_migrates_within_a_rack_counts_there_once():
    groups = [Group.apart("g", by="rack", limit=2)]
    async with cloud(FakeDriver(slow={"x": None})) as c:
        await c.add_hosts(racked(a1="a", a2="a", a3="a"))
        await c.adopt([vm("x", groups=groups)], host="a1")
        await c.submit(Plan([Action.migrate("x", source="a1", host="a2")]))
        await c.request(vm(name, groups=groups) for name in "yz")
        await settle()
        assert homes(c) == {"x": "a1", "y": "a3", "z": None}


async def test_a_group_starts_in_a_rack_that_has_room_for_all_its_members():
    async with cloud(FakeDriver()) as c:
        await c.add_hosts(racked(a1="a", b1="b", b2="b"))
        await c.request(vm(f"v{i}", 5, groups=[Group.together("g", by="rack")]) for i in range(2))
        await c.idle()
        assert homes(c) == {"v0": "b1", "v1": "b2"}


@pytest.mark.parametrize(
    "rule",
    [
        {"pin": "h2"},
        {"hosts": ["h2"]},
        {"requires": {"rack": "b"}},
        {"requirement": 'RACK = "b"'},
        {"beside": ["big"]},
        {"conflicts": ["small"]},
    ],
    ids=str,
)
async def test_a_soft_rule_holds_while_it_can_and_then_its_breach_is_shown(rule):
    driver, store = FakeDriver(), MemoryStore()
    async with cloud(driver, store=store) as c:
        await c.add_hosts(racked(h1="a", h2="b"))
        await c.adopt([vm("small")], host="h1")
        await c.adopt([vm("big", 6)], host="h2")
        await c.request([*(vm(n, 2, soft=list(rule), **rule) for n in "ab"), vm("c", 2, **rule)])
        await until(5)
    async with cloud(driver, store=store) as c:
        assert [homes(c)[name] for name in "abc"] == ["h2", "h1", None]
        shown = sorted(trouble.vm for trouble in c.status().breaches)
        assert shown == ["b", *rule.get("conflicts", ())]
        assert c.explain("b").causes[0].startswith("it breaks a soft rule: it")


async def test_expressions_see_the_earlier_choices_and_do_not_drive_their_vm_out():
    driver = FakeDriver()
    async with cloud(driver, THREE) as c:
        rules = {"requirement": "FREE_MEM > 5000 & NAME != h3", "rank": "RUNNING_VMS"}
        await c.request(vm(f"v{i}", 2, **rules) for i in range(5))
        await until(200)
        assert list(homes(c).values()) == ["h1", "h1", "h2", "h2", None]
        assert (len(driver.sent), c.status().breaches, kinds(c, "v4")[0]) == (4, [], "requirement")


async def test_a_vm_that_a_new_label_rules_out_is_migrated_once_it_has_somewhere_to_go():
    driver, store = FakeDriver(), MemoryStore()
    async with cloud(driver, store=store) as c:
        await c.add_hosts(racked(h1="a", h2="b"))
        await c.adopt([vm("x", requires={"rack": "a"}), vm("f", beside=["x"])], host="h1")
        await c.add_hosts(racked(h1="c"))
        await until(5)
        assert (sent(driver), kinds(c, "x")[:2]) == ([], ["breach", "requires"])
    async with cloud(driver, store=store) as c:
        await c.add_hosts(racked(h2="a"))
        await until(10)
        assert (sent(driver), c.status().breaches) == (["migrate x h2", "migrate f h2"], [])


async def test_a_rule_that_broke_during_another_operation_is_mended_after_it():
    driver = FakeDriver(20)
    async with cloud(driver, THREE, running={"h1": [vm("a")]}) as c:
        await c.submit(Plan([Action.poweroff("a", host="h1")]))
        await c.update([vm("a", pin="h3")])
        await until(50)
        assert sent(driver) == ["poweroff a h1", "migrate a h3"]


@pytest.mark.parametrize(("movable", "leaver"), [(True, "new"), (False, "old")])
async def test_of_two_rivals_on_a_host_the_newer_leaves_if_it_can(movable, leaver):
    driver, running = FakeDriver(), {"h1": [vm("old"), vm("new", movable=movable)]}
    async with cloud(driver, THREE, running=running) as c:
        await c.update([vm("old", conflicts=["new"])])
        await until(100)
        assert sent(driver) == [f"migrate {leaver} h2"]


async def test_strays_of_a_group_rejoin_it_and_do_not_wander_about_their_own_rack():
    driver, groups = FakeDriver(1), [Group.together("g", by="rack")]
    async with cloud(driver) as c:
        await c.add_hosts(racked(a1="a", b1="a", b2="a"))
        await c.adopt([vm(name, groups=groups) for name in "uvw"], host="a1")
        await c.adopt([vm(name, groups=groups) for name in "xy"], host="b1")
        await c.add_hosts(racked(b1="b", b2="b"))
        await until(100)
        assert sorted(sent(driver)) == ["migrate x a1", "migrate y a1"]


async def test_an_update_plans_an_unsent_deploy_anew():
    driver = FakeDriver()
    async with cloud(driver, THREE) as c:
        await c.pause()
        await c.request([vm("a")])
        await settle()
        await c.update([vm("a", 3, pin="h3"), vm("unknown")])
        await c.resume()
        await c.idle()
        assert (sent(driver), c.host("h3").allocated) == (["deploy a h3"], {"memory": 3})


async def test_an_outside_plan_cannot_put_a_rival_where_a_vm_is_still_leaving():
    running = {"h1": [vm("a", conflicts=["b"])], "h3": [vm("b")]}
    driver = FakeDriver(5)
    async with cloud(driver, THREE, running=running) as c:
        (leaves,) = (await c.submit(Plan([Action.migrate("a", source="h1", host="h2")]))).accepted
        for target in "h1", "h2":
            receipt = await c.submit(Plan([Action.migrate("b", source="h3", host=target)]))
            assert [refusal.message for refusal in receipt.refused] == [
                f"it conflicts with a on {target}"
            ]
        await c.submit(Plan([Action.migrate("b", source="h3", host="h1", after=[leaves.id])]))
        await c.idle()
        assert homes(c) == {"a": "h2", "b": "h1"}


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"conflicts": ["ok", "web[a-"]}, r"VM a: conflicts\[1\]: .*\b4\b"),
        ({"replaces": ["db\\"]}, r"VM a: replaces\[0\]: .*\b3\b"),
        ({"requirement": "FREE_CPU > & X = 1"}, r"VM a: requirement: .*\b12\b"),
        ({"rank": "1 + * 2"}, r"VM a: rank: .*\b5\b"),
        ({"beside": ["db"], "replaces": ["x", "d*"]}, r"beside db, which replaces\[1\] matches"),
        ({"soft": ["replaces"]}, r"soft\[0\] must be one of"),
        ({"groups": [Group.apart("g"), Group.together("g")]}, "names a group twice"),
    ],
)
def test_a_malformed_rule_is_refused_with_its_position(rules, message):
    with pytest.raises(InputError, match=message):
        vm("a", **rules)


@pytest.mark.parametrize("how", ["request", "update", "adopt"])
@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"groups": [Group.apart("g", limit=2)]}, "other members say that group g keeps apart"),
        ({"replaces": ["z", "b"]}, "VM c: replaces[1] makes a cycle: c replaces b replaces c"),
    ],
)
async def test_a_vm_that_contradicts_a_known_one_is_refused_with_its_whole_call(
    how, rules, message
):
    known = [vm("b", replaces=["c"], groups=[Group.apart("g")])]
    async with cloud(FakeDriver(), THREE, running={"h1": known}) as c:
        await c.adopt([vm("good"), vm("c")] * (how == "update"), host="h2")
        before, vms = [c.vm(name) for name in c.vms()], [vm("good", 2), vm("c", **rules)]
        calls = {"adopt": lambda vms: c.adopt(vms, host="h2")}
        with pytest.raises(InputError, match=re.escape(message)):
            await (calls.get(how) or getattr(c, how))(vms)
        assert ([c.vm(name) for name in c.vms()], c.status().draining) == (before, [])


async def test_a_repair_that_a_filter_refused_is_tried_again_on_a_quiet_cluster():
    allowed, filters = set(), [lambda v, hosts: v.id in allowed]
    async with cloud(FakeDriver(), THREE, running={"h1": [vm("a")]}, filters=filters) as c:
        await c.update([vm("a", pin="h2")])
        await until(10)
        allowed.add("a")
        await until(63)
        assert homes(c) == {"a": "h2"}


async def test_a_group_that_a_new_label_splits_is_repaired_by_a_member_on_another_host():
    groups = [Group.together("pod", by="rack")]
    async with cloud(FakeDriver()) as c:
        await c.add_hosts([*racked(1, h1="r1"), *racked(4, h2="r1")])
        await c.adopt([vm("a", groups=groups)], host="h1")
        await c.adopt([vm("b", groups=groups)], host="h2")
        await until(5)
        await c.add_hosts(racked(4, h2="r2"))
        await until(8)
        assert homes(c) == {"a": "h2", "b": "h2"}
