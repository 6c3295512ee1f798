"""Images in the simulator: the hosts' downloads and caches, versions, and the four steps."""

import asyncio
from collections import Counter

import attrs
import pytest

from vmplan import Action, ActionFailed, Outcome
from vmplan.simulation.clock import now
from vmplan.simulation.figures import figures_of
from vmplan.simulation.fleet import SimulatedFleet
from vmplan.simulation.run import simulate
from vmplan.simulation.steps import Step, own_step, set_up, steps_of
from vmplan.simulation.versions import with_versions

CLOUD = """
prefetch = true
limits = { per_host = 2, per_cluster = 3, operations.prefetch = 2 }
images = [
  { id = "a", download = 30 },
  { id = "b", download = 50 },
  { id = "c", download = 10 },
  { id = "bad", download = 20, failure_rate = 1 },
]
hosts = [
  { id = "h", count = 2, resources.cpu = 9 },
  { id = "small", resources.cpu = 9, max_images = 2, images = ["a", "b"] },
]
vms = [
  { id = "old", resources.cpu = 1, image = "a", host = "small" },
  { id = "a", count = 2, resources.cpu = 1, image = "a", boot = 1 },
  { id = "c", resources.cpu = 1, image = "c", boot = 1 },
  { id = "bad", resources.cpu = 1, image = "bad", boot = 1 },
]
"""
ROLLOUT = """
images = [{ id = "new", download = 100, new_at = 200 }, { id = "old", download = 100 }]
hosts = [{ resources.cpu = 9, images = "*" }]
vms = [
  { id = "cold", resources.cpu = 1, image = "new", at = 300 },
  { id = "warm", resources.cpu = 1, image = "old", at = 320 },
]
"""


@pytest.fixture
def fleet(scenario):
    return SimulatedFleet(scenario(CLOUD))


def prefetch(image, host, evict=(), id=0):
    return attrs.evolve(Action.prefetch(image, host=host), evict=evict, id=id)


async def start(fleet, *actions):
    tasks = [asyncio.create_task(fleet.apply(action)) for action in actions]
    await asyncio.sleep(0)
    return tasks


async def test_a_host_downloads_one_image_at_a_time_and_keeps_it(fleet):
    actions = prefetch("a", "h-1"), prefetch("b", "h-1"), Action.deploy("c", host="h-1")
    await asyncio.gather(*await start(fleet, *actions, Action.deploy("a-1", host="h-1")))
    await fleet.apply(prefetch("b", "h-1"))
    await fleet.apply(Action.deploy("a-2", host="h-1"))
    assert [round(job.end - job.start) for job in fleet.jobs] == [30, 80, 91, 31, 0, 1]
    assert len(fleet.caches.downloads) == 3


async def test_a_vms_own_download_waits_for_no_other(scenario):
    text = """limits.per_host = 2
    hosts = [{ id = "h", resources.cpu = 2 }]
    vms = [
      { id = "a", resources.cpu = 1, image = "a", download = 30 },
      { id = "b", resources.cpu = 1, image = "b", download = 30 },
    ]"""
    fleet = SimulatedFleet(scenario(text))
    await asyncio.gather(*(fleet.apply(Action.deploy(vm, host="h")) for vm in "ab"))
    assert now() == 40


@pytest.mark.parametrize(
    ("before", "action", "why"),
    [
        (["h-1", "h-1"], prefetch("c", "h-1"), "prefetch on host h-1 is at its cap of 2"),
        (["h-1", "h-1", "h-2"], prefetch("c", "h-2"), "prefetch on cluster default is at its cap"),
        ([], prefetch("c", "small", evict=("a",)), "it evicts a, which a VM there uses"),
    ],
)
async def test_a_prefetch_can_be_a_violation(fleet, before, action, why):
    tasks = await start(fleet, *map(prefetch, "aba", before))
    with pytest.raises(ActionFailed):
        await fleet.apply(action)
    assert why in str(fleet.violation)
    await asyncio.gather(*tasks)


async def test_a_prefetch_is_a_violation_for_a_driver_that_cannot(scenario):
    fleet = SimulatedFleet(attrs.evolve(scenario(CLOUD), prefetch=False))
    assert "prefetch" not in fleet.operations
    with pytest.raises(ActionFailed, match="the driver cannot prefetch"):
        await fleet.apply(prefetch("a", "h-1"))


async def test_a_prefetch_to_a_full_host_fails_unless_it_evicts(fleet):
    with pytest.raises(ActionFailed, match="no room for another image"):
        await fleet.apply(prefetch("c", "small"))
    await fleet.apply(prefetch("c", "small", evict=("b", "never-there")))
    assert (fleet.caches.images("small"), fleet.violation) == (["a", "c"], None)


async def test_a_full_host_drops_an_unused_image_for_a_deploy(fleet):
    await fleet.apply(Action.deploy("c", host="small"))
    assert fleet.caches.images("small") == ["a", "c"]


@pytest.mark.parametrize("action", [prefetch("bad", "h-1"), Action.deploy("bad", host="h-1")])
async def test_a_failed_download_fails_its_action_and_leaves_no_image(fleet, action):
    with pytest.raises(ActionFailed, match="the download of bad failed"):
        await fleet.apply(action)
    assert (now(), fleet.caches.images("h-1")) == (20, [])


async def test_a_probe_follows_an_action_and_an_abort_stops_its_download(fleet):
    action = prefetch("b", "h-1", id=1)
    assert await fleet.probe(action) is Outcome.ABSENT
    (task,) = await start(fleet, action)
    await asyncio.sleep(5)
    assert await fleet.probe(action) is Outcome.RUNNING
    await fleet.abort(action)
    for call in task, fleet.probe(action):
        with pytest.raises(ActionFailed, match="stopped"):
            await call
    await fleet.apply(after := prefetch("c", "h-1", id=2))
    await fleet.abort(after)
    assert await fleet.probe(after) is Outcome.DONE
    assert (now(), fleet.caches.images("h-1")) == (15, ["c"])


async def test_an_abort_leaves_a_download_that_another_action_waits_for(fleet):
    action = prefetch("a", "h-1", id=1)
    tasks = await start(fleet, action, Action.deploy("a-1", host="h-1"))
    await fleet.abort(action)
    aborted, deployed = await asyncio.gather(*tasks, return_exceptions=True)
    assert (type(aborted), deployed, now()) == (ActionFailed, Outcome.DONE, 31)


def test_vms_draw_images_by_popularity_and_boot_the_version_of_their_time(scenario):
    text = """hosts = [{ resources.cpu = 1 }]
    images = [
      { id = "os-a", download = 1, popularity = 3, new_at = 100, new_every = 600 },
      { id = "os-b", download = 1 },
      { id = "other", download = 1 },
    ]
    vms = [{ count = 1000, rate = 1, resources.cpu = 1, image = "os-*" }]"""
    images = [guest.vm.image for guest in with_versions(scenario(text)).guests]
    assert Counter(images)["os-b"] == pytest.approx(250, abs=40)
    assert [set(images[a:b]) - {"os-b"} for a, b in [(0, 100), (100, 700), (700, 1000)]] == [
        {"os-a@1"},
        {"os-a@2"},
        {"os-a@3"},
    ]


def test_each_version_is_announced_ahead_of_its_first_use_but_not_before_the_start(scenario):
    played = with_versions(scenario("prefetch = true\nannounce = 310\n" + ROLLOUT))
    assert [(event.at, *event.images) for event in played.events] == [(0, "new@2"), (10, "old")]


def test_each_step_saves_what_it_should(scenario):
    case = scenario(ROLLOUT)
    runs = {step: figures_of(simulate(*set_up(case, step))) for step in steps_of(case)}
    assert {step: [vm.lost for vm in run.vms] for step, run in runs.items()} == {
        Step.OPENNEBULA: [100, 90],
        Step.NO_PREFETCH: [100, 90],
        Step.PREFETCH: [100, 0],
        Step.ANNOUNCED: [0, 0],
    }
    assert [run.downloads for run in runs.values()] == [1] * 4
    assert [run.mean_time_lost for run in runs.values()] == [95, 95, 50, 0]
    assert runs[Step.PREFETCH].slots.peak == 1


def test_an_event_announces_an_image_to_some_hosts(scenario):
    event = 'events = [{ at = 5, do = "prefetch", images = "new@2", hosts = "host-2" }]\n'
    case = scenario(
        "prefetch = true\n" + event + ROLLOUT.replace("hosts = [{", "hosts = [{count=3,")
    )
    run = simulate(case)
    assert (run.downloads[0].host, run.downloads[0].start) == ("host-2", 5)
    assert (run.results[0].host, run.results[0].lost) == ("host-2", 0)
    assert own_step(case) is Step.ANNOUNCED
    assert simulate(*set_up(case, Step.PREFETCH)).results[0].lost == 100


@pytest.mark.parametrize("step", Step)
def test_a_farm_with_small_caches_and_failing_downloads_starts_every_vm(scenario, step):
    text = """images = [{ count = 3, download = [20, 40], new_every = 400, failure_rate = 0.2 }]
    hosts = [{ count = 4, resources.cpu = 4, max_images = 3 }]
    vms = [{ count = 60, at = [0, 1500], resources.cpu = 1, image = "*", lifetime = 100 }]"""
    figures = figures_of(simulate(*set_up(scenario(text), step)))
    assert figures.never_started == 0
    assert figures.downloads > figures.failed_downloads > 0
