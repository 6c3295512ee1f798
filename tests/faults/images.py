"""Checks of what a prefetch does to its host's images, judged by what the host really has.

They run when `apply` is called, since a VM that is planned later cannot recall an eviction.
"""

from collections.abc import Iterator

from tests.faults.cloud import Cloud
from tests.faults.fleet import Fleet
from tests.faults.injector import FaultInjector
from tests.faults.store import Database
from vmplan.plan.action import Action, Operation
from vmplan.state.persistence.tables import ACTIONS, VMS


class ImageChecker:
    def __init__(self, cloud: Cloud, db: Database, fleet: Fleet, injector: FaultInjector) -> None:
        self._cloud = cloud
        self._db = db
        self._fleet = fleet
        self._injector = injector

    def called(self, method: str, action: Action) -> None:
        if method == "apply" and action.operation is Operation.PREFETCH:
            self._injector.counts["eviction"] += len(action.evict)
            for fault in self._violations(action):
                self._injector.fail(f"{action}: {fault}")

    def _violations(self, action: Action) -> Iterator[str]:
        cloud, fleet, host = self._cloud, self._fleet, action.host
        most = cloud.hosts[host].max_images
        if action.evict and most is None:
            yield "it evicts from a host that has no bound"
        # The controller may not know yet of a guest that has drifted.
        guests = [vm for vm, at in fleet.presence() if at == host and vm not in fleet.drifted]
        for vm in guests:
            if cloud.vms[vm].image in action.evict:
                yield f"it evicts {cloud.vms[vm].image}, which {vm} uses"
        kept = fleet.images[host].difference(action.evict) | {action.image}
        spare = kept - self._needed(host)
        if most is not None and len(kept) > most and spare:
            yield f"{host} gets {len(kept)} images, over its max_images, and keeps {spare} unused"

    def _needed(self, host: str) -> set[str | None]:
        """The images of the VMs and prefetches that the database has on or on the way to a host."""
        rows = [row for row in self._db.rows(ACTIONS) if row["host"] == host]
        vms = [row["id"] for row in self._db.rows(VMS) if row["host"] == host]
        vms += [row["vm"] for row in rows if row["vm"]]
        return {self._cloud.vms[vm].image for vm in vms} | {row["image"] for row in rows}
