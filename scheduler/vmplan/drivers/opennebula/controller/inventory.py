"""Turns a full poll of oned into a call of `Controller.sync`.

A VM is forgotten only on firm evidence: its own record shows that it is gone, or it has no readable
record and its host no longer lists it. Any other unreadable VM keeps its capacity.
"""

import contextlib
from collections.abc import Collection, Iterable, Mapping

import anyio
import attrs

from vmplan.cluster.facts import Facts, Unmanaged
from vmplan.cluster.host import Host, HostUsage
from vmplan.cluster.vm import VM
from vmplan.drivers.opennebula.controller.describe import CloudView, describe_host
from vmplan.drivers.opennebula.controller.outcome import unreadable_record
from vmplan.drivers.opennebula.model.fields import NO_ID, parse_id, read_ids
from vmplan.drivers.opennebula.model.pool import RecordPool
from vmplan.drivers.opennebula.model.records import OneHost, OneVM
from vmplan.drivers.opennebula.model.translate import resources_of
from vmplan.drivers.opennebula.model.vm_groups import NO_GROUP
from vmplan.errors import InputError
from vmplan.formats import xml
from vmplan.runtime.controller import Controller

_HOST_STATES = {0: "not monitored yet", 4: "disabled", 7: "disabled", 8: "offline"}
_UNLISTED = Unmanaged(
    "unlisted", {}, reason="the host's list of VMs cannot be read, so it may have more"
)
"""A placeholder that keeps the host's drain from being reported as done."""


def vms_listed(hosts: RecordPool[OneHost]) -> dict[int, Collection[int]]:
    """Each host's list of its VMs, wherever that part of its record can be read."""
    listed: dict[int, Collection[int]] = {host.id: host.vms for host in hosts.values()}
    for host, partial_xml in hosts.partial_xml.items():
        # If VMS is the last element parsed, the record may have broken off inside the list.
        if partial_xml.find("VMS") is not None and partial_xml[-1].tag != "VMS":
            with contextlib.suppress(InputError):
                listed[host] = read_ids(partial_xml, "VMS")
    return listed


class InventorySync:
    def __init__(
        self, controller: Controller, hosts: RecordPool[OneHost], cloud: CloudView, busy: set[int]
    ) -> None:
        """`busy` has the VMs that the poll may have caught mid-action."""
        self._controller, self._pool, self._cloud, self._busy = controller, hosts, cloud, busy
        self._usage = {usage.host.id: usage for usage in controller.hosts()}
        self._hosts: list[Host] = []
        self._running: dict[str, list[VM]] = {}
        self._off: dict[str, list[VM]] = {}
        self._unmanaged: dict[str, list[Unmanaged]] = {}
        self._disabled: dict[str, str] = {}
        self._facts = {vm: facts for vm, facts in cloud.facts.items() if int(vm) in cloud.residents}

    async def sync(self, began: float) -> None:
        cloud, listed = self._cloud, vms_listed(self._pool)
        vm_hosts = {vm: str(cloud.observed[vm].vm.host) for vm in cloud.residents}
        for host in self._pool.values():
            self._add_host(host)
        named = {*map(str, self._pool.unreadable), *vm_hosts.values(), *self._usage}
        for name in sorted(named - self._running.keys()):
            self._add_unreadable_host(name, listed.get(parse_id(name)))
        paused = {str(vm): why for vm in vm_hosts if (why := cloud.observed[vm].why_paused)}
        for vm, vm_host in vm_hosts.items():
            kept = self._controller.vm(str(vm)) if vm in cloud.skipped else None
            off = cloud.observed[vm].off and str(vm) not in paused
            listing = self._off if off else self._running
            listing[vm_host].append(kept or cloud.residents[vm])
        # No host is reported as unreachable: oned still knows its VMs, and can move them away.
        await self._controller.sync(
            self._hosts,
            running=self._running,
            off=self._off,
            paused=paused,
            unmanaged=self._unmanaged,
            disabled=self._disabled,
            facts=self._facts,
            age=anyio.current_time() - began,
            readmit=False,
        )

    def _add_host(self, host: OneHost) -> None:
        cloud, name = self._cloud, str(host.id)
        self._init_lists(name)
        counted: list[OneVM] = []
        for vm in (cloud.observed[vm].vm for vm in sorted(host.vms & cloud.observed.keys())):
            if vm.id in cloud.unreadable:
                continue
            if vm.host == host.id or self._acted_on(vm.id):
                counted.append(vm)
            elif vm.resident:
                counted.append(vm)
                why = f"it is migrating to host {vm.host}"
                leaving = Unmanaged(str(vm.id), resources_of(vm), reason=why, excluded=True)
                self._unmanaged[name].append(leaving)
        described = describe_host(host, counted)
        unread = sorted(host.vms & cloud.unreadable.keys())
        occupied = self._add_unreadable_vms(name, unread, described.occupied)
        self._hosts.append(attrs.evolve(described, occupied=occupied))
        if not host.usable:
            self._disabled[name] = f"{_HOST_STATES.get(host.state, 'in error')} in OpenNebula"

    def _acted_on(self, vm: int) -> bool:
        """Whether a VM has an action, whose claims the controller counts."""
        if vm in self._busy:
            return True
        return bool(self._controller.vm(str(vm)) and self._controller.explain(str(vm)).actions)

    def _add_unreadable_host(self, name: str, listed: Collection[int] | None) -> None:
        """Add an unreadable or missing host as disabled. Its VMs stay tracked and can leave."""
        pool, number, usage = self._pool, parse_id(name), self._usage.get(name)
        self._init_lists(name)
        self._hosts.append(usage.host if usage else Host(name, {}, cluster=self._cluster(number)))
        if number in pool.unreadable:
            self._disabled[name] = f"unreadable in OpenNebula: {pool.unreadable[number]}"
        else:
            self._disabled[name] = "not listed by OpenNebula"
        # Only if the host may still exist. oned never deletes a host that has VMs.
        if number in pool.unreadable or pool.unidentified:
            there = {*(listed or ()), *_residents(usage)}
            self._add_unreadable_vms(name, sorted(there & self._cloud.unreadable.keys()), {})
            if listed is None:
                self._unmanaged[name].append(_UNLISTED)

    def _init_lists(self, name: str) -> None:
        self._running[name], self._off[name], self._unmanaged[name] = [], [], []

    def _cluster(self, host: int) -> str:
        with contextlib.suppress(KeyError, InputError):
            return str(xml.integer(self._pool.partial_xml[host], "CLUSTER_ID"))
        return "unknown"

    def _add_unreadable_vms(
        self, host: str, vms: Collection[int], unexplained: Mapping[str, float]
    ) -> Mapping[str, float]:
        """Add a host's unreadable VMs, and return the host's usage that is still unexplained.

        A VM that the controller already has on this host keeps its size. The others split the rest
        of the unexplained usage equally.
        """
        allocated, left = _residents(self._usage.get(host)), dict(unexplained)
        unknown = [vm for vm in vms if vm not in allocated]
        for vm in allocated.intersection(vms):
            if known := self._controller.vm(str(vm)):
                left = {name: max(0, n - known.resources.get(name, 0)) for name, n in left.items()}
        share = {name: n / len(unknown) for name, n in left.items()} if unknown else {}
        for vm in vms:
            why = unreadable_record(self._cloud.unreadable[vm])
            self._facts[str(vm)] = Facts(immovable=why)
            groups = self._cloud.members.get(vm, NO_GROUP).groups
            # Affinity rules ignore unmanaged VMs, so a group member gets a placeholder VM.
            if groups and any(share.values()) and vm not in allocated:
                self._running[host].append(VM(str(vm), share, groups=groups))
            else:
                self._unmanaged[host].append(Unmanaged(str(vm), share, reason=why))
        return {} if unknown else left


def oned_ids(ids: Iterable[str]) -> set[int]:
    """The controller's IDs that are valid oned IDs, as integers."""
    return {number for number in map(parse_id, ids) if number != NO_ID}


def _residents(usage: HostUsage | None) -> set[int]:
    return oned_ids(usage.vms) if usage else set()
