"""`pack` through a controller: cells, devices, and batches that almost fit."""

import functools
import itertools
import random
from pathlib import Path

import pytest

from benchmarks import hardware
from tests.runtime.small_cloud import cloud, homes, host, settle, until, vm
from vmplan import VM, Application, Host, Limits, Tuning
from vmplan.planners import fragmentation
from vmplan.testing import FakeDriver

DATA = Path(__file__).parents[3] / "shared" / "data"
UNCAPPED = Limits(per_host=None, per_cluster=None)


def packing(driver, hosts=None, **settings):
    return cloud(driver, hosts, policy="pack", limits=UNCAPPED, **settings)


async def places(hosts, *requests):
    """The host and the allocation of each VM that is sent, after the requests one after another."""
    async with packing(driver := FakeDriver()) as controller:
        await controller.add_hosts(hosts)
        for request in requests:
            await controller.request(request)
            await controller.idle()
    return {action.vm: (action.host, action.allocation) for action in driver.sent}


def waiting(controller):
    return [name for name, home in homes(controller).items() if home is None]


def shares(*amounts):
    return [VM(f"v{n}", {"gpu": amount}) for n, amount in enumerate(amounts)]


def singly(vms):
    return ([each] for each in vms)


def two_cells(name, first, second):
    return Host(name, {"cpu": first + second}, cells=[{"cpu": first}, {"cpu": second}])


async def test_a_share_goes_where_it_leaves_what_other_vms_can_use():
    async with packing(driver := FakeDriver()) as controller:
        await controller.add_hosts([Host("h", {"gpu": 3})])
        given = {f"v{n}": {"gpu": [gpu]} for n, gpu in enumerate([0, 0, 1, 2])}
        await controller.adopt(shares(0.5, 0.5, 0.5, 0.3), host="h", allocations=given)
        # On the fullest GPU with room, it would take the place of a half.
        await controller.request([VM("small", {"gpu": 0.2})])
        await controller.idle()
        assert driver.sent[0].allocation == {"gpu": (2,)}


async def test_a_vm_without_a_gpu_leaves_the_cores_that_gpus_need():
    hosts = [Host("gpus", {"cpu": 16, "gpu": 4}), Host("plain", {"cpu": 16})]
    jobs = [VM(f"job{n}", {"cpu": 4, "gpu": 1}) for n in range(4)]
    found = await places(hosts, jobs[:1], [VM("web", {"cpu": 8})], jobs[1:])
    assert (found["web"][0], len(found)) == ("plain", 5)


async def test_a_batch_without_gpus_is_packed_onto_the_hosts_without():
    hosts = [Host("gpus", {"cpu": 16, "gpu": 4}), *(Host(f"p{n}", {"cpu": 10}) for n in range(3))]
    webs = [VM(f"web{n}", {"cpu": size}) for n, size in enumerate([4] * 3 + [3] * 6)]
    found = await places(hosts, [VM("job", {"cpu": 4, "gpu": 1})], webs)
    assert sorted(name for name, (home, _) in found.items() if home == "gpus") == ["job"]
    assert len(found) == 10


@pytest.mark.parametrize("size", [{"gpu": 0.3}, {"gpu": 1, "cpu": 16}, {"gpu": 0.4, "cpu": 7}])
async def test_like_vms_fill_a_host_before_the_next_is_opened(size):
    hosts = [Host(f"h{n}", {"cpu": 40, "gpu": 4}) for n in range(3)]
    found = await places(hosts, *singly(VM(f"v{n}", size) for n in range(14)))
    order = [home for home, _ in found.values()]
    assert order == sorted(order)


async def test_a_small_vm_spares_the_cells_that_a_wide_one_needs():
    hosts = [two_cells("even", 16, 16), two_cells("uneven", 44, 8)]
    wide = [VM(f"wide{n}", {"cpu": 16}, cells=2, pin=h.id) for n, h in enumerate(hosts)]
    late = VM("late", {"cpu": 16}, cells=2)
    found = await places(hosts, wide, [VM("small", {"cpu": 2}, cells=1)], [late])
    assert (found["small"], found["late"][0]) == (("uneven", {"cells": (0,)}), "even")


@pytest.mark.parametrize("cells", [2, 4])
async def test_a_batch_fills_every_cell(cells):
    hosts = [Host(f"h{n}", {"cpu": 14 * cells}, cells=[{"cpu": 14}] * cells) for n in range(9)]
    sizes = [(8, 2), (4, 1), (4, 1), (3, 1), (3, 1), (3, 1), (3, 1)] * (3 * cells)
    vms = [VM(f"v{n}", {"cpu": cpu}, cells=span) for n, (cpu, span) in enumerate(sizes)]
    found = await places(hosts, vms)
    assert (len(found), len({home for home, _ in found.values()})) == (len(vms), 6)


async def test_a_batch_of_shares_that_fits_in_only_one_way_is_placed_whole():
    assert len(await places([Host("h", {"gpu": 2})], shares(0.2, 0.2, 0.2, 0.5, 0.4, 0.5))) == 6


def random_hardware(draw):
    def a_host(name):
        cells = [{"cpu": draw.choice([0, 8, 12])} for _ in range(draw.choice([0, 1, 2, 4]))]
        size = {"cpu": 48, "memory": 64, "gpu": draw.choice([0, 1, 4])}
        return Host(name, size, cells=cells, devices=draw.choice([["gpu"], ["gpu"], []]))

    gpus = draw.choice([[0], [0, 0, 0.3, 0.6, 1, 1.5]])
    kinds = [
        ({"cpu": draw.randint(1, 9), "memory": draw.randint(0, 9), "gpu": draw.choice(gpus)}, cells)
        for cells in (None, None, 1, 1, 2, 3)
    ]
    vms = [VM(f"v{n}", size, cells=c) for n, (size, c) in enumerate(draw.choices(kinds, k=48))]
    return [a_host(f"h{n}") for n in range(6)], vms[:20], vms[20:23], vms[23:24], vms[24:]


@pytest.mark.parametrize("seed", range(8))
async def test_what_is_cached_between_cycles_changes_no_choice(seed, monkeypatch):
    def forgetful(gauge, *arguments):
        gauge._losses.clear()
        return losses(gauge, *arguments)

    case, losses = random_hardware(random.Random(seed)), fragmentation._BankModel.losses
    found = await places(*case)
    monkeypatch.setattr(fragmentation._BankModel, "losses", forgetful)
    assert found
    assert await places(*case) == found


def sized(*sizes, **options):
    return [vm(f"v{n}", size, **options) for n, size in enumerate(sizes)]


@pytest.mark.parametrize(
    ("hosts", "sizes", "left_out"),
    [
        ([10, 10], [4, 4, 3, 3, 3, 3, 3], ["v6"]),  # One by one, two would wait.
        ([10, 10], [3, 3, 3, 3, 4, 4, 4], ["v6"]),
        ([8], [8, 4, 4], ["v0"]),
        ([8], [5, 4], ["v1"]),
        ([8], [4, 5], ["v1"]),
        ([8], [8, 4, 4, 4, 4], ["v1", "v2", "v3", "v4"]),  # Far too many, so age decides.
    ],
)
async def test_a_batch_that_almost_fits_leaves_out_the_fewest_and_youngest(hosts, sizes, left_out):
    async with packing(FakeDriver(), {f"h{n}": size for n, size in enumerate(hosts)}) as controller:
        await controller.request(sized(*sizes))
        await controller.idle()
        assert waiting(controller) == left_out


@functools.cache
def can_hold(rooms, sizes):
    return not sizes or any(
        can_hold(tuple(sorted((*rooms[:n], room - sizes[0], *rooms[n + 1 :]))), sizes[1:])
        for n, room in enumerate(rooms)
        if room >= sizes[0]
    )


@pytest.mark.parametrize("seed", range(20))
async def test_those_left_out_are_what_an_exhaustive_search_finds(seed):
    draw = random.Random(seed)
    sizes = [draw.randint(2, 9) for _ in range(10)]
    rooms = (third := (sum(sizes) - draw.randint(1, 7)) // 3, third + 1, third - 1)
    best = next(
        out
        for count in range(3)
        for out in sorted(itertools.combinations(range(10), count), reverse=True)
        if can_hold(rooms, tuple(size for n, size in enumerate(sizes) if n not in out))
    )
    async with packing(FakeDriver(), {f"h{n}": size for n, size in enumerate(rooms)}) as controller:
        await controller.request(sized(*sizes))
        await controller.idle()
        assert waiting(controller) == [f"v{n}" for n in best]


async def test_a_large_batch_keeps_its_packing_when_one_vm_is_too_many():
    async with packing(FakeDriver(), {f"h{n}": 10 for n in range(50)}) as controller:
        await controller.request(sized(*[4] * 50, *[3] * 101))
        await controller.idle()
        assert waiting(controller) == ["v150"]


async def test_one_applications_batch_leaves_out_the_fewest_too():
    async with packing(FakeDriver(), {"h": 8}) as controller:
        await controller.add_application(Application("app"))
        await controller.request(sized(8, 4, 4, application="app"))
        await controller.idle()
        assert waiting(controller) == ["v0"]


async def test_a_higher_priority_is_not_left_out_for_more_vms():
    async with packing(FakeDriver(), {"h": 8}) as controller:
        await controller.request([*sized(4, 4), vm("urgent", 8, priority=1)])
        await controller.idle()
        assert waiting(controller) == ["v0", "v1"]


async def test_a_vm_that_is_left_out_reserves_room_and_is_not_passed_over_again():
    async with packing(FakeDriver(), {"h": 8}) as controller:
        await controller.request(sized(8, 4, 4))
        await until(10)
        await controller.request([vm("x", 4), vm("y", 4)])
        await controller.release(["v1", "v2"])
        await until(20)
        assert waiting(controller) == ["x", "y"]


@pytest.mark.parametrize(("waited", "left_out"), [(50, ["v0"]), (70, ["v1", "v2"])])
async def test_an_overdue_vm_is_not_left_out(waited, left_out):
    async with packing(FakeDriver(), tuning=Tuning(reserve_for=60)) as controller:
        await controller.request(sized(8, 4, 4))
        await until(waited)
        await controller.add_hosts([host("h", 8)])
        await settle()
        await controller.idle()
        assert waiting(controller) == left_out


def test_the_benchmarks_checkers_find_impossible_allocations():
    node = {"cpu_milli": "9", "memory_mib": "9", "gpu": "2", "CPU1": "4", "RAM1": "9"}
    pod = {"cpu_milli": "1", "memory_mib": "1", "num_gpu": "1", "gpu_milli": "600"}
    row = {"flavor_vcpus": "3", "flavor_ram": "1", "numa": "1"}

    def faults(check, rows, key, *given):
        return list(check([node], rows, {n: (0, {key: each}) for n, each in enumerate(given)}))

    assert not faults(hardware.gpu_faults, [pod] * 2, "gpu", (0,), (1,))
    assert not faults(hardware.cell_faults, [row], "cells", (0,))
    for wrong in [(0,), (0,)], [(2,)], [()], [(0, 1)]:
        assert faults(hardware.gpu_faults, [pod] * 2, "gpu", *wrong)
        assert faults(hardware.cell_faults, [row] * 2, "cells", *wrong)


@pytest.mark.skipif(not DATA.exists(), reason="the public data is not beside the project")
def test_a_huawei_sequence_is_placed_whole_near_its_bound_with_cells():
    # Rounding the linear programme leaves one of this sequence's largest VMs without a host.
    run = hardware.fill_cells(DATA / "huawei", "C3", None, 1)
    assert run["left out"] == 0
    assert run["hosts"] <= hardware.BOUNDS["C3"] * 1.02


@pytest.mark.skipif(not DATA.exists(), reason="the public data is not beside the project")
def test_a_tenth_of_alibabas_gpus_is_filled_to_95_percent():
    assert hardware.fill_gpus(DATA / "alibaba-gpu", 100, 0, 10)["allocated"] >= 95
