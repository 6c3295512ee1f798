"""Snapshots of a run at regular intervals, for the demo's live view."""

import asyncio

import attrs

from vmplan.plan.action import Action, Operation
from vmplan.runtime.controller import Controller
from vmplan.simulation.clock import now
from vmplan.simulation.fleet import SimulatedFleet
from vmplan.state.queries.status import Status


@attrs.frozen(kw_only=True)
class HostFrame:
    host: str
    load: float
    """The share in use of its fullest resource."""
    image: str | None
    """The image that it is downloading, or else the last one that it has downloaded."""
    downloaded: float
    """How much of that image it has, from 0 to 1."""
    deploy: Action | None

    @property
    def downloading(self) -> bool:
        return self.image is not None and self.downloaded < 1

    @property
    def boots_beside_download(self) -> bool:
        """Whether it boots a VM of one image while it downloads another."""
        spec = self.deploy and self.deploy.spec
        return self.downloading and spec is not None and spec.image != self.image


@attrs.frozen
class Frame:
    hosts: list[HostFrame]
    status: Status

    @property
    def boots_beside_downloads(self) -> int:
        return sum(host.boots_beside_download for host in self.hosts)


@attrs.define(kw_only=True)
class Recorder:
    """An observer of a run. Another thread may read `frames` while they are being added."""

    start: float
    interval: float
    count: int
    frames: list[Frame] = attrs.Factory(list)

    async def __call__(self, fleet: SimulatedFleet, controller: Controller) -> None:
        await asyncio.sleep(self.start)
        for _ in range(self.count):
            self.frames.append(Frame(_hosts(fleet), controller.status()))
            await asyncio.sleep(self.interval)


def _hosts(fleet: SimulatedFleet) -> list[HostFrame]:
    moment = now()
    latest = {d.host: d for d in fleet.caches.downloads if d.start < moment and not d.failed}
    actions = (job.action for job in fleet.in_flight)
    deploys = {action.host: action for action in actions if action.operation is Operation.DEPLOY}
    frames = []
    for host in fleet.checker.hosts.values():
        vms, download = fleet.checker.present[host.id].values(), latest.get(host.id)
        loads = (
            sum(vm.resources.get(name, 0) for vm in vms) / capacity
            for name, capacity in host.resources.items()
            if capacity
        )
        frames.append(
            HostFrame(
                host=host.id,
                load=max(loads, default=0),
                image=download.image if download else None,
                downloaded=download.progress if download else 0,
                deploy=deploys.get(host.id),
            )
        )
    return frames
