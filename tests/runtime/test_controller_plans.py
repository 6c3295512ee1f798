"""Plans from an outside planner are judged against the state, as their dependencies leave it."""

import pytest

from tests.runtime.small_cloud import books, cloud, host, sent, settle, vm, where
from vmplan import Action, InputError, Limits, Plan, Reason, Window
from vmplan.testing import FakeDriver

deploy, migrate, terminate = Action.deploy, Action.migrate, Action.terminate


def outside(driver, hosts, **running):
    """The window does not close, so requested VMs wait for the test's own plans."""
    settings = {"tick": None, "window": Window(age=1000), "limits": Limits(per_host=None)}
    return cloud(driver, hosts, running=running, **settings)


def refusals(receipt):
    return [(refusal.action.vm, refusal.reason) for refusal in receipt.refused]


@pytest.mark.rule(19)
async def test_an_arrival_may_follow_the_departure_that_makes_its_room():
    driver = FakeDriver(slow={"old": None})
    async with outside(driver, {"h1": 8}, h1=[vm("old", 8)]) as c:
        await c.request([vm("new", 8), vm("rival", 8)])
        await c.submit(Plan([deploy("new", host="h1", after=["old"]), terminate("old", host="h1")]))
        await c.tick()
        assert sent(driver) == ["terminate old h1"]
        driver.finish("old")
        await c.idle()
        assert sent(driver) == ["terminate old h1", "deploy new h1"]


@pytest.mark.rule(19)
async def test_a_departure_makes_room_only_for_what_follows_it_and_only_once():
    async with outside(FakeDriver(None), {"h1": 8}, h1=[vm("old", 8)]) as c:
        await c.request([vm("hasty", 4), vm("a", 4), vm("b", 4), vm("late", 4)])
        [leave] = (await c.submit(Plan([terminate("old", host="h1")]))).accepted
        following = [deploy(name, host="h1", after=[leave.id]) for name in ("a", "b", "late")]
        receipt = await c.submit(Plan([deploy("hasty", host="h1"), *following]))
        assert refusals(receipt) == [("hasty", Reason.NO_ROOM), ("late", Reason.NO_ROOM)]
        assert receipt.refused[1].message == "h1 lacks 4 MiB memory"


@pytest.mark.rule(19)
async def test_each_arrival_on_a_full_host_may_follow_a_departure_of_its_own():
    driver = FakeDriver(slow={"x": None})
    async with outside(driver, {"h1": 12}, h1=[vm("x", 8), vm("y", 4)]) as c:
        await c.request([vm("x1", 4), vm("x2", 4), vm("y1", 4), vm("y2", 4)])
        plan = [terminate(name, host="h1") for name in "xy"]
        plan += [deploy(name, host="h1", after=[name[0]]) for name in ("x1", "x2", "y1", "y2")]
        assert refusals(await c.submit(Plan(plan))) == [("y2", Reason.NO_ROOM)]
        await settle()
        assert (where(c, "y1"), books(c, "h1")) == (("running", "h1"), (12, 8))
        driver.finish("x")
        await c.idle()
        assert books(c, "h1") == (12, 0)


@pytest.mark.rule(19)
async def test_room_left_over_by_a_departure_is_not_lent_to_an_arrival_that_may_come_first():
    async with outside(FakeDriver(None), {"h1": 12}, h1=[vm("x", 8), vm("y", 4)]) as c:
        await c.request([vm("x1", 2), vm("y1", 6)])
        plan = [terminate(name, host="h1") for name in "xy"]
        plan += [deploy(name, host="h1", after=[name[0]]) for name in ("x1", "y1")]
        assert refusals(await c.submit(Plan(plan))) == [("y1", Reason.NO_ROOM)]


SWAP = [
    migrate("a", source="h1", host="spare", name="aside"),
    migrate("b", source="h2", host="h1", after=["aside"]),
    migrate("a", source="spare", host="h2", after=["b"]),
]


@pytest.mark.rule(19)
@pytest.mark.parametrize(
    ("failing", "hosts"), [({}, ["h2", "h1"]), ({"b": "no route"}, ["spare", "h2"])]
)
async def test_two_full_hosts_swap_through_a_third_and_a_failure_leaves_no_claim(failing, hosts):
    sizes = {"h1": 8, "h2": 8, "spare": 8}
    async with outside(
        FakeDriver(1, failing=failing), sizes, h1=[vm("a", 8)], h2=[vm("b", 8)]
    ) as c:
        assert not (await c.submit(Plan(SWAP, optimizes="default"))).refused
        await c.idle()
        assert [where(c, name)[1] for name in "ab"] == hosts
        assert [books(c, name) for name in sizes] == [(8 * (name in hosts), 0) for name in sizes]


async def test_a_chain_is_judged_by_where_its_earlier_actions_leave_the_vm():
    driver = FakeDriver(1)
    async with outside(driver, {"h1": 8, "h2": 8}) as c:
        await c.request([vm("a", 8)])
        chain = [
            deploy("a", host="h1"),
            Action.poweroff("a", host="h1"),
            migrate("a", source="h1", host="h2"),
            Action.resume("a", host="h2"),
            migrate("a", source="h2", host="h1"),
            terminate("a", host="h1"),
            Action.resume("a", host="h1"),
        ]
        assert refusals(await c.submit(Plan(chain))) == [("a", Reason.WRONG_STATE)]
        await c.idle()
        assert [action.operation for action in driver.sent] == [a.operation for a in chain[:-1]]
        assert (where(c, "a"), books(c, "h1"), books(c, "h2")) == (("gone", None), (0, 0), (0, 0))


@pytest.mark.parametrize(
    ("action", "reason", "message"),
    [
        (deploy("ghost", host="h1"), Reason.UNKNOWN_VM, "never requested"),
        (terminate("waits", host="h1"), Reason.WRONG_STATE, "a VM that is waiting"),
        (Action.resume("runs", host="h1"), Reason.WRONG_STATE, "running on h1"),
        (terminate("runs", host="small"), Reason.WRONG_HOST, "on h1, not on small"),
        (migrate("runs", source="small", host="h1"), Reason.WRONG_HOST, "on h1, not on small"),
        (deploy("waits", host="lab1"), Reason.WRONG_HOST, "belongs in cluster default"),
        (migrate("runs", source="h1", host="small"), Reason.NO_ROOM, "small lacks 3 MiB memory"),
    ],
)
async def test_an_action_that_makes_no_sense_is_refused_with_its_reason(action, reason, message):
    driver = FakeDriver()
    async with outside(driver, {"h1": 8, "small": 1}, h1=[vm("runs", 4)]) as c:
        await c.add_hosts([host("lab1", cluster="lab")])
        await c.request([vm("waits", cluster="default")])
        [refusal] = (await c.submit(Plan([action]))).refused
        assert refusal.reason is reason
        assert message in refusal.message
        assert (driver.sent, books(c, action.host)[1]) == ([], 0)


async def test_an_action_takes_the_cluster_of_its_host():
    async with outside(FakeDriver(), {}) as c:
        await c.add_hosts([host("lab1", cluster="lab")])
        await c.request([vm("a")])
        plan = [deploy("a", host="lab1")]
        with pytest.raises(InputError, match="lab1 is in cluster lab, but the plan optimizes prod"):
            await c.submit(Plan(plan, optimizes="prod"))
        assert [action.cluster for action in (await c.submit(Plan(plan))).accepted] == ["lab"]


async def test_a_proposed_plan_holds_its_claims_until_another_replaces_it():
    hosts, limits = {"h1": 8, "h2": 8, "h3": 8}, Limits(manual=["default"])
    async with cloud(FakeDriver(), hosts, running={"h1": [vm("a", 8)]}, limits=limits) as c:
        for target, claims in ("h2", [0, 8, 0]), ("h3", [0, 0, 8]):
            await c.submit(Plan([migrate("a", source="h1", host=target)], optimizes="default"))
            assert [books(c, name)[1] for name in hosts] == claims
