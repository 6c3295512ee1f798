"""Accounting for everything that VMs consume except CPU and memory, which the planner counts.

That is disk space, network leases, PCI devices, NUMA nodes and CURRENT_VMS requirements. Each has
its own tracker, and `ResourceTracker` combines them. Hosts keep a fixed order, so a `row` is an
index into every mask and score array.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol

import attrs
import numpy as np

from vmplan import values
from vmplan.cluster.columns import Floats, Mask
from vmplan.cluster.rules import expressions
from vmplan.cluster.rules.expressions import Attribute
from vmplan.drivers.opennebula.model.attribute_table import AttributeTable
from vmplan.drivers.opennebula.model.demand import AffinityGroup, OneDemand
from vmplan.drivers.opennebula.model.hardware import HardwareTracker
from vmplan.drivers.opennebula.model.leases import LeaseTracker
from vmplan.drivers.opennebula.model.rank_conf import RankConf
from vmplan.drivers.opennebula.model.records import OneHost
from vmplan.drivers.opennebula.model.request import SchedulerRequest
from vmplan.drivers.opennebula.model.storage import StorageTracker
from vmplan.errors import InputError
from vmplan.plan.action import Operation

_CURRENT_VMS = "CURRENT_VMS"


@attrs.frozen
class Decision:
    """One action of a plan: the host, system datastore and networks that a VM gets."""

    operation: Operation
    vm: int
    host: int
    datastore: int
    networks: Mapping[int, int] = attrs.field(factory=dict, hash=False)
    """Network ID by NIC ID."""


class Tracker(Protocol):
    """Tracks one kind of resource on every host."""

    def allows(self, group: AffinityGroup) -> Mask | bool:
        """The hosts that can take the whole group. A plain bool applies to every host."""

    def shortage(self, group: AffinityGroup) -> str:
        """Describe what the hosts that `allows` rejects are short of."""


class ResourceTracker:
    def __init__(self, request: SchedulerRequest, hosts: Sequence[OneHost], conf: RankConf) -> None:
        """Only the datastores and networks of `request` are used."""
        self._hosts = hosts
        self._attributes = AttributeTable(map(_host_attributes, hosts))
        self.storage = StorageTracker(request.datastores, hosts)
        self._leases = LeaseTracker(request.networks, hosts, different=conf.different_vnets)
        self._hardware = HardwareTracker(hosts)
        self._current_vms = _CurrentVMsTracker(hosts)
        self._all: list[Tracker] = [self._current_vms, self._hardware, self.storage, self._leases]
        self._tie_break = np.argsort(np.argsort([host.id for host in hosts])) / max(len(hosts), 1)

    def allows(self, group: AffinityGroup) -> Mask:
        mask = np.ones(len(self._hosts), dtype=np.bool_)
        for tracker in self._all:
            mask &= tracker.allows(group)
        return mask

    def refusals(self, group: AffinityGroup, among: Mask) -> list[str]:
        """Why the hosts in `among` are rejected. A host is listed only under its first reason."""
        found = []
        for tracker in self._all:
            if (refused := among & np.logical_not(tracker.allows(group))).any():
                found.append(f"{tracker.shortage(group)} {self.on_hosts(refused)}")
                among = among & ~refused
        return found

    def on_hosts(self, mask: Mask) -> str:
        ids = sorted(self._hosts[row].id for row in np.flatnonzero(mask).tolist())
        noun = "hosts" if len(ids) > 1 else "host"
        return f"({noun} {values.some(map(str, ids), 5)})"

    def scores(self, demand: OneDemand) -> Floats:
        """The VM's rank of each host. Ties go to the higher ID, as in the rank scheduler."""
        scores: Floats = self._attributes.scores(demand.rank) + self._tie_break
        return scores

    def claim(self, group: AffinityGroup, row: int) -> list[Decision]:
        """Claim resources for the group on a host that `allows` has accepted."""
        host = self._hosts[row].id
        datastores, networks = self.storage.claim(group, row), self._leases.claim(group, row)
        self._hardware.claim(group, row)
        self._current_vms.claim(group, row)
        cpu, memory = sum(d.vm.cpu for d in group), sum(d.vm.memory for d in group) * 1024
        self._attributes.change(row, RUNNING_VMS=len(group), CPU_USAGE=cpu, MEM_USAGE=memory)
        # A new VM has no monitoring data yet, so assume that it uses all that it requests.
        self._attributes.change(row, USED_CPU=cpu, FREE_CPU=-cpu)
        self._attributes.change(row, USED_MEMORY=memory, FREE_MEMORY=-memory)
        decisions = []
        for demand, datastore, nics in zip(group, datastores, networks, strict=True):
            operation = Operation.MIGRATE if demand.migrates else Operation.DEPLOY
            decisions.append(Decision(operation, demand.vm.id, host, datastore, nics))
        return decisions


def _host_attributes(host: OneHost) -> dict[str, str]:
    """A host's attributes, with its allocations standing in for missing monitoring data."""
    return {
        "USED_CPU": str(host.cpu_usage),
        "FREE_CPU": str(host.max_cpu - host.cpu_usage),
        "USED_MEMORY": str(host.mem_usage),
        "FREE_MEMORY": str(host.max_mem - host.mem_usage),
        **host.attributes,
    }


class _CurrentVMsTracker:
    """Rechecks requirements on CURRENT_VMS, which placing another VM in this plan can break."""

    def __init__(self, hosts: Sequence[OneHost]) -> None:
        self._size, self._attributes = len(hosts), AttributeTable(host.attributes for host in hosts)
        self._untouched = np.ones(len(hosts), dtype=np.bool_)
        self._planned: dict[str, list[int]] = defaultdict(list)
        self._present: dict[str, list[int]] = defaultdict(list)
        for row, host in enumerate(hosts):
            for vm in host.vms:
                self._present[str(vm)].append(row)

    def allows(self, group: AffinityGroup) -> Mask | bool:
        allowed: Mask | bool = True
        for demand in group:
            if _CURRENT_VMS in demand.vm.requirement.upper():
                try:
                    requirement = expressions.requirement(demand.vm.requirement)
                except InputError:
                    # Only oned can parse it. Its verdict holds for hosts that got no new VM.
                    allowed &= self._untouched
                    continue
                before = self._test(requirement, self._present)
                allowed &= ~before | self._test(requirement, self._present, self._planned)
        return allowed

    def shortage(self, group: AffinityGroup) -> str:
        return "this plan brings a VM that SCHED_REQUIREMENTS rules out"

    def claim(self, group: AffinityGroup, row: int) -> None:
        self._untouched[row] = False
        for demand in group:
            self._planned[str(demand.vm.id)].append(row)

    def _test(self, requirement: expressions.Requirement, *places: dict[str, list[int]]) -> Mask:
        def holds(vm: str) -> Mask:
            mask = np.zeros(self._size, dtype=np.bool_)
            mask[[row for place in places for row in place.get(vm, ())]] = True
            return mask

        current = Attribute.of_lists(holds, self._size)
        return requirement.test(
            lambda name: current if name == _CURRENT_VMS else self._attributes.given(name),
            self._size,
        )
