"""Bugs in who gets scarce room: reservations, gangs that gather, and restarts."""

import asyncio

import pytest

from tests.faults.cloud import Cloud
from tests.faults.workload import Workload
from vmplan import VM, Application, Gang, Host, Queue, Tuning
from vmplan.planners import planner
from vmplan.planners.placement.idle_room import IdleRoom
from vmplan.planners.placement.reservations import Reservations

_LONGER_THAN_A_SNAPSHOT_LASTS = 60


class Scene:
    def __init__(self, workload):
        self.workload, self.world, self.cloud = workload, workload.world, workload.cloud

    async def request(self, name, cpu, **fields):
        self.cloud.vms[name] = vm = VM(name, {"cpu": cpu, "memory": 1024}, **fields)
        await self.workload.users.request_these([vm])
        await asyncio.sleep(10)

    async def release(self, *names):
        for name in names:
            await self.workload.users._release_one_of([name])


@pytest.fixture
def scene(after, monkeypatch, focus, able):
    """Have users follow a script and do nothing else, on hosts of four CPUs and with no faults."""

    def stage(script, hosts):
        def furnish(cloud, *_):
            names = (f"h{n}" for n in range(hosts))
            cloud.hosts = {name: Host(name, {"cpu": 4, "memory": 8192}) for name in names}
            cloud.clusters, cloud.queues, cloud.quotas = ["default"], [Queue("batch")], []
            cloud.settings |= {"headroom": 0, "tuning": Tuning()}

        def direct(workload, *_):
            async def nothing():
                pass

            workload.users.request = nothing
            workload.activities = [lambda: script(Scene(workload))]

        focus(poll_every=0)
        after(Cloud, "__init__", furnish)
        after(Workload, "__init__", direct)
        monkeypatch.setattr("tests.faults.workload._STEP_COUNTS", [1])
        monkeypatch.setattr("tests.faults.workload._BURSTS", 0)

    return stage


def test_reservations_that_outgrow_their_share_as_room_comes_are_caught(caught_only_with, scene):
    async def script(scene):
        for host in scene.cloud.hosts:
            await scene.request(f"staying.{host}", 1, pin=host)
            await scene.request(f"leaving.{host}", 3, pin=host)
        for name in "large.0", "large.1":
            await scene.request(name, 4)
        await scene.release("leaving.h0", "leaving.h1")
        await asyncio.sleep(_LONGER_THAN_A_SNAPSHOT_LASTS)

    scene(script, hosts=2)
    bug = IdleRoom, "drop_weakest", lambda _: set()
    assert caught_only_with(bug, "reservations keep 6 cpu idle in default, over 4")


def test_a_gangs_reservation_that_is_stored_but_not_booked_is_caught(caught_only_with, scene):
    async def script(scene):
        await scene.request("staying", 3, pin="h0")
        gang = Gang(count=2, resources={"cpu": 4, "memory": 1024}, timeout=200)
        scene.cloud.applications["app"] = app = Application("app", queue="batch", gang=gang)
        await scene.workload.users._request_with(app, [])
        await scene.request("too.large", 5)  # While nobody else waits, a gang takes what fits.
        await asyncio.sleep(_LONGER_THAN_A_SNAPSHOT_LASTS)
        await scene.request("small", 1)

    scene(script, hosts=2)
    bug = Reservations, "book", lambda *_: None
    assert caught_only_with(bug, "small takes the room that gang app gathers")


def test_restarts_that_wait_behind_a_higher_priority_are_caught(caught_only_with, scene):
    async def script(scene):
        await scene.request("leaving", 4, pin="h0")
        await scene.request("lost", 4)
        scene.world.fleet.lose("h1")
        scene.world.failover.by_hand.add("h1")
        await scene.workload.hosts.hold("fence", "h1")
        await scene.request("urgent", 4, priority=5)
        await asyncio.sleep(_LONGER_THAN_A_SNAPSHOT_LASTS)
        await scene.release("leaving")
        await asyncio.sleep(10)
        await scene.workload.hosts.recover("h1")

    scene(script, hosts=2)
    bug = planner, "restarts", lambda scorer: ()
    assert caught_only_with(bug, "urgent goes to h0 for a request, although lost could restart")
