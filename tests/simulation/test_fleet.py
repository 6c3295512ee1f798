import asyncio

import pytest

from vmplan import Action, ActionFailed, Outcome
from vmplan.simulation.fleet import SimulatedFleet

CLOUD = """
limits = { per_host = 2, per_cluster = 3, timeout = 20, max_duration = 50, hosts = { h-3 = 1 } }
hosts = [{ id = "h", count = 3, resources = { cpu = 2 }, overcommit = { cpu = 2 } }]
vms = [
  { id = "s", count = 5, resources = { cpu = 0.1 }, boot = 100 },
  { id = "old", resources = { cpu = 2 }, host = "h-1", shutdown = 5, image = "os", download = 30 },
  { id = "big", count = 2, resources = { cpu = 2 } },
  { id = "os", count = 4, resources = { cpu = 0.1 }, image = "os", download = 30, boot = 1 },
  { id = "bad", resources = { cpu = 4 }, failure_rate = 1 },
]
"""


@pytest.fixture
def fleet(scenario):
    return SimulatedFleet(scenario(CLOUD))


def deploy(vm, host):
    return Action.deploy(vm, host=host)


async def start(fleet, action):
    task = asyncio.create_task(fleet.apply(action))
    await asyncio.sleep(0.001)
    return task


@pytest.mark.parametrize(
    ("before", "action", "why"),
    [
        (["h-1", "h-1"], deploy("s-5", "h-1"), "host h-1 is at its cap of 2"),
        (["h-3"], deploy("s-5", "h-3"), "host h-3 is at its cap of 1"),
        (["h-1", "h-1", "h-2"], deploy("s-5", "h-3"), "cluster default is at its cap of 3"),
        (["h-1"], deploy("big-1", "h-1"), "too little cpu"),
        (["h-1"], deploy("s-1", "h-2"), "is under way"),
        ([], deploy("old", "h-2"), "on h-1 already"),
        ([], Action.terminate("old", host="h-2"), "not there"),
        ([], Action.migrate("old", source="h-2", host="h-3"), "not there"),
        ([], Action.resume("old", host="h-1"), "running already"),
        (["h-1", "h-1"], Action.migrate("old", source="h-1", host="h-2"), "h-1 is at its cap"),
    ],
)
async def test_a_violation_is_seen_from_the_fleets_side(fleet, before, action, why):
    for number, host in enumerate(before, 1):
        await start(fleet, deploy(f"s-{number}", host))
    assert fleet.violation is None
    with pytest.raises(ActionFailed):
        await fleet.apply(action)
    assert why in str(fleet.violation)


async def test_an_arrival_on_an_unschedulable_host_is_a_violation(fleet):
    fleet.unschedulable.add("h-2")
    with pytest.raises(ActionFailed, match="the host is closed to new VMs"):
        await fleet.apply(deploy("s-1", "h-2"))


async def test_an_action_holds_its_slot_past_its_timeout_until_max_duration(fleet):
    await start(fleet, deploy("s-1", "h-3"))
    await asyncio.sleep(49)
    with pytest.raises(ActionFailed, match="at its cap"):
        await fleet.apply(deploy("s-2", "h-3"))
    await asyncio.sleep(1)
    assert await fleet.apply(deploy("s-2", "h-3")) is Outcome.DONE


async def test_room_is_free_only_once_a_terminate_has_ended(fleet):
    await fleet.apply(deploy("big-1", "h-1"))
    leaving = await start(fleet, Action.terminate("old", host="h-1"))
    with pytest.raises(ActionFailed, match="too little cpu"):
        await fleet.apply(deploy("big-2", "h-1"))
    await leaving
    assert await fleet.apply(deploy("big-2", "h-1")) is Outcome.DONE


async def test_a_migrating_vm_takes_room_on_both_hosts(fleet):
    await fleet.apply(deploy("big-1", "h-1"))
    moving = await start(fleet, Action.migrate("old", source="h-1", host="h-2"))
    for action in deploy("big-2", "h-1"), deploy("bad", "h-2"):
        with pytest.raises(ActionFailed, match="too little cpu"):
            await fleet.apply(action)
    await moving
    assert await fleet.apply(deploy("big-2", "h-1")) is Outcome.DONE


async def test_a_failed_deploy_leaves_nothing_behind(fleet):
    with pytest.raises(ActionFailed, match="the boot failed"):
        await fleet.apply(deploy("bad", "h-2"))
    await fleet.apply(deploy("big-1", "h-2"))
    assert fleet.violation is None


async def test_a_host_downloads_an_image_once(fleet):
    await start(fleet, deploy("os-1", "h-2"))
    await asyncio.sleep(10)
    await fleet.apply(deploy("os-2", "h-2"))
    await fleet.apply(deploy("os-3", "h-2"))
    await fleet.apply(deploy("os-4", "h-1"))  # The VM that runs there has brought it.
    assert [round(job.end - job.start) for job in fleet.jobs] == [31, 21, 1, 1]
