"""The request that oned hands to a scheduler driver: SCHEDULER_DRIVER_ACTION, in base64.

A record that cannot be read is set aside with its reason, and holds up no other. Only a fault
between records refuses the whole request.
"""

import binascii
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any
from xml.etree.ElementTree import Element

import attrs

from vmplan.drivers.opennebula.model.fields import ids_text, read_attributes, read_id, read_ids
from vmplan.drivers.opennebula.model.pool import Pool
from vmplan.drivers.opennebula.model.pools import (
    Datastore,
    Network,
    VMGroup,
    read_datastore,
    read_group,
    read_network,
)
from vmplan.drivers.opennebula.model.records import OneHost, OneVM, last_host, read_host, read_vm
from vmplan.drivers.opennebula.model.translate import held_by_groups
from vmplan.errors import InputError
from vmplan.formats import xml

UNKNOWN_HOST = -1

_JOINT = ",".ljust(len("</ID><ID>"))

IDs = tuple[int, ...]


@attrs.frozen(kw_only=True, eq=False)
class Candidates:
    """What oned allows one VM, after ACLs and requirements. Equal lists are one object."""

    id: int
    hosts: IDs
    datastores: IDs
    networks: Mapping[int, IDs]
    """By NIC."""


@attrs.frozen(kw_only=True, eq=False)
class Cluster:
    id: int
    name: str
    drs: Mapping[str, str]
    """Its template's ONE_DRS."""


class Request:
    def __init__(self) -> None:
        self.vms: Pool[OneVM] = Pool("VM", read_vm)
        self.hosts: Pool[OneHost] = Pool("host", read_host)
        self.datastores: Pool[Datastore] = Pool("datastore", read_datastore)
        self.networks: Pool[Network] = Pool("network", read_network)
        self.groups: Pool[VMGroup] = Pool("VM group", read_group)
        self.clusters: Pool[Cluster] = Pool("cluster", _cluster)
        self.lists = _Lists()
        read = functools.partial(_candidates, lists=self.lists)
        self.candidates: Pool[Candidates] = Pool("REQUIREMENTS entry", read)
        self.unreadable: dict[int, str] = {}
        """Why each VM must be neither placed nor moved: its record, its list of candidates or a
        rule of its group cannot be read. In the last two cases it is still in `vms`."""

    def faults(self) -> list[str]:
        """A message for each thing that was set aside, apart from the VMs in `unreadable`."""
        others = self.hosts, self.datastores, self.networks, self.groups, self.clusters
        faults = [fault for pool in others for fault in pool.faults()]
        return faults + self.vms.nameless + self.candidates.nameless

    def homes(self, vms: Iterable[int]) -> dict[int, int]:
        """The host of each of these VMs that has one, or may have: then it is `UNKNOWN_HOST`."""
        listed = {vm: host.id for host in self.hosts.values() for vm in host.vms}
        homes = {vm: self._home(vm, listed.get(vm)) for vm in vms}
        return {vm: host for vm, host in homes.items() if host is not None}

    def _home(self, vm: int, listed: int | None) -> int | None:
        if vm in self.vms:
            return self.vms[vm].host if self.vms[vm].resident else listed
        if listed is not None:
            return listed
        # Its host may be one that oned left out, such as a disabled one.
        if vm in self.vms.remains:
            with contextlib.suppress(InputError):
                return last_host(self.vms.remains[vm])
        elif not self.vms.nameless:
            return None
        # oned lists candidates for a VM that has no host, or is about to leave it.
        return None if vm in self.candidates else UNKNOWN_HOST


def decoded(stream: IO[bytes]) -> Iterator[bytes]:
    """The XML in a stream: base64, wrapped or not, as oned sends it, or else XML as it is."""
    pieces = iter(functools.partial(stream.read, xml.PIECE), b"")
    first = next(pieces, b"")
    pieces = itertools.chain([first], pieces)
    # Nearly all of a large request is lists of IDs, and the parser's time goes by the element. So
    # each run becomes one element with commas, at its old length to keep the columns of errors.
    return (
        piece.replace(b"</ID><ID>", _JOINT.encode())
        for piece in (pieces if b"<" in first[:100] else _from_base64(pieces))
    )


def read_request(source: xml.Source) -> Request:
    request = Request()
    pools: dict[tuple[str, str], Pool[Any]] = {
        ("VM_POOL", "VM"): request.vms,
        ("HOST_POOL", "HOST"): request.hosts,
        ("DATASTORE_POOL", "DATASTORE"): request.datastores,
        ("VNET_POOL", "VNET"): request.networks,
        ("VM_GROUP_POOL", "VM_GROUP"): request.groups,
        ("CLUSTER_POOL", "CLUSTER"): request.clusters,
        ("REQUIREMENTS", "VM"): request.candidates,
    }
    for record in xml.records(source, "SCHEDULER_DRIVER_ACTION", depth=2):
        if (pool := pools.get((record.parent, record.element.tag))) is not None:
            pool.add(record)
    request.lists.forget()
    request.unreadable |= held_by_groups(request.groups, request.vms.values())
    for vm, why in request.candidates.unreadable.items():
        request.unreadable[vm] = f"oned's REQUIREMENTS for it cannot be read: {why}"
    request.unreadable |= request.vms.unreadable
    return request


class _Lists:
    """Most VMs have one of a few lists of up to thousands of IDs, which is then read once."""

    def __init__(self) -> None:
        self._known: dict[str, IDs] = {}
        self._ids: dict[int, int] = {}

    def read(self, element: Element, path: str) -> IDs:
        key = ids_text(element, path).replace(_JOINT, ",")
        if key not in self._known:
            ids = sorted(read_ids(element, path))
            self._known[key] = tuple(map(self._ids.setdefault, ids, ids))
        return self._known[key]

    def forget(self) -> None:
        """Free the texts, which can be most of the request's size."""
        self._known.clear()


def _candidates(element: Element, lists: _Lists) -> Candidates:
    return Candidates(
        id=read_id(element),
        hosts=lists.read(element, "HOSTS"),
        datastores=lists.read(element, "DATASTORES"),
        networks={read_id(nic): lists.read(nic, "VNETS") for nic in element.findall("NIC")},
    )


def _cluster(element: Element) -> Cluster:
    drs = element.find("TEMPLATE/ONE_DRS")
    settings = {} if drs is None else read_attributes(drs, [])
    return Cluster(id=read_id(element), name=xml.text(element, "NAME"), drs=settings)


def _from_base64(pieces: Iterable[bytes]) -> Iterator[bytes]:
    rest, size = b"", 0
    for piece in pieces:
        # Space decodes to nothing, so the limit on the XML would never stop an endless run of it.
        if (size := size + len(piece)) > 2 * xml.MAX_BYTES:
            raise InputError(f"it is larger than the limit of {xml.MAX_BYTES // 2**20:,} MiB")
        text = rest + piece.translate(None, b" \t\r\n")
        whole = len(text) - len(text) % 4
        rest = text[whole:]
        try:
            yield binascii.a2b_base64(text[:whole], strict_mode=True)
        except binascii.Error:
            raise InputError("it is neither base64 nor XML") from None
    if rest:
        raise InputError("it is neither base64 nor XML, or it is cut short")
