"""The request that oned hands to a scheduler driver: SCHEDULER_DRIVER_ACTION, in base64.

An unreadable record is set aside with its reason, and affects no other record. Only an error
outside all records rejects the whole request.
"""

import binascii
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import IO, Any
from xml.etree.ElementTree import Element

from vmplan.drivers.opennebula.model import fields
from vmplan.drivers.opennebula.model.pool import RecordPool
from vmplan.drivers.opennebula.model.records import Datastore, Network, OneHost, OneVM, last_host
from vmplan.drivers.opennebula.model.vm_groups import VMGroup, blocked_by_groups
from vmplan.errors import InputError
from vmplan.formats import xml

UNKNOWN_HOST = -1

_PADDED_COMMA = ",".ljust(len("</ID><ID>"))

IDs = tuple[int, ...]


class _IDLists:
    """Interns lists of IDs. Most VMs share a few long lists, and each is parsed only once."""

    def __init__(self) -> None:
        self._known: dict[str, IDs] = {}
        self._ids: dict[int, int] = {}

    def read(self, element: Element, path: str) -> IDs:
        key = fields.ids_text(element, path).replace(_PADDED_COMMA, ",")
        if key not in self._known:
            ids = sorted(fields.read_ids(element, path))
            self._known[key] = tuple(map(self._ids.setdefault, ids, ids))
        return self._known[key]

    def forget(self) -> None:
        """Free the cache keys, which can be most of the request's size."""
        self._known.clear()


class Candidates:
    """The hosts, datastores and networks that oned allows a VM, after ACLs and requirements."""

    def __init__(self, element: Element, lists: _IDLists) -> None:
        self.hosts = lists.read(element, "HOSTS")
        self.datastores = lists.read(element, "DATASTORES")
        self.networks = {fields.read_id(n): lists.read(n, "VNETS") for n in element.findall("NIC")}
        """By NIC ID."""

    @property
    def complete(self) -> bool:
        """False if a list is empty. oned has then refused the VM, and told its owner why."""
        return all((self.hosts, self.datastores, *self.networks.values()))


class SchedulerRequest:
    def __init__(self) -> None:
        self.vms = RecordPool("VM", OneVM)
        self.hosts = RecordPool("host", OneHost)
        self.datastores = RecordPool("datastore", Datastore)
        self.networks = RecordPool("network", Network)
        self.groups = RecordPool("VM group", VMGroup)
        self.clusters = RecordPool("cluster", _drs_section)
        self.lists = lists = _IDLists()
        self.candidates = RecordPool("REQUIREMENTS entry", lambda entry: Candidates(entry, lists))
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


def _drs_section(cluster: Element) -> dict[str, str]:
    return fields.read_attributes(fields.section(cluster, "TEMPLATE/ONE_DRS"), [])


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
