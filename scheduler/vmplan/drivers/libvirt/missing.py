"""Delays the report that a domain is gone until every host has been polled since it vanished.

A domain that was migrated by hand can be missing from the polls of both its hosts, and forgetting
its VM would lose the VM's rules.
"""

from collections.abc import Mapping

import attrs

from vmplan.cluster.facts import Unmanaged
from vmplan.drivers.libvirt.inventory import DomainInventory, KnownState
from vmplan.drivers.libvirt.observation import HostInfo


class MissingDomains:
    def __init__(self) -> None:
        self._reported: dict[str, HostInfo] = {}
        """Each host's domains as last reported to the controller."""
        self._missing_since: dict[tuple[str, str], float] = {}
        """When each (host, domain) first went missing, until all hosts have been polled since."""
        self._were_down: set[str] = set()
        """The hosts that are down, or are back and have a domain in `_missing_since`."""

    def added_back(
        self, infos: Mapping[str, HostInfo], known: KnownState, oldest: float, now: float
    ) -> dict[str, HostInfo]:
        """The poll results, plus the known VMs that went missing after the `oldest` poll began."""
        present = {name for info in infos.values() for name in info.domains}
        missed, self._missing_since = self._missing_since, {}
        for host, info in infos.items():
            kept = {}
            for name, domain in self._reported.get(host, info).domains.items():
                since = missed.get((host, name), now)
                if name not in present and since >= oldest and known.vm_hosts.get(name) == host:
                    kept[name], self._missing_since[host, name] = domain, since
            self._reported[host] = attrs.evolve(info, domains={**info.domains, **kept})
        return {host: self._reported[host] for host in infos}

    def mark_unconfirmed(self, inventory: DomainInventory, down: Mapping[str, str]) -> None:
        """List as unmanaged each domain that was added back on a host that has been down.

        Its VM is not forgotten, but does not seem to have survived a crash of the host either.
        """
        unconfirmed = [(host, vm) for host, vm in self._missing_since if host in self._were_down]
        self._were_down = {*down, *(host for host, _ in unconfirmed)}
        for host, name in unconfirmed:
            running = inventory.running.get(host, [])
            for vm in [vm for vm in running if vm.id == name]:
                running.remove(vm)
                inventory.unmanaged[host].append(Unmanaged(name, {}, reason="it has just vanished"))
