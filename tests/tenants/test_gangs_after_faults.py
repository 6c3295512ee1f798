"""What the fault simulation has found about gangs, each case at its smallest."""

import pytest

from tests.runtime.small_cloud import host, until, vm, where
from tests.tenants.farm import farm, gang, member, members, memory, named
from vmplan import Queue
from vmplan.cluster.record import VMRecord, VMState
from vmplan.planners.proposal import deploy_gang
from vmplan.testing import FakeDriver


@pytest.mark.parametrize("priority", [-1, 1], ids=["after the preemptor", "before it"])
async def test_a_member_does_not_start_in_the_cycle_that_preempts_the_rest_of_its_gang(priority):
    queues = [Queue("a"), Queue("b", guarantee=memory(4), preempt=True, preempt_after=0)]
    applications = [gang("a", 1, 4, queue="a"), "b"]
    async with farm(FakeDriver(5), {"h1": 4, "h2": 1}, applications, queues=queues) as c:
        await c.request([member("a.0", 4)])
        await until(10)
        await c.request([member("a.1", priority=priority), member("b.0", 4)])
        await until(11)
        assert where(c, "a.1")[0] == ("starting" if priority > 0 else "waiting")
        assert where(c, "b.0")[0] == ("waiting" if priority > 0 else "starting")


async def test_a_parked_member_that_is_retried_joins_its_hard_gang_as_that_regroups():
    async with farm(driver := FakeDriver(), {"h1": 3}, [gang("g", 3, 1, hard=True)]) as c:
        await c.request(members("g", 3))
        await c.idle()
        await c.wait(await c.stop(["g.2"]))
        await c.fence("h1")
        await c.retry(["g.2"])
        await c.add_hosts([host("h2", 2)])
        await until(100)
        assert named(driver, "deploy")[3:] == []
        await c.add_hosts([host("h3", 1)])
        await until(200)
        assert sorted(named(driver, "deploy")[3:]) == ["g.0", "g.1", "g.2"]


def test_a_gang_restarts_if_any_member_does():
    new, lost = (VMRecord(vm, (), VMState.WAITING, None, 0, 0) for vm in members("g", 2))
    starts = [(new, "h1", 0), (lost._replace(last_cluster="default"), "h1", 1)]
    assert deploy_gang(starts).cause == "restart"


async def test_a_new_member_takes_no_place_of_one_that_regroups():
    async with farm(driver := FakeDriver(), {"h1": 2}, [gang("g", 3, 1, timeout=1)]) as c:
        await c.request(members("g", 2))
        await until(5)
        await c.fence("h1")
        await c.request([member("g.new", priority=1)])
        await c.add_hosts([host("h2", 2)])
        await until(10)
        assert named(driver, "deploy") == ["g.0", "g.1"] * 2


async def test_a_stranded_gang_and_one_that_is_owed_room_do_not_swap_their_reservations():
    queues = [Queue("a", guarantee=memory(8), preempt=True), Queue("b")]
    running = {"h1": [vm("full", 8)]}
    async with farm(FakeDriver(), {"h1": 8, "h2": 8}, running=running, queues=queues) as c:
        await c.add_application(gang("b", 2, 2, queue="b"))
        await c.request(members("b", 2, 2))
        await c.idle()
        await c.fence("h2")
        await c.add_application(gang("a", 2, 2, queue="a"))
        await c.request(members("a", 2, 2))
        for time in range(1, 5):
            await until(time + 0.5)
            assert [each.vm for each in c.status().reservations] == ["gang a"]


async def test_a_hard_gang_forms_anew_if_it_gave_placeholders_up_and_no_member_started():
    driver, hosts = FakeDriver(None), {"h1": 1, "h2": 1}
    async with farm(driver, hosts, [gang("g", 2, 1, hard=True)]) as c:
        await c.request(members("g", 2))
        await until(1)
        driver.finish("g.1", error="no disk")
        await until(1.1)
        await c.resize("g.1", memory(2))
        await until(1.2)
        driver.finish("g.0", error="no disk")
        await until(30)
        assert named(driver, "deploy") == ["g.0", "g.1"]
        await c.add_hosts([host("h3", 2)])
        await until(40)
        assert sorted(named(driver, "deploy")[2:]) == ["g.0", "g.1"]
