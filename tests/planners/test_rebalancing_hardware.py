"""Rebalancing with cells and devices, judged from the allocations that the driver is given."""

import asyncio
import random
from collections import Counter

import pytest

from vmplan import VM, ActionFailed, Controller, Facts, Host, Limits, Outcome, Rebalancing

CELL = {"cpu": 8, "memory": 16}


def pieces(vm, allocation):
    """What a VM takes of a host, and of each of its cells and devices."""
    taken = Counter(vm.resources)
    cells, devices = allocation.get("cells", ()), allocation.get("gpu", ())
    assert len(set(cells)) == (vm.cells or 0)
    for cell in cells:
        taken.update({(name, cell): vm.resources[name] / vm.cells for name in CELL})
    left = vm.resources.get("gpu", 0)
    for device in devices:
        taken["gpu", device] += (share := min(left, 1))
        left -= share
    assert left == 0
    return taken


def room_of(host):
    room = Counter(host.resources)
    room.update({(n, i): cell[n] for i, cell in enumerate(host.cells) for n in cell})
    room.update(("gpu", device) for device in range(int(host.resources.get("gpu", 0))))
    return room


class Hardware:
    """A driver with accounts of its own. A VM is on both hosts while it migrates."""

    def __init__(self, hosts, seed=0, failing=0.0):
        self.rooms = {host.id: room_of(host) for host in hosts}
        self.places, self.faults, self.given = {}, [], []
        self._draw, self._failing = random.Random(seed), failing

    def fits(self, host, taken):
        there = (each for (_, at), each in self.places.items() if at == host)
        return sum(there, taken) <= self.rooms[host]

    async def apply(self, action):
        self.given.append((action.vm, action.host, dict(action.allocation)))
        try:
            taken = pieces(action.spec, action.allocation)
            assert self.fits(action.host, taken)
        except AssertionError:
            self.faults.append(action)
            raise
        self.places[action.vm, action.host] = taken
        await asyncio.sleep(self._draw.random())
        failed = self._draw.random() < self._failing
        del self.places[action.vm, action.host if failed else action.source]
        if failed:
            raise ActionFailed("it did not arrive")
        return Outcome.DONE

    async def adopt(self, controller, vm, host, **allocation):
        self.places[vm.id, host] = pieces(vm, allocation)
        await controller.adopt([vm], host=host)
        if allocation:
            await controller.record_facts({vm.id: Facts(allocation=allocation)})


def host(name, cells=2, gpu=2):
    size = {name: 2 * amount for name, amount in CELL.items()} | ({"gpu": gpu} if gpu else {})
    return Host(name, size, cells=[CELL] * cells)


def opened(driver, **settings):
    limits = Limits(per_host=None, per_cluster=None)
    return Controller.open(":memory:", driver, limits=limits, rebalancing=Rebalancing(**settings))


async def rebalanced(hosts, running, **settings):
    driver = Hardware(hosts)
    async with opened(driver, **settings) as controller:
        await controller.add_hosts(hosts)
        for vm, at, allocation in running:
            await driver.adopt(controller, vm, at, **allocation)
        result = await controller.rebalance("default")
        await controller.idle()
    assert (result.receipt.refused, driver.faults) == ([], [])
    assert driver.given == [(move.vm, move.host, move.allocation) for move in result.preview.moves]
    return [(move.vm, move.host, *move.after) for move in result.preview.moves]


def sharing(name, gpu, **options):
    return VM(name, {"cpu": 1, "memory": 1, "gpu": gpu}, **options)


async def test_a_vm_stays_if_only_the_sum_of_the_devices_has_room():
    running = [(sharing(f"a{i}", 0.5, movable=False), "h1", {"gpu": [i]}) for i in range(2)]
    for share, expected in (0.75, []), (0.5, [("b", "h1")]):
        lone = sharing("b", share), "h2", {"gpu": [0]}
        assert await rebalanced([host("h1"), host("h2")], [*running, lone], goal="pack") == expected


async def test_room_is_made_on_a_device_and_the_arrival_awaits_it():
    running = [
        (sharing("fixed", 0.5, movable=False), "h1", {"gpu": [0]}),
        (sharing("small", 0.25), "h1", {"gpu": [1]}),
        (sharing("whole", 1, prefers=["h1"]), "h2", {"gpu": [0]}),
    ]
    moves = await rebalanced([host("h1"), host("h2"), host("h3")], running, tolerance=0.9)
    assert moves == [("small", "h3"), ("whole", "h1", 0)]


async def test_a_vm_in_cells_goes_only_to_a_host_that_has_them():
    running = [(VM(f"v{i}", CELL, cells=1), "h1", {"cells": [i]}) for i in range(2)]
    hosts = [host("h1"), host("h2", cells=0), host("h3"), host("h4")]
    assert await rebalanced(hosts, running) == [("v0", "h3")]


async def random_run(seed, failing):
    draw = random.Random(seed)
    hosts = [
        host(f"h{i}", draw.choice([0, 2, 2, 2]), draw.choice([0, 2, 2, 4]))
        for i in range(draw.randint(3, 5))
    ]
    driver = Hardware(hosts, seed, failing)
    goal, tolerance = draw.choice(["spread", "pack"]), draw.choice([0, 0.1])
    async with opened(driver, goal=goal, tolerance=tolerance) as controller:
        await controller.add_hosts(hosts)
        for number in range(8 * len(hosts)):
            size = {"cpu": draw.choice([1, 2, 4, 6]), "memory": draw.choice([2, 4, 8, 12])}
            gpu, cells = draw.choice([0, 0, 0.25, 0.5, 0.75, 1, 1.5]), draw.choice([0, 1, 1, 2])
            vm = VM(
                f"v{number}",
                size | ({"gpu": gpu} if gpu else {}),
                cells=cells or None,
                prefers=[draw.choice(hosts).id] * (draw.random() < 0.2),
            )
            allocation = {"cells": draw.sample(range(2), cells)}
            allocation["gpu"] = draw.sample(range(3), int(-(-gpu // 1)))
            at = min(draw.choice(hosts).id, draw.choice(hosts).id)
            if driver.fits(at, pieces(vm, allocation)):
                await driver.adopt(controller, vm, at, **allocation)
        result = await controller.rebalance("default")
        records = await controller.wait(result.receipt)
        assert (result.receipt.refused, driver.faults) == ([], []), seed
        if not failing:
            assert {record.state for record in records} <= {"done"}, seed
            planned = [(move.vm, move.host, move.allocation) for move in result.preview.moves]
            assert sorted(driver.given, key=str) == sorted(planned, key=str), seed
            again = await controller.rebalance("default", dry_run=True)
            assert again.preview.moves == [] or result.preview.note, seed
        return result.preview.moves


@pytest.mark.parametrize("failing", [0, 0.3])
async def test_no_move_is_refused_or_overfills_a_cell_or_a_device(failing):
    moves = [move for seed in range(20) for move in await random_run(seed, failing)]
    assert sum(bool(move.after and move.allocation) for move in moves) > 5
