"""Checks that a VM breaks no soft rule at its start, while a host is plainly free of its rivals.

That a soft rule keeps no VM waiting is a matter of liveness: `room.py` knows only the hard rules.
"""

import attrs

from tests.faults.cloud import Cloud
from tests.faults.injector import FaultInjector
from tests.faults.recent import RecentCommits, names
from tests.faults.store import RowDict, parsed
from vmplan.cluster.vm import VM
from vmplan.simulation.checker import capacity_violation


def _are_rivals(one: VM, other: VM) -> bool:
    """Whether any rule is about the two VMs. Those of the judged VMs all keep them apart."""
    return names(one, other) or names(other, one) or any(g in other.groups for g in one.groups)


@attrs.define(eq=False)
class SoftRuleChecker:
    _cloud: Cloud
    _recent: RecentCommits
    _injector: FaultInjector

    def committed(self) -> None:
        cloud, recent = self._cloud, self._recent
        for deploy in recent.planned:
            if deploy["operation"] != "deploy" or not self._is_judged(
                vm := cloud.vms[deploy["vm"]]
            ):
                continue
            if not (recent.is_first_try(deploy) and self._is_calm()):
                continue
            cluster = cloud.hosts[host := deploy["host"]].cluster
            hosts = sorted(h for h in recent.plain_hosts() if cloud.hosts[h].cluster == cluster)
            if free := next((each for each in hosts if self._is_open_to(vm, each)), None):
                self._injector.counts["VM whose soft rules can plainly be kept"] += 1
                for rival in recent.staying_on(host):
                    if _are_rivals(vm, rival):
                        self._injector.fail(
                            f"{vm.id} breaks a soft rule beside {rival.id} on {host}, "
                            f"although {free} is free"
                        )

    def _is_judged(self, vm: VM) -> bool:
        """Whether a VM has soft rules that keep it apart from others, and no hard rule."""
        if not (vm.groups or "conflicts" in vm.soft):
            return False
        hard = vm.pin or vm.hosts or vm.requires or vm.cluster or vm.beside or vm.replaces
        if hard or (vm.conflicts and "conflicts" not in vm.soft):
            return False
        if any(group.hard or group.keep != "apart" or group.limit > 1 for group in vm.groups):
            return False
        leads = any(vm.id in other.beside for other in self._cloud.vms.values())
        return not leads and self._recent.is_as_requested(vm.id)

    def _is_calm(self) -> bool:
        """Whether a cycle can have booked nothing but deploys, even among its refused decisions."""
        cloud, commits = self._cloud, self._recent.commits
        if cloud.hardware or cloud.settings["headroom"] or any(c.gangs() for c in commits):
            return False
        if any(parsed(row["standing"]).get("hold") for c in commits for row in c.hosts):
            return False
        replaces = any(vm.replaces for vm in cloud.vms.values())
        return not replaces and self._recent.vms_are_as_requested()

    def _is_open_to(self, vm: VM, host: str) -> bool:
        """Whether a host has room and no rival, with every VM that a cycle may have put there."""
        cloud, commits = self._cloud, self._recent.commits
        others = [cloud.vms[name] for name in self._perhaps_on(host) - {vm.id}]
        loads = [parsed(row["occupied"]) for c in commits for row in c.hosts if row["id"] == host]
        sizes = [each.resources for each in others]
        reserved = any(row["reserved"] == host for commit in commits for row in commit.vms)
        return not (
            reserved
            or any(_are_rivals(vm, other) for other in others)
            or any(capacity_violation(cloud.hosts[host], vm.resources, [*sizes, x]) for x in loads)
        )

    def _perhaps_on(self, host: str) -> set[str]:
        recent = self._recent
        started = {row["vm"] for row in recent.planned if row["operation"] == "deploy"}

        def may_come(action: RowDict) -> bool:
            unsent = action["operation"] == "deploy" and not action["sends"]
            return action["host"] == host or (unsent and action not in recent.planned)

        found = {row["vm"] for c in recent.commits for row in c.actions if may_come(row)}
        for row in (row for commit in recent.commits for row in commit.vms):
            if row["host"] == host or (row["state"] == "waiting" and row["id"] not in started):
                found.add(row["id"])
        return found & self._cloud.vms.keys()
