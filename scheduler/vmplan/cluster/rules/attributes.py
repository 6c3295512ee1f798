"""The hosts' attributes as expressions name them, in OpenNebula's units.

A label wins over a built-in attribute of the same name.
"""

from collections.abc import Callable, Iterable

import numpy as np

from vmplan.cluster.columns import Columns, Mask
from vmplan.cluster.resources import SCALE
from vmplan.cluster.rules.expressions import Attribute

_UNITS = {"cpu": 100, "memory": 1024}
_ALIASES = {"CPU_USAGE": "USED_CPU", "MEM_USAGE": "USED_MEMORY"} | {
    f"{measure}_MEM": f"{measure}_MEMORY" for measure in ("MAX", "FREE", "USED")
}


class Attributes:
    def __init__(self, hosts: Columns, host_of: Callable[[str], Iterable[str]]) -> None:
        """`host_of` gives the hosts that a VM is on or planned for."""
        self._hosts = hosts
        self._host_of = host_of

    def __call__(self, name: str) -> Attribute | None:
        hosts = self._hosts
        if (fixed := hosts.memo(("attribute", name), lambda: self._fixed(name))) is not None:
            return fixed
        if name == "RUNNING_VMS":
            return Attribute.of_numbers(hosts.vms.astype(np.float64))
        if name == "CURRENT_VMS":
            return Attribute.of_lists(self._holds, len(hosts.ids))
        measure, _, rest = _ALIASES.get(name, name).partition("_")
        resource = next((r for r in sorted(hosts.capacity) if r.upper() == rest), None)
        if resource is None or measure not in ("MAX", "FREE", "USED"):
            return None
        column = hosts.free[resource] if measure == "FREE" else hosts.capacity[resource]
        if measure == "USED":
            column = column - hosts.free[resource]
        return Attribute.of_numbers(column * _UNITS.get(resource, 1) / SCALE)

    def changing(self, names: frozenset[str]) -> frozenset[str]:
        """The attributes among `names` that change as VMs come and go."""
        return self._hosts.memo(
            ("changing", names),
            lambda: frozenset(
                name
                for name in names
                if _ALIASES.get(name, name).startswith(("FREE_", "USED_", "RUNNING_", "CURRENT_"))
                and self._fixed(name) is None
            ),
        )

    def _holds(self, vm: str) -> Mask:
        return self._hosts.only(self._host_of(vm))

    def _fixed(self, name: str) -> Attribute | None:
        """An attribute that no placement changes: a label, or the host's ID or cluster."""
        hosts = self._hosts.hosts
        labels = self._hosts.memo("labels", lambda: sorted({k for h in hosts for k in h.labels}))
        if keys := [key for key in labels if key.upper() == name]:
            cells = [next((h.labels[k] for k in keys if k in h.labels), None) for h in hosts]
            return Attribute.of_texts(cells)
        if name in ("NAME", "ID", "CLUSTER"):
            return Attribute.of_texts([h.cluster if name == "CLUSTER" else h.id for h in hosts])
        return None
