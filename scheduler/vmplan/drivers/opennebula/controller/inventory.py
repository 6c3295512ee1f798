"""A whole look at oned as an inventory for `Controller.sync`.

A VM is forgotten only on good evidence: its own record shows it gone, or it has no readable record
and its host no longer lists it. Any other VM that cannot be read keeps its room.
"""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping

import attrs

from vmplan.cluster.facts import Facts, Unmanaged
from vmplan.cluster.host import Host, HostUsage
from vmplan.cluster.vm import VM
from vmplan.drivers.opennebula.controller.describe import Cloud, describe_host, groups_of
from vmplan.drivers.opennebula.model.fields import read_ids
from vmplan.drivers.opennebula.model.pool import RecordPool
from vmplan.drivers.opennebula.model.records import OneHost, OneVM
from vmplan.drivers.opennebula.model.translate import resources_of
from vmplan.errors import InputError
from vmplan.formats import xml
from vmplan.runtime.controller import Controller

_HOST_STATES = {0: "not monitored yet", 4: "disabled", 7: "disabled", 8: "offline"}
_UNLISTED = Unmanaged(
    "unlisted", {}, reason="the host's list of VMs cannot be read, so it may have more"
)
"""Keeps a drain from seeming done."""


def vms_listed(hosts: RecordPool[OneHost]) -> dict[int, Collection[int]]:
    """Each host's own list of its VMs, wherever that much of its record can be read."""
    listed: dict[int, Collection[int]] = {host.id: host.vms for host in hosts.values()}
    for host, partial_xml in hosts.partial_xml.items():
        # A record that breaks off may do so within its list, which then ends the remains.
        if partial_xml.find("VMS") is not None and partial_xml[-1].tag != "VMS":
            with contextlib.suppress(InputError):
                listed[host] = read_ids(partial_xml, "VMS")
    return listed


class Inventory:
    def __init__(
        self,
        controller: Controller,
        hosts: RecordPool[OneHost],
        cloud: Cloud,
        acted_on: Callable[[int], bool],
    ) -> None:
        """`acted_on` tells the VMs whose room on two hosts the controller books by itself."""
        self._controller, self._pool, self._cloud = controller, hosts, cloud
        self._acted_on = acted_on
        self._books = {usage.host.id: usage for usage in controller.hosts()}
        self._hosts: list[Host] = []
        self._running: dict[str, list[VM]] = {}
        self._off: dict[str, list[VM]] = {}
        self._unmanaged: dict[str, list[Unmanaged]] = {}
        self._disabled: dict[str, str] = {}
        self._facts = {vm: facts for vm, facts in cloud.facts.items() if int(vm) in cloud.residents}

    async def sync(self, age: Callable[[], float]) -> None:
        cloud, listed = self._cloud, vms_listed(self._pool)
        homes = {vm: str(cloud.seen[vm].vm.host) for vm in cloud.residents}
        for host in self._pool.values():
            self._add_host(host)
        named = {*map(str, self._pool.unreadable), *homes.values(), *self._books}
        for name in sorted(named - self._running.keys()):
            self._add_unread_host(name, listed.get(_number(name)))
        for vm, home in homes.items():
            kept = self._controller.vm(str(vm)) if vm in cloud.held_back else None
            listing = self._off if cloud.seen[vm].off else self._running
            listing[home].append(kept or cloud.residents[vm])
        # No host is unreachable: oned still knows its VMs, and can move them away.
        await self._controller.sync(
            self._hosts,
            running=self._running,
            off=self._off,
            unmanaged=self._unmanaged,
            disabled=self._disabled,
            facts=self._facts,
            age=age(),
            readmit=False,
        )

    def _add_host(self, host: OneHost) -> None:
        cloud, name = self._cloud, str(host.id)
        self._open(name)
        counted: list[OneVM] = []
        for vm in (cloud.seen[vm].vm for vm in sorted(host.vms & cloud.seen.keys())):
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
        occupied = self._keep_room(name, unread, described.occupied)
        self._hosts.append(attrs.evolve(described, occupied=occupied))
        if not host.usable:
            self._disabled[name] = f"{_HOST_STATES.get(host.state, 'in error')} in OpenNebula"

    def _add_unread_host(self, name: str, listed: Collection[int] | None) -> None:
        """It takes no VMs. Those that it has are followed by their own records, and can leave."""
        pool, number, book = self._pool, _number(name), self._books.get(name)
        self._open(name)
        self._hosts.append(book.host if book else Host(name, {}, cluster=self._cluster(number)))
        if number in pool.unreadable:
            self._disabled[name] = f"unreadable in OpenNebula: {pool.unreadable[number]}"
        else:
            self._disabled[name] = "not listed by OpenNebula"
        # oned deletes no host that has VMs, so what was booked on a deleted one is gone.
        if number in pool.unreadable or pool.unidentified:
            there = {*(listed or ()), *_residents(book)}
            self._keep_room(name, sorted(there & self._cloud.unreadable.keys()), {})
            if listed is None:
                self._unmanaged[name].append(_UNLISTED)

    def _open(self, name: str) -> None:
        self._running[name], self._off[name], self._unmanaged[name] = [], [], []

    def _cluster(self, host: int) -> str:
        with contextlib.suppress(KeyError, InputError):
            return str(xml.integer(self._pool.partial_xml[host], "CLUSTER_ID"))
        return "unknown"

    def _keep_room(
        self, host: str, vms: Collection[int], unexplained: Mapping[str, float]
    ) -> Mapping[str, float]:
        """Enter a host's unreadable VMs. Returns the use that is still unexplained.

        One that is booked there keeps its size. The others share what the host counts beyond that.
        """
        booked, left = _residents(self._books.get(host)), dict(unexplained)
        strangers = [vm for vm in vms if vm not in booked]
        for vm in booked.intersection(vms):
            if known := self._controller.vm(str(vm)):
                left = {name: max(0, n - known.resources.get(name, 0)) for name, n in left.items()}
        share = {name: amount / len(strangers) for name, amount in left.items() if strangers}
        for vm in vms:
            why = f"its record in oned cannot be read: {self._cloud.unreadable[vm]}"
            self._facts[str(vm)] = Facts(immovable=why)
            member = self._cloud.members.get(vm)
            # Rules between VMs do not see an unmanaged one, so a group's member gets a stand-in.
            if (groups := groups_of(member)) and any(share.values()) and vm not in booked:
                self._running[host].append(VM(str(vm), share, groups=groups))
            else:
                self._unmanaged[host].append(Unmanaged(str(vm), share, reason=why))
        return {} if strangers else left


def numbers(ids: Iterable[str]) -> set[int]:
    """Those of the controller's IDs that can be oned's."""
    return {number for number in map(_number, ids) if number >= 0}


def _residents(book: HostUsage | None) -> set[int]:
    return numbers(book.vms) if book else set()


def _number(name: str) -> int:
    return int(name) if name.isascii() and name.isdecimal() and len(name) < 10 else -1
