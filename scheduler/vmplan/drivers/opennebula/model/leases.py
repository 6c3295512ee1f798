"""The book of leases: which network each automatic NIC gets in each cluster.

NICs take their best network in turn, and an earlier one gives way if a later one has no other. So
a VM is refused only when there is no assignment at all.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from vmplan import values
from vmplan.cluster.columns import Mask
from vmplan.drivers.opennebula.model.demand import Party
from vmplan.drivers.opennebula.model.figures import Ranking
from vmplan.drivers.opennebula.model.pools import Network
from vmplan.drivers.opennebula.model.records import OneHost

Assignment = dict[int, int]
"""The network of each NIC."""


class Leases:
    def __init__(
        self, networks: Mapping[int, Network], hosts: Sequence[OneHost], *, different: bool
    ) -> None:
        self._networks, self._hosts, self._different = networks, hosts, different
        self._ranking = Ranking({n.id: n.attributes for n in networks.values()})
        self._free = {n.id: n.free for n in networks.values()}
        clusters, self._places = np.unique([h.cluster_id for h in hosts], return_inverse=True)
        self._clusters: list[int] = clusters.tolist()

    def allows(self, party: Party) -> Mask | bool:
        if not any(demand.nics for demand in party):
            return True
        ranked = self._ranked(party)
        able = [self._assign(ranked, cluster) is not None for cluster in self._clusters]
        return np.array(able, dtype=np.bool_)[self._places]

    def lack(self, party: Party) -> str:
        ids = sorted({n for demand in party for nic in demand.nics for n in nic.networks})
        count = sum(len(demand.nics) for demand in party)
        apart = self._different and any(len(demand.nics) > 1 for demand in party)
        wanted = "a lease" if count == 1 else f"{count} leases"
        wanted += ", each NIC of a VM in a different one," * apart
        return f"its networks ({values.some(map(str, ids))}) cannot give {wanted} in the cluster"

    def take(self, party: Party, row: int) -> list[Assignment]:
        """Each VM's networks, on a host that is allowed."""
        if not any(demand.nics for demand in party):
            return [{} for _ in party]
        assignments = self._assign(self._ranked(party), self._hosts[row].cluster_id)
        assert assignments is not None
        for assignment in assignments:
            for network in assignment.values():
                self._free[network] -= 1
                self._ranking.change(self._ranking.rows[network], USED_LEASES=1)
        return assignments

    def _ranked(self, party: Party) -> list[dict[int, list[int]]]:
        best_first = self._ranking.best_first
        return [{nic.id: best_first(nic.networks, nic.rank) for nic in d.nics} for d in party]

    def _assign(self, ranked: list[dict[int, list[int]]], cluster: int) -> list[Assignment] | None:
        spent: Counter[int] = Counter()

        def room(network: int) -> int:
            if cluster not in self._networks[network].clusters:
                return 0
            free = self._free[network] - spent[network]
            return min(free, 1) if self._different else free

        assignments = []
        for wishes in ranked:
            seats: dict[int, list[int]] = {}
            if not all(_seat(nic, wishes, room, seats, set()) for nic in wishes):
                return None
            assignments.append({nic: network for network in seats for nic in seats[network]})
            spent.update(assignments[-1].values())
        return assignments


def _seat(
    nic: int,
    wishes: Mapping[int, list[int]],
    room: Callable[[int], int],
    seats: dict[int, list[int]],
    tried: set[int],
) -> bool:
    """Give a NIC a network, moving others if need be: one step of a bipartite matching."""
    for network in wishes[nic]:
        if len(seats.get(network, ())) < room(network):
            seats.setdefault(network, []).append(nic)
            return True
    for network in wishes[nic]:
        if network not in tried:
            tried.add(network)
            for place, other in enumerate(seats.get(network, ())):
                if _seat(other, wishes, room, seats, tried):
                    seats[network][place] = nic
                    return True
    return False
