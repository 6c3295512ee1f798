"""Checks that a VM starts on the host that it prefers, where nothing could speak against that."""

from collections import deque
from collections.abc import Container

import attrs

from tests.faults.cloud import Cloud
from tests.faults.headroom import STALENESS
from tests.faults.injector import FaultInjector
from tests.faults.store import Database, RowDict
from vmplan.cluster.vm import VM
from vmplan.simulation.checker import capacity_violation
from vmplan.state.persistence.tables import ACTIONS, HISTORY, HOSTS, VMS


@attrs.define(eq=False)
class PreferenceChecker:
    _cloud: Cloud
    _db: Database
    _drifted: Container[str]
    _injector: FaultInjector
    _unused: deque[set[str]] = attrs.Factory(lambda: deque(maxlen=STALENESS + 1))
    """After each of the last commits, the hosts in service with no earlier action open, and no
    load of others."""
    _last_action: int = 0

    def committed(self) -> None:
        db = self._db
        if not db.keys(HOSTS):
            return
        older = [row for row in db.rows(ACTIONS) if row["id"] <= self._last_action]
        busy = {row[end] for row in older for end in ("host", "source")}
        self._unused.append({h for h in db.keys(HOSTS) if h not in busy and self._is_vacant(h)})
        for row in db.rows(ACTIONS):
            if row["id"] > self._last_action:
                self._last_action = row["id"]
                if (row["operation"], row["cause"]) == ("deploy", "request"):
                    self._check(row, self._cloud.vms[row["vm"]])

    def _is_vacant(self, host: str) -> bool:
        return self._db.is_in_service(host) and not self._db.occupied(host)

    def _check(self, deploy: RowDict, vm: VM) -> None:
        if (best := next(iter(vm.prefers), None)) and self._is_open_to(vm, best):
            self._injector.counts["VM whose first choice is open"] += 1
            if deploy["host"] != best:
                self._injector.fail(f"{vm.id} goes to {deploy['host']}, although it prefers {best}")

    def _is_open_to(self, vm: VM, host: str) -> bool:
        """Whether the host could hold every VM at once, none has a rule, and nothing has failed."""
        cloud, db = self._cloud, self._db
        others = [each for each in cloud.vms.values() if each is not vm]
        rules = (
            vm.pin,
            vm.groups,
            *(each.conflicts or each.replaces or each.beside for each in others),
        )
        changed = cloud.resizes or cloud.earlier or any(any(each) for each in cloud.facts.values())
        if any(rules) or changed or cloud.hardware or cloud.queues or cloud.settings["headroom"]:
            return False
        if vm.id in self._drifted or any(row["state"] != "done" for row in db.rows(HISTORY)):
            return False
        sizes = [each.resources for each in others]
        return (
            all(host in hosts for hosts in self._unused)
            and db.row(VMS, vm.id)["started_at"] is None
            and not capacity_violation(cloud.hosts[host], vm.resources, sizes)
        )
