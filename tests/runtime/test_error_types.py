"""An unknown name is `NotFound`, a contradiction of the state `Conflict`, and the rest neither."""

import pytest

from tests.runtime.small_cloud import FailingStore, cloud, host, settle, vm
from vmplan import (
    Action,
    Application,
    Conflict,
    Gang,
    Group,
    InputError,
    NotFound,
    Plan,
    Queue,
    Quota,
    preview_drain,
)
from vmplan.testing import FakeDriver

OFF = Action.poweroff("web", host="h1")
PAIR = Gang(count=2, resources={"memory": 4})

NOT_FOUND = [
    lambda c: c.host("x"),
    lambda c: c.drain_status("x"),
    lambda c: c.wait_drained("x"),
    lambda c: c.cordon("x"),
    lambda c: c.drain("x"),
    lambda c: c.undrain("x"),
    lambda c: c.fence("x"),
    lambda c: c.occupy("x", {}),
    lambda c: c.adopt([vm("a")], host="x"),
    lambda c: c.prefetch("debian", ["x"]),
    lambda c: c.submit(Plan([Action.poweroff("web", host="x")])),
    lambda c: c.submit(Plan([Action.poweroff("web", host="h1", after=[99])])),
    lambda c: c.vm_status("x"),
    lambda c: c.explain("x"),
    lambda c: c.application("x"),
    lambda c: c.account(application="x"),
    lambda c: c.usage(queue="x"),
    lambda c: c.request([vm("a", application="x")]),
    lambda c: c.request([vm("a", application="app", task_group="x")]),
    lambda c: c.add_application(Application("new", queue="x")),
    lambda c: c.configure(quotas=[Quota(user="ann", queue="x")]),
    lambda c: c.rebalance("x"),
    lambda c: c.approve(99),
    lambda c: c.cancel_plan(99),
    lambda c: c.cancel(99),
    lambda c: c.abort(99),
    lambda c: c.wait(99),
]
CONFLICTS = [
    lambda c: c.request([vm("web", 2)]),
    lambda c: c.request([vm("leaving", application="removed")]),
    lambda c: c.request([vm("a", application="removed")]),
    lambda c: c.request([vm("a", groups=[Group.together("g")])]),
    lambda c: c.request([vm("old", replaces=["web"])]),
    lambda c: c.adopt([vm("job", application="app")], host="h2"),
    lambda c: c.adopt([vm("a")], host="fenced"),
    lambda c: c.update([vm("job")]),
    lambda c: c.update([vm("job", 99, application="app")]),
    lambda c: c.prefetch("debian", ["fenced"]),
    lambda c: c.submit(Plan([OFF], optimizes="east")),
    lambda c: c.decommission("h1"),
    lambda c: c.wait_drained("h1"),
    lambda c: c.add_application(Application("app", queue="ci.a", user="bob")),
    lambda c: c.add_application(Application("removed")),
    lambda c: c.add_application(Application("new", queue="ci")),
    lambda c: c.add_application(Application("new", queue="ci.a", gang=PAIR)),
    lambda c: c.configure(queues=[]),
]
MALFORMED = [
    lambda c: c.host(7),
    lambda c: c.find(state="x"),
    lambda c: c.request([vm("a", 1), vm("a", 2)]),
    lambda c: c.add_hosts([host("a", 1), host("a", 2)]),
    lambda c: c.configure(policy="x"),
    lambda c: c.configure(queues=[Queue("ci.a"), Queue("ci.a")]),
]


@pytest.mark.parametrize(
    ("kind", "calls"), [(NotFound, NOT_FOUND), (Conflict, CONFLICTS), (InputError, MALFORMED)]
)
async def test_each_refusal_has_its_type_and_changes_nothing(kind, calls):
    driver = FakeDriver(None, operations=[*FakeDriver.operations, "prefetch"])
    hosts, store = dict.fromkeys(["h1", "h2", "fenced"], 8), FailingStore()
    queues = [Queue("ci.a", maximum={"memory": 4})]
    async with cloud(driver, hosts, store=store, queues=queues) as c:
        await c.add_application(Application("app", queue="ci.a"))
        await c.add_application(Application("removed"))
        web = vm("web", groups=[Group.apart("g")], replaces=["old"])
        others = [vm("job", application="app"), vm("leaving", application="removed")]
        await c.adopt([web, *others], host="h1")
        await c.remove_application("removed")
        await c.fence("fenced")
        await settle()
        store.commits = 0
        for call in calls:
            with pytest.raises(InputError) as raised:
                await call(c)
            assert type(raised.value) is kind, raised.value
        assert store.commits == 0


@pytest.mark.real_time
async def test_the_type_of_a_refusal_survives_a_preview():
    async with cloud(FakeDriver()) as c:
        with pytest.raises(NotFound):
            await preview_drain(c, "x")
