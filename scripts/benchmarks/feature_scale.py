"""What one feature costs from request to running, on a fleet that grows with the number of VMs.

Each trial returns the CPU time of a `Controller` on the memory store and the virtual clock, and
checks through the public API that the feature did its work.
"""

import asyncio
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import attrs

from benchmarks.trial import Figures, require
from benchmarks.workload import fleet
from vmplan import VM, Action, Controller, Group, Host, Limits, Outcome
from vmplan.simulation.clock import run_virtual

_GROUP_SIZE = 5
_ZONES = 4
_VMS_PER_IMAGE = 100
_WAVES = 10
_BOOT_SECONDS, _DOWNLOAD_SECONDS, _WAVE_SECONDS = 5, 60, 60


def rules(count: int) -> Figures:
    """Every VM is in a group of five: apart by host, apart by rack, or together by rack."""
    hosts, vms = fleet(count)
    kinds = [("apart", None), ("apart", "rack"), ("together", "rack")]
    for index, vm in enumerate(vms):
        keep, by = kinds[(number := index // _GROUP_SIZE) % len(kinds)]
        vms[index] = attrs.evolve(vm, groups=[Group(f"g{number}", keep, by=by)])
    return _measure(hosts, [vms], _Recorder())


def big_rule(count: int) -> Figures:
    """One group keeps a twentieth of the VMs apart, and one pattern keeps as many off its hosts."""
    hosts, vms = fleet(count)
    group = Group("all", "apart")
    databases = [attrs.evolve(vm, id=f"db-{vm.id}", groups=[group]) for vm in vms[::20]]
    batch = [attrs.evolve(vm, conflicts=["db-*"]) for vm in vms[1::20]]
    vms[::20], vms[1::20] = databases, batch

    def verify(placed: dict[str, str]) -> None:
        shared = {placed[vm.id] for vm in databases} & {placed[vm.id] for vm in batch}
        require(not shared, f"{len(shared)} hosts have VMs that conflict")

    return _measure(hosts, [vms], _Recorder(), verify)


def expressions(count: int) -> Figures:
    """Every VM asks for a zone: by a label, by an expression, or by one with a rank."""
    hosts, vms = fleet(count)
    hosts = [attrs.evolve(host, labels={"zone": f"z{i % _ZONES}"}) for i, host in enumerate(hosts)]
    wanted = {vm.id: f"z{index % _ZONES}" for index, vm in enumerate(vms)}
    for index, vm in enumerate(vms):
        zone = wanted[vm.id]
        options = [
            {"requires": {"zone": zone}},
            {"requirement": f'ZONE = "{zone}" & MAX_CPU > 3200'},
            {"requirement": f'ZONE = "{zone}" & FREE_CPU > 0', "rank": "FREE_CPU"},
        ]
        vms[index] = attrs.evolve(vm, **options[index % len(options)])

    def verify(placed: dict[str, str]) -> None:
        zones = {host.id: host.labels["zone"] for host in hosts}
        require({vm: zones[host] for vm, host in placed.items()} == wanted, "a VM left its zone")

    return _measure(hosts, [vms], _Recorder(), verify)


def cells(count: int, policy: str = "spread") -> Figures:
    """Hosts have two NUMA cells, and every VM is bound to one or to both."""
    hosts, vms = fleet(count)
    halves = ({name: amount / 2 for name, amount in host.resources.items()} for host in hosts)
    hosts = [attrs.evolve(host, cells=[half] * 2) for host, half in zip(hosts, halves, strict=True)]
    vms = [attrs.evolve(vm, cells=2 if vm.resources["cpu"] >= 8 else 1) for vm in vms]
    driver = _Recorder()

    def verify(placed: dict[str, str]) -> None:
        by_id, used = {host.id: host for host in hosts}, Counter()
        for vm in vms:
            host, given = by_id[placed[vm.id]], driver.deploys[vm.id].allocation["cells"]
            require(len(set(given)) == vm.cells, f"{vm.id} has the cells {given}")
            for cell in given:
                for name, amount in vm.resources.items():
                    used[host.id, cell, name] += amount / vm.cells
                    within = used[host.id, cell, name] <= host.cells[cell][name]
                    require(within, f"cell {cell} of {host.id} is overfull")

    return _measure(hosts, [vms], driver, verify, policy=policy)


def devices(count: int, policy: str = "spread") -> Figures:
    """Hosts have eight GPUs, and every other VM takes a share of one, a whole one, or two."""
    hosts, vms = fleet(count)
    hosts = [attrs.evolve(host, resources={**host.resources, "gpu": 8}) for host in hosts]
    shares = random.Random(0).choices([0.25, 0.5, 1, 2], k=count)
    vms[::2] = [
        attrs.evolve(vm, resources={**vm.resources, "gpu": share})
        for vm, share in zip(vms[::2], shares, strict=False)
    ]
    driver = _Recorder()

    def verify(placed: dict[str, str]) -> None:
        used = Counter()
        for vm in vms[::2]:
            given, asked = driver.deploys[vm.id].allocation["gpu"], vm.resources["gpu"]
            require(len(set(given)) == max(asked, 1), f"{vm.id} has the GPUs {given}")
            used.update({(placed[vm.id], device): min(asked, 1) for device in given})
        require(max(used.values()) <= 1, "a GPU is overbooked")

    return _measure(hosts, [vms], driver, verify, policy=policy)


def images(count: int, prefetch: bool = True) -> Figures:
    """VMs come in ten waves, with an image for every hundred. Each host starts with one image.

    A boot takes five seconds and a download a minute. The cluster's cap grows with the fleet.
    """
    hosts, vms = fleet(count)
    names = [f"image{i}" for i in range(max(count // _VMS_PER_IMAGE, 2))]
    hosts = [attrs.evolve(host, images=[names[i % len(names)]]) for i, host in enumerate(hosts)]
    popularity = [1 / rank for rank in range(1, len(names) + 1)]
    asked = random.Random(0).choices(names, popularity, k=count)
    vms = [attrs.evolve(vm, image=image) for vm, image in zip(vms, asked, strict=True)]
    driver = _Prefetcher(hosts, vms) if prefetch else _Downloader(hosts, vms)

    def verify(placed: dict[str, str]) -> None:
        require(driver.downloads, "no image was downloaded")
        require(driver.downloads < count / 2, f"{driver.downloads} downloads: caches were ignored")
        require(not prefetch or driver.prefetched, "no image was prefetched")

    waves = [vms[first::_WAVES] for first in range(_WAVES)]
    limits = Limits(per_cluster=max(len(hosts) // 5, 1))
    return _measure(hosts, waves, driver, verify, limits=limits)


class _Recorder:
    """A driver whose deploys take no time, and that keeps each VM's."""

    def __init__(self) -> None:
        self.deploys: dict[str, Action] = {}

    async def apply(self, action: Action) -> Outcome:
        self.deploys[action.vm] = action
        return Outcome.DONE


class _Downloader(_Recorder):
    """A driver whose deploys first download the image, if their host lacks it."""

    def __init__(self, hosts: Sequence[Host], vms: Sequence[VM]) -> None:
        super().__init__()
        self.downloads = 0
        self._cached = defaultdict(set, {host.id: set(host.images) for host in hosts})
        self._image_of = {vm.id: vm.image for vm in vms}

    async def apply(self, action: Action) -> Outcome:
        await self._download(action.host, self._image_of[action.vm])
        await asyncio.sleep(_BOOT_SECONDS)
        return await super().apply(action)

    async def _download(self, host: str, image: str) -> None:
        if image not in self._cached[host]:
            self.downloads += 1
            await asyncio.sleep(_DOWNLOAD_SECONDS)
            self._cached[host].add(image)


class _Prefetcher(_Downloader):
    operations = frozenset({"deploy", "terminate", "prefetch"})
    prefetched = 0

    async def apply(self, action: Action) -> Outcome:
        if action.operation != "prefetch":
            return await super().apply(action)
        await self._download(action.host, action.image)
        self.prefetched += 1
        return Outcome.DONE


def _measure(
    hosts: list[Host],
    waves: list[list[VM]],
    driver: _Recorder,
    verify: Callable[[dict[str, str]], None] = lambda placed: None,
    **settings: object,
) -> Figures:
    vms = [vm for wave in waves for vm in wave]

    async def run() -> float:
        clock = asyncio.get_running_loop().time
        async with Controller.open(":memory:", driver, clock=clock, **settings) as controller:
            await controller.add_hosts(hosts)
            began = time.process_time()
            for index, wave in enumerate(waves):
                await asyncio.sleep(_WAVE_SECONDS if index else 0)
                await controller.request(wave)
            await controller.idle()
            seconds = time.process_time() - began
            running = controller.status().counts["vms_running"]
            require(running == len(vms), f"{running} of {len(vms)} VMs run")
            return seconds

    seconds = run_virtual(run())
    placed = {vm: action.host for vm, action in driver.deploys.items()}
    check(hosts, vms, placed)
    verify(placed)
    return {"seconds": seconds}


def check(hosts: list[Host], vms: list[VM], placed: dict[str, str | None]) -> None:
    """Every VM has a host, no host is overfull, and every group is kept."""
    by_id, used, places = {host.id: host for host in hosts}, Counter(), defaultdict(list)
    for vm in vms:
        require(host := by_id.get(placed.get(vm.id)), f"{vm.id} has no host")
        for name, amount in vm.resources.items():
            used[host.id, name] += amount
            require(used[host.id, name] <= host.resources[name], f"{host.id} is overfull")
        for group in vm.groups:
            places[group].append(host.labels[group.by] if group.by else host.id)
    for group, taken in places.items():
        wanted = len(taken) if group.keep == "apart" else 1
        require(len(set(taken)) == wanted, f"group {group.name} is broken")
