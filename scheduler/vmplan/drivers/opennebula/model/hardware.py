"""The book of each host's PCI devices and NUMA nodes.

Hosts that are in the same state share one verdict, and a verdict is worked out once.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vmplan.cluster.columns import Mask
from vmplan.drivers.opennebula.model import numa, pci
from vmplan.drivers.opennebula.model.demand import Party
from vmplan.drivers.opennebula.model.records import OneHost

_KEPT_WISHES = 500
_UNKNOWN = -1

_State = tuple[pci.Devices, numa.Nodes]
_Wishes = tuple[tuple[pci.Wishes, numa.Topology | None], ...]


class Hardware:
    def __init__(self, hosts: Sequence[OneHost]) -> None:
        self._states: list[_State] = []
        self._numbers: dict[_State, int] = {}
        self._of_host = np.array([self._number((h.devices, h.nodes)) for h in hosts], dtype=np.intp)
        self._verdicts: dict[_Wishes, NDArray[np.int8]] = {}

    def allows(self, party: Party) -> Mask | bool:
        if not (wishes := _wishes(party)):
            return True
        if len(self._verdicts) > _KEPT_WISHES:
            self._verdicts.clear()
        known = self._verdicts.get(wishes, np.empty(0, dtype=np.int8))
        new = np.full(len(self._states) - len(known), _UNKNOWN, dtype=np.int8)
        verdicts = self._verdicts[wishes] = np.concatenate([known, new])
        for number in set(self._of_host[verdicts[self._of_host] == _UNKNOWN].tolist()):
            verdicts[number] = _after(self._states[number], wishes) is not None
        return verdicts[self._of_host].astype(np.bool_)

    def lack(self, party: Party) -> str:
        wanted = ["PCI devices"] * any(demand.vm.devices for demand in party)
        wanted += ["NUMA cores, memory or huge pages"] * any(d.vm.topology for d in party)
        return f"too few {', or '.join(wanted)} are free"

    def take(self, party: Party, row: int) -> None:
        if wishes := _wishes(party):
            state = _after(self._states[self._of_host[row]], wishes)
            assert state is not None
            self._of_host[row] = self._number(state)

    def _number(self, state: _State) -> int:
        number = self._numbers.setdefault(state, len(self._states))
        if number == len(self._states):
            self._states.append(state)
        return number


def _wishes(party: Party) -> _Wishes:
    return tuple((d.vm.devices, d.vm.topology) for d in party if d.vm.devices or d.vm.topology)


def _after(state: _State, wishes: _Wishes) -> _State | None:
    devices, nodes = state
    for wanted, topology in wishes:
        if (taken := pci.choose(devices, wanted)) is None:
            return None
        if (left := numa.allocate(nodes, topology, {device.node for device in taken})) is None:
            return None
        devices, nodes = tuple(device for device in devices if device not in taken), left
    return devices, nodes
