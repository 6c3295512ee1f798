"""Tracks free network leases, and chooses the network of each automatic NIC.

Each NIC in order takes its best network, but gives way if a later NIC has no other choice. So a VM
is rejected only when no assignment exists.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from vmplan import values
from vmplan.cluster.columns import Mask
from vmplan.drivers.opennebula.model.attribute_table import Ranking
from vmplan.drivers.opennebula.model.demand import AffinityGroup
from vmplan.drivers.opennebula.model.records import Network, OneHost

Assignment = dict[int, int]
"""Network ID by NIC ID."""


class LeaseTracker:
    def __init__(
        self, networks: Mapping[int, Network], hosts: Sequence[OneHost], *, different: bool
    ) -> None:
        self._networks, self._hosts, self._different = networks, hosts, different
        self._ranking = Ranking({n.id: n.attributes for n in networks.values()})
        self._free = {n.id: n.free for n in networks.values()}
        cluster_ids = [host.cluster_id for host in hosts]
        clusters, self._cluster_of_row = np.unique(cluster_ids, return_inverse=True)
        self._clusters: list[int] = clusters.tolist()

    def allows(self, group: AffinityGroup) -> Mask | bool:
        if not any(demand.nics for demand in group):
            return True
        ranked = self._ranked(group)
        able = [self._assign(ranked, cluster) is not None for cluster in self._clusters]
        return np.array(able, dtype=np.bool_)[self._cluster_of_row]

    def shortage(self, group: AffinityGroup) -> str:
        ids = sorted({n for demand in group for nic in demand.nics for n in nic.networks})
        count = sum(len(demand.nics) for demand in group)
        apart = self._different and any(len(demand.nics) > 1 for demand in group)
        wanted = "a lease" if count == 1 else f"{count} leases"
        if apart:
            wanted += ", each NIC of a VM in a different one,"
        return f"its networks ({values.some(map(str, ids))}) cannot give {wanted} in the cluster"

    def claim(self, group: AffinityGroup, row: int) -> list[Assignment]:
        """Claim leases on a host that `allows` has accepted. Returns each VM's networks."""
        if not any(demand.nics for demand in group):
            return [{} for _ in group]
        assignments = self._assign(self._ranked(group), self._hosts[row].cluster_id)
        assert assignments is not None
        for assignment in assignments:
            for network in assignment.values():
                self._free[network] -= 1
                self._ranking.change(self._ranking.rows[network], USED_LEASES=1)
        return assignments

    def _ranked(self, group: AffinityGroup) -> list[dict[int, list[int]]]:
        best_first = self._ranking.best_first
        return [{nic.id: best_first(nic.networks, nic.rank) for nic in d.nics} for d in group]

    def _assign(self, ranked: list[dict[int, list[int]]], cluster: int) -> list[Assignment] | None:
        spent: Counter[int] = Counter()

        def room(network: int) -> int:
            if cluster not in self._networks[network].clusters:
                return 0
            free = self._free[network] - spent[network]
            return min(free, 1) if self._different else free

        assignments = []
        for preferences in ranked:
            nics_on: dict[int, list[int]] = {}
            if not all(_augment(nic, preferences, room, nics_on, set()) for nic in preferences):
                return None
            assignments.append({nic: network for network in nics_on for nic in nics_on[network]})
            spent.update(assignments[-1].values())
        return assignments


def _augment(
    nic: int,
    preferences: Mapping[int, list[int]],
    room: Callable[[int], int],
    nics_on: dict[int, list[int]],
    tried: set[int],
) -> bool:
    """Assign a network to a NIC, moving other NICs if needed: a bipartite matching step."""
    for network in preferences[nic]:
        if len(nics_on.get(network, ())) < room(network):
            nics_on.setdefault(network, []).append(nic)
            return True
    for network in preferences[nic]:
        if network not in tried:
            tried.add(network)
            for place, other in enumerate(nics_on.get(network, ())):
                if _augment(other, preferences, room, nics_on, tried):
                    nics_on[network][place] = nic
                    return True
    return False
