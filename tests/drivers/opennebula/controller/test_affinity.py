import asyncio

import pytest

from tests.drivers.opennebula.controller.controlled import (
    alerts,
    controlling,
    polls,
    quick_oned,
    runs,
    until,
)
from vmplan import Action, Limits, Plan
from vmplan.drivers.opennebula.controller import resched

pytestmark = pytest.mark.real_time


@pytest.fixture
def oned(tmp_path, monkeypatch):
    oned = quick_oned(tmp_path, monkeypatch)
    oned.policies = {"x": "AFFINED"}
    return oned


def both_to(host):
    return Plan([Action.migrate(vm, source="0", host=host) for vm in "01"])


async def test_a_drain_takes_a_group_to_the_host_that_oned_allows_all_of_it(oned):
    vms = [oned.create(on=0, role="x"), oned.create(on=0, role="x", allowed=[0, 2])]
    oned.create(on=2, cpu=4)
    async with controlling(oned, retry=600) as controller:
        await until(lambda: runs(controller, *vms))
        await controller.drain("0")
        await until(lambda: controller.drain_status("0").progress == "done")
        assert "only to 2" in (await controller.history(state="error"))[0].detail
    assert [call[:2] for call in oned.sent("vm.migrate")] == [(0, 2), (1, 2)]
    assert not any(vm.resched for vm in vms)


@pytest.mark.parametrize(
    ("first", "second", "why"),
    [
        ({}, {"allowed": [0]}, "No host meets SCHED_REQUIREMENTS"),
        ({"allowed": [0, 1]}, {"allowed": [0, 2]}, "able to take them all"),
        ({"disk": 600_000}, {"disk": 600_000}, "able to take them all"),
    ],
)
async def test_no_member_leaves_unless_all_can(oned, first, second, why):
    oned.shared = False
    vms = [oned.create(on=0, role="x", **facts) for facts in (first, second)]
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, *vms))
        await controller.drain("0")
        await until(lambda: () in [controller.facts(vm).hosts for vm in "01"])
        await controller.idle()
        assert why in str(controller.drain_status("0").blockers)
    assert oned.sent("vm.migrate") == []
    assert not any(vm.resched for vm in vms)


async def test_members_that_are_sent_at_once_all_arrive(oned):
    vms = [oned.create(on=0, role="x") for _ in range(2)]
    async with controlling(oned, limits=Limits(per_host=2)) as controller:
        await until(lambda: runs(controller, *vms))
        await controller.submit(both_to("1"))
        await controller.idle()
        assert len(await controller.history(state="done")) == 2
    assert [(vm.host, vm.resched) for vm in vms] == [(1, False)] * 2


async def test_a_group_on_a_dead_host_waits_whole_and_says_for_whom(oned):
    free, bound = oned.create(on=0, role="x"), oned.create(on=0, role="x", allowed=[0])
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, free, bound))
        for vm in oned.kill(0):
            vm.resched = True
        oned.schedule()
        await until(lambda: "affined VM 1 must move with it" in alerts(controller))
        await controller.idle()
        assert (oned.sent("vm.migrate"), free.resched, bound.resched) == ([], True, True)
        bound.allowed = None
        oned.schedule()
        await until(lambda: free.host == bound.host != 0)


async def test_a_companions_flag_that_a_killed_service_left_up_is_lowered(oned, monkeypatch):
    vms = [oned.create(on=0, role="x", allowed=[0, 2]) for _ in range(2)]
    schedule, oned.schedule = oned.schedule, lambda: None
    with monkeypatch.context() as killed:
        killed.setattr(resched.ReschedFlags, "clear", lambda flags, vm: asyncio.sleep(0))
        async with controlling(oned) as controller:
            await until(lambda: runs(controller, *vms))
            await controller.submit(both_to("1"))
            await until(lambda: all(vm.resched for vm in vms))
    oned.schedule = schedule
    schedule()
    async with controlling(oned) as controller:
        await until(lambda: not any(vm.resched for vm in vms))
        await polls(oned)
        await controller.idle()
    assert oned.sent("vm.migrate") == []
