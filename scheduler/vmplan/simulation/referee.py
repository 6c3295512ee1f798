"""Who is where on the simulated hosts, and what no scheduler may do there.

These books are kept from the actions alone, with plain loops. They share nothing with a scheduler's
but the descriptions of hosts and VMs and the reader of name patterns, so one fault cannot hide in
both. A VM counts on a host from the start of its arrival to the end of its departure.
"""

from collections import Counter, defaultdict

from vmplan.cluster.group import Group
from vmplan.cluster.host import Host
from vmplan.cluster.rules.globs import glob
from vmplan.cluster.vm import VM
from vmplan.formats.scenario import Scenario


def thousandths(amount: float) -> int:
    return round(amount * 1000)


class Referee:
    def __init__(self, scenario: Scenario) -> None:
        self.hosts = {host.id: host for host in scenario.hosts}
        self.closed: set[str] = set()
        """The hosts that an operator has closed to new VMs."""
        self.present: defaultdict[str, dict[str, VM]] = defaultdict(dict)
        self._used: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._places: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        """The hosts that have each value of each label."""
        for host in scenario.hosts:
            self.describe(host)

    def describe(self, host: Host) -> None:
        for label in self.hosts[host.id].labels.items():
            self._places[label].pop(host.id, None)
        for label in host.labels.items():
            self._places[label][host.id] = None
        self.hosts[host.id] = host

    def enter(self, vm: VM, host: str) -> None:
        self.present[host][vm.id] = vm
        self._used[host].update({name: thousandths(n) for name, n in vm.resources.items()})

    def leave(self, vm: VM, host: str) -> None:
        if self.present[host].pop(vm.id, None):
            self._used[host].subtract({name: thousandths(n) for name, n in vm.resources.items()})

    def objection(self, vm: VM, host_id: str) -> str | None:
        """Why a VM may not arrive on a host now."""
        host = self.hosts[host_id]
        if host_id in self.closed:
            return "the host is closed to new VMs"
        return self._room(vm, host) or _suitability(vm, host) or self._company(vm, host)

    def _room(self, vm: VM, host: Host) -> str | None:
        for name, amount in vm.resources.items():
            room = thousandths(host.resources.get(name, 0) * host.overcommit.get(name, 1))
            room -= thousandths(host.occupied.get(name, 0))
            if amount and self._used[host.id][name] + thousandths(amount) > room:
                return f"the host has too little {name}"
        return None

    def _company(self, vm: VM, host: Host) -> str | None:
        for other in self.present[host.id].values():
            if _shuns(vm, other) or _shuns(other, vm):
                return f"it may not share a host with {other.id}"
        for group in vm.groups:
            if group.hard and group.keep == "apart" and self._crowded(vm, group, host):
                return str(group)
        return None

    def _crowded(self, vm: VM, group: Group, host: Host) -> bool:
        if group.by is not None and group.by not in host.labels:
            return True
        place = [host.id] if group.by is None else self._places[group.by, host.labels[group.by]]
        rivals = {
            other.id
            for neighbour in place
            for other in self.present[neighbour].values()
            for theirs in other.groups
            if theirs.name == group.name and (group.domain is None or theirs.domain != group.domain)
        }
        return len(rivals - {vm.id}) >= group.limit


def _suitability(vm: VM, host: Host) -> str | None:
    if vm.cluster not in (None, host.cluster):
        return f"the VM belongs in cluster {vm.cluster}"
    kept = {
        "pin": vm.pin in (None, host.id),
        "hosts": vm.hosts is None or host.id in vm.hosts,
        "requires": all(host.labels.get(k) in wanted for k, wanted in (vm.requires or {}).items()),
    }
    broken = [rule for rule, holds in kept.items() if not holds and rule not in vm.soft]
    return f"its {broken[0]} rules the host out" if broken else None


def _shuns(vm: VM, other: VM) -> bool:
    patterns = vm.replaces if "conflicts" in vm.soft else (*vm.conflicts, *vm.replaces)
    return any(glob(pattern).matches(other.id) for pattern in patterns)
