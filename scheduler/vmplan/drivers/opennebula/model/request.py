"""The request that oned hands to a scheduler driver: SCHEDULER_DRIVER_ACTION, in base64.

An unreadable record is set aside with its reason, and affects no other record. Only an error
outside all records rejects the whole request.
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
from vmplan.drivers.opennebula.model.pool import RecordPool
from vmplan.drivers.opennebula.model.records import (
    Datastore,
    Network,
    OneHost,
    OneVM,
    last_host,
    read_datastore,
    read_host,
    read_network,
    read_vm,
)
from vmplan.drivers.opennebula.model.vm_groups import VMGroup, blocked_by_groups, read_group
from vmplan.errors import InputError
from vmplan.formats import xml

UNKNOWN_HOST = -1

_PADDED_COMMA = ",".ljust(len("</ID><ID>"))

IDs = tuple[int, ...]


@attrs.frozen(kw_only=True, eq=False)
class Candidates:
    """The hosts, datastores and networks that oned allows a VM, after ACLs and requirements."""

    id: int
    hosts: IDs
    datastores: IDs
    networks: Mapping[int, IDs]
    """By NIC ID."""

    @property
    def complete(self) -> bool:
        """False if a list is empty. oned has then refused the VM, and told its owner why."""
        return all((self.hosts, self.datastores, *self.networks.values()))


@attrs.frozen(kw_only=True, eq=False)
class Cluster:
    id: int
    name: str
    drs: Mapping[str, str]
    """The ONE_DRS section of the cluster's template."""


class SchedulerRequest:
    def __init__(self) -> None:
        self.vms: RecordPool[OneVM] = RecordPool("VM", read_vm)
        self.hosts: RecordPool[OneHost] = RecordPool("host", read_host)
        self.datastores: RecordPool[Datastore] = RecordPool("datastore", read_datastore)
        self.networks: RecordPool[Network] = RecordPool("network", read_network)
        self.groups: RecordPool[VMGroup] = RecordPool("VM group", read_group)
        self.clusters: RecordPool[Cluster] = RecordPool("cluster", _cluster)
        self.lists = _IDLists()
        read = functools.partial(_candidates, lists=self.lists)
        self.candidates: RecordPool[Candidates] = RecordPool("REQUIREMENTS entry", read)
        self.unreadable: dict[int, str] = {}
        """The VMs that must be neither placed nor moved, and why.

        Such a VM is still in `vms` if only its candidates or a rule of its group are unreadable.
        """

    def faults(self) -> list[str]:
        """A message for each record that was set aside, except for the VMs in `unreadable`."""
        others = self.hosts, self.datastores, self.networks, self.groups, self.clusters
        faults = [fault for pool in others for fault in pool.faults()]
        return faults + self.vms.unidentified + self.candidates.unidentified

    def offered(self) -> set[int]:
        """The VMs for which oned lists candidates, readable or not."""
        return self.candidates.keys() | self.candidates.unreadable.keys()

    def current_hosts(self, vms: Iterable[int]) -> dict[int, int]:
        """The host of each VM that has one, or `UNKNOWN_HOST` if bad records hide it."""
        listed = {vm: host.id for host in self.hosts.values() for vm in host.vms}
        current_hosts = {vm: self._current_host(vm, listed.get(vm)) for vm in vms}
        return {vm: host for vm, host in current_hosts.items() if host is not None}

    def _current_host(self, vm: int, listed: int | None) -> int | None:
        if vm in self.vms:
            return self.vms[vm].host if self.vms[vm].resident else listed
        if listed is not None:
            return listed
        # The VM may be on a host that oned left out of the request, such as a disabled host.
        if vm in self.vms.partial_xml:
            with contextlib.suppress(InputError):
                return last_host(self.vms.partial_xml[vm])
        elif not self.vms.unidentified:
            return None
        # oned lists candidates only for a VM that has no host, or is about to leave its host.
        return None if vm in self.candidates else UNKNOWN_HOST


def decoded(stream: IO[bytes]) -> Iterator[bytes]:
    """Yield the XML in a stream that holds either base64, as oned sends it, or plain XML."""
    pieces = iter(functools.partial(stream.read, xml.PIECE), b"")
    first = next(pieces, b"")
    pieces = itertools.chain([first], pieces)
    # Most of a large request is lists of IDs, and parsing time grows with the number of elements.
    # So join each list into one element, padded to its old length to keep error columns right.
    return (
        piece.replace(b"</ID><ID>", _PADDED_COMMA.encode())
        for piece in (pieces if b"<" in first[:100] else _from_base64(pieces))
    )


def read_request(source: xml.Source) -> SchedulerRequest:
    request = SchedulerRequest()
    pools: dict[tuple[str, str], RecordPool[Any]] = {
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
    request.unreadable |= blocked_by_groups(request.groups, request.vms.values())
    for vm, why in request.candidates.unreadable.items():
        request.unreadable[vm] = f"oned's REQUIREMENTS for it cannot be read: {why}"
    request.unreadable |= request.vms.unreadable
    return request


class _IDLists:
    """Interns lists of IDs. Most VMs share a few long lists, and each is parsed only once."""

    def __init__(self) -> None:
        self._known: dict[str, IDs] = {}
        self._ids: dict[int, int] = {}

    def read(self, element: Element, path: str) -> IDs:
        key = ids_text(element, path).replace(_PADDED_COMMA, ",")
        if key not in self._known:
            ids = sorted(read_ids(element, path))
            self._known[key] = tuple(map(self._ids.setdefault, ids, ids))
        return self._known[key]

    def forget(self) -> None:
        """Free the cache keys, which can be most of the request's size."""
        self._known.clear()


def _candidates(element: Element, lists: _IDLists) -> Candidates:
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
        # Whitespace decodes to nothing, so the XML size limit alone would not stop endless input.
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
