"""Tracks each host's free PCI devices and NUMA nodes.

Many hosts have identical free hardware, so each distinct state gets an index, and whether a request
fits is computed once for each state.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vmplan.cluster.columns import Mask
from vmplan.drivers.opennebula.model import numa, pci
from vmplan.drivers.opennebula.model.demand import AffinityGroup
from vmplan.drivers.opennebula.model.records import OneHost

_MAX_CACHED = 500
_UNKNOWN = -1

_State = tuple[pci.Devices, numa.Nodes]
_Requests = tuple[tuple[pci.Devices, numa.Topology | None], ...]


class HardwareTracker:
    def __init__(self, hosts: Sequence[OneHost]) -> None:
        self._states: list[_State] = []
        self._indexes: dict[_State, int] = {}
        states = [self._index((host.devices, host.nodes)) for host in hosts]
        self._host_states = np.array(states, dtype=np.intp)
        self._fit_cache: dict[_Requests, NDArray[np.int8]] = {}

    def allows(self, group: AffinityGroup) -> Mask | bool:
        if not (requests := _requests(group)):
            return True
        if len(self._fit_cache) > _MAX_CACHED:
            self._fit_cache.clear()
        known = self._fit_cache.get(requests, np.empty(0, dtype=np.int8))
        new = np.full(len(self._states) - len(known), _UNKNOWN, dtype=np.int8)
        fits = self._fit_cache[requests] = np.concatenate([known, new])
        for index in set(self._host_states[fits[self._host_states] == _UNKNOWN].tolist()):
            fits[index] = _state_after(self._states[index], requests) is not None
        return fits[self._host_states].astype(np.bool_)

    def shortage(self, group: AffinityGroup) -> str:
        wanted = []
        if any(demand.vm.devices for demand in group):
            wanted.append("PCI devices")
        if any(demand.vm.topology for demand in group):
            wanted.append("NUMA cores, memory or huge pages")
        return f"too few {', or '.join(wanted)} are free"

    def claim(self, group: AffinityGroup, row: int) -> None:
        if requests := _requests(group):
            state = _state_after(self._states[self._host_states[row]], requests)
            assert state is not None
            self._host_states[row] = self._index(state)

    def _index(self, state: _State) -> int:
        index = self._indexes.setdefault(state, len(self._states))
        if index == len(self._states):
            self._states.append(state)
        return index


def _requests(group: AffinityGroup) -> _Requests:
    return tuple((d.vm.devices, d.vm.topology) for d in group if d.vm.devices or d.vm.topology)


def _state_after(state: _State, requests: _Requests) -> _State | None:
    """A host's free hardware after it grants the requests, or None if they do not fit."""
    devices, nodes = state
    for wanted, topology in requests:
        if (taken := pci.choose(devices, wanted)) is None:
            return None
        if (left := numa.allocate(nodes, topology, {device.node for device in taken})) is None:
            return None
        devices, nodes = tuple(device for device in devices if device not in taken), left
    return devices, nodes
