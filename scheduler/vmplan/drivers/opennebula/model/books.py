"""All that VMs use up beside CPU and memory, over a fixed order of hosts.

What is taken was allowed, and is taken from every book or from none.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from vmplan import values
from vmplan.cluster.columns import Floats, Mask
from vmplan.cluster.rules import expressions
from vmplan.cluster.rules.expressions import Attribute
from vmplan.drivers.opennebula.model.demand import Book, Demand, Party
from vmplan.drivers.opennebula.model.figures import Figures
from vmplan.drivers.opennebula.model.hardware import Hardware
from vmplan.drivers.opennebula.model.leases import Leases
from vmplan.drivers.opennebula.model.rank_conf import RankConf
from vmplan.drivers.opennebula.model.records import OneHost
from vmplan.drivers.opennebula.model.request import Request
from vmplan.drivers.opennebula.model.storage import Storage
from vmplan.errors import InputError
from vmplan.plan.action import Operation

_CURRENT_VMS = "CURRENT_VMS"


@attrs.frozen
class Decision:
    operation: Operation
    vm: int
    host: int
    datastore: int
    networks: Mapping[int, int] = attrs.field(factory=dict, hash=False)
    """By NIC."""


class Books:
    def __init__(self, request: Request, hosts: Sequence[OneHost], conf: RankConf) -> None:
        """Of `request`, only the datastores and networks are read."""
        self._hosts = hosts
        self._figures = Figures(_allocated_use(host) | dict(host.attributes) for host in hosts)
        self.storage = Storage(request.datastores, hosts)
        self._leases = Leases(request.networks, hosts, different=conf.different_vnets)
        self._hardware = Hardware(hosts)
        self._neighbours = _Neighbours(hosts)
        self._books: list[Book] = [self._neighbours, self._hardware, self.storage, self._leases]
        self._tie = np.argsort(np.argsort([host.id for host in hosts])) / max(len(hosts), 1)

    def allows(self, party: Party) -> Mask:
        mask = np.ones(len(self._hosts), dtype=np.bool_)
        for book in self._books:
            mask &= book.allows(party)
        return mask

    def refusals(self, party: Party, among: Mask) -> list[str]:
        """Why hosts are not allowed. Each is named once, under the first book that refuses it."""
        found = []
        for book in self._books:
            if (refused := among & np.logical_not(book.allows(party))).any():
                found.append(f"{book.lack(party)} {self.on_hosts(refused)}")
                among = among & ~refused
        return found

    def on_hosts(self, mask: Mask) -> str:
        ids = sorted(self._hosts[row].id for row in np.flatnonzero(mask).tolist())
        return f"(host{'s' * (len(ids) > 1)} {values.some(map(str, ids), 5)})"

    def scores(self, demand: Demand) -> Floats:
        """Its rank of each host. A fraction gives a tie to the higher ID, as rank does."""
        scores: Floats = self._figures.scores(demand.rank) + self._tie
        return scores

    def take(self, party: Party, row: int) -> list[Decision]:
        """Put a party on a host that is allowed."""
        datastores, networks = self.storage.take(party, row), self._leases.take(party, row)
        self._hardware.take(party, row)
        self._neighbours.take(party, row)
        cpu, memory = sum(d.vm.cpu for d in party), sum(d.vm.memory for d in party) * 1024
        self._figures.change(row, RUNNING_VMS=len(party), CPU_USAGE=cpu, MEM_USAGE=memory)
        # Until they are monitored, VMs are taken to use all that they ask for.
        self._figures.change(
            row, USED_CPU=cpu, FREE_CPU=-cpu, USED_MEMORY=memory, FREE_MEMORY=-memory
        )
        return [
            Decision(
                Operation.MIGRATE if demand.migrates else Operation.DEPLOY,
                demand.vm.id,
                self._hosts[row].id,
                datastore,
                nics,
            )
            for demand, datastore, nics in zip(party, datastores, networks, strict=True)
        ]


def _allocated_use(host: OneHost) -> dict[str, str]:
    """Stands in for the monitoring figures that a host lacks."""
    return {
        "USED_CPU": str(host.cpu_usage),
        "FREE_CPU": str(host.max_cpu - host.cpu_usage),
        "USED_MEMORY": str(host.mem_usage),
        "FREE_MEMORY": str(host.max_mem - host.mem_usage),
    }


class _Neighbours:
    """oned has judged each requirement, but the plan itself can turn one on CURRENT_VMS false."""

    def __init__(self, hosts: Sequence[OneHost]) -> None:
        self._size, self._figures = len(hosts), Figures(host.attributes for host in hosts)
        self._untouched = np.ones(len(hosts), dtype=np.bool_)
        self._planned: dict[str, list[int]] = defaultdict(list)
        self._present: dict[str, list[int]] = defaultdict(list)
        for row, host in enumerate(hosts):
            for vm in host.vms:
                self._present[str(vm)].append(row)

    def allows(self, party: Party) -> Mask | bool:
        allowed: Mask | bool = True
        for demand in party:
            if _CURRENT_VMS in demand.vm.requirement.upper():
                try:
                    requirement = expressions.requirement(demand.vm.requirement)
                except InputError:
                    # oned could read it, and its verdict stands where this plan changes nothing.
                    allowed &= self._untouched
                    continue
                before = self._test(requirement, self._present)
                allowed &= ~before | self._test(requirement, self._present, self._planned)
        return allowed

    def lack(self, party: Party) -> str:
        return "this plan brings a VM that SCHED_REQUIREMENTS rules out"

    def take(self, party: Party, row: int) -> None:
        self._untouched[row] = False
        for demand in party:
            self._planned[str(demand.vm.id)].append(row)

    def _test(self, requirement: expressions.Requirement, *places: dict[str, list[int]]) -> Mask:
        def holds(vm: str) -> Mask:
            mask = np.zeros(self._size, dtype=np.bool_)
            mask[[row for place in places for row in place.get(vm, ())]] = True
            return mask

        current = Attribute.of_lists(holds, self._size)
        return requirement.test(
            lambda name: current if name == _CURRENT_VMS else self._figures.given(name), self._size
        )
