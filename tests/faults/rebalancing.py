"""A rebalancing's preview must keep N+1, judged from the database by trying every placement."""

from collections.abc import Mapping

from tests.faults.cloud import Cloud
from tests.faults.fleet import Fleet
from tests.faults.injector import FaultInjector
from tests.faults.losses import Guest, Layout
from tests.faults.store import Database, RowDict
from tests.faults.supervisor import Supervisor
from vmplan.errors import InputError
from vmplan.state.persistence.tables import ACTIONS, HOSTS, VM_DATA, VMS

_RULES = "pin", "hosts", "requires", "requirement", "conflicts", "beside", "replaces", "groups"


class RebalancingChecker:
    """It judges a cluster at rest in which only the hosts' sums decide where a VM fits."""

    def __init__(
        self,
        cloud: Cloud,
        db: Database,
        fleet: Fleet,
        supervisor: Supervisor,
        injector: FaultInjector,
    ) -> None:
        self._cloud = cloud
        self._db = db
        self._fleet = fleet
        self._supervisor = supervisor
        self._injector = injector
        self._rows: list[list[RowDict]] = []
        self._changes = 0
        db.after_commit.append(self._committed)

    async def preview(self, cluster: str) -> None:
        changes = self._changes
        if (homes := self._homes(cluster)) is None:
            return
        try:
            result = await self._supervisor.call_until_answered(
                lambda controller: controller.rebalance(cluster, dry_run=True)
            )
        except InputError:
            return
        if changes != self._changes or homes != self._homes(cluster):
            return
        if result.preview.moves:
            self._injector.counts["rebalancing held to N+1"] += 1
        before = self._protected(cluster, homes)
        for move in result.preview.moves:
            homes[move.vm] = move.host
            if lost := before - self._protected(cluster, homes):
                self._injector.fail(f"a rebalancing leaves {min(lost)} unprotected: {move}")
        if self._cloud.settings["headroom"] and "unprotected" not in result.preview.note:
            left = set(self._hosts(cluster)) - self._protected(cluster, homes)
            if left := left - self._stranding(cluster, homes):
                self._injector.fail(f"a rebalancing neither protects {min(left)} nor says so")

    def _committed(self) -> None:
        rows = [self._db.rows(table) for table in (ACTIONS, HOSTS, VMS, VM_DATA)]
        self._changes += rows != self._rows
        self._rows = rows

    def _hosts(self, cluster: str) -> list[str]:
        return [row["id"] for row in self._db.rows(HOSTS) if row["cluster"] == cluster]

    def _homes(self, cluster: str) -> dict[str, str] | None:
        """Each VM's host, if the cluster is one to judge."""
        cloud, db, hosts = self._cloud, self._db, self._hosts(cluster)
        rows = [row for row in db.rows(VMS) if row["host"] in hosts]
        if cloud.hardware or cloud.applications or self._fleet.drifted or db.rows(ACTIONS):
            return None
        if not all(map(db.is_in_service, hosts)):
            return None
        for row in rows:
            ruled = any(getattr(cloud.vms[row["id"]], rule) for rule in _RULES)
            if ruled or db.facts(row["id"]) or row["state"] != "running" or row["released"]:
                return None
        homes = {row["id"]: row["host"] for row in rows}
        return None if any(self._is_overfull(host, homes) for host in hosts) else homes

    def _is_overfull(self, host: str, homes: Mapping[str, str]) -> bool:
        sizes = [self._db.occupied(host), *(self._db.size(vm) for vm in homes if homes[vm] == host)]
        capacity = self._cloud.hosts[host].resources
        return any(sum(size.get(r, 0) for size in sizes) > n for r, n in capacity.items())

    def _layout(self, hosts: list[str], homes: Mapping[str, str]) -> Layout:
        cloud, db = self._cloud, self._db
        vms = [cloud.sized(vm, db.size(vm)) for vm in homes]
        guests = (
            Guest(vm, homes[vm.id], frozenset(), frozenset(hosts), vm.on_lost != "forget")
            for vm in vms
        )
        return Layout(cloud.hosts, guests, {host: db.occupied(host) for host in hosts})

    def _stranding(self, cluster: str, homes: Mapping[str, str]) -> set[str]:
        """The hosts with a VM that is too large for every other."""
        layout = self._layout(hosts := self._hosts(cluster), homes)
        guests = (guest for host in hosts for guest in layout.restarting(host))
        return {guest.host for guest in guests if layout.is_stranded(guest, hosts)}

    def _protected(self, cluster: str, homes: Mapping[str, str]) -> set[str]:
        layout = self._layout(hosts := self._hosts(cluster), homes)
        return {lost for lost in hosts if layout.protects(lost, hosts)}
