"""The request that oned hands to a scheduler driver: SCHEDULER_DRIVER_ACTION, in base64.

One VM that cannot be read is set aside with its reason, so that it holds up no other. Any other
fault refuses the whole request.
"""

import binascii
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Protocol, TypeVar
from xml.etree.ElementTree import Element

import attrs

from vmplan.drivers.opennebula.pools import (
    Datastore,
    Network,
    VMGroup,
    read_datastore,
    read_group,
    read_network,
)
from vmplan.drivers.opennebula.records import (
    OneHost,
    OneVM,
    ids_text,
    read_attributes,
    read_host,
    read_id,
    read_ids,
    read_vm,
)
from vmplan.errors import InputError, at
from vmplan.formats import xml

MAX_RECORDS = 200_000
"""Of each kind."""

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


@attrs.frozen(eq=False)
class Request:
    vms: dict[int, OneVM] = attrs.Factory(dict)
    hosts: dict[int, OneHost] = attrs.Factory(dict)
    datastores: dict[int, Datastore] = attrs.Factory(dict)
    networks: dict[int, Network] = attrs.Factory(dict)
    groups: dict[int, VMGroup] = attrs.Factory(dict)
    clusters: dict[int, Cluster] = attrs.Factory(dict)
    candidates: dict[int, Candidates] = attrs.Factory(dict)
    unreadable: dict[int, str] = attrs.Factory(dict)
    """Why each VM that was set aside cannot be read."""


class _Record(Protocol):
    @property
    def id(self) -> int: ...


R = TypeVar("R", bound=_Record)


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
    request, lists = Request(), _Lists()
    for pool, element in xml.records(source, "SCHEDULER_DRIVER_ACTION", depth=2):
        match pool, element.tag:
            case "VM_POOL", "VM":
                _add_vm(request, element)
            case "HOST_POOL", "HOST":
                _add(request.hosts, read_host(element), pool)
            case "DATASTORE_POOL", "DATASTORE":
                _add(request.datastores, read_datastore(element), pool)
            case "VNET_POOL", "VNET":
                _add(request.networks, read_network(element), pool)
            case "VM_GROUP_POOL", "VM_GROUP":
                _add(request.groups, read_group(element), pool)
            case "CLUSTER_POOL", "CLUSTER":
                _add(request.clusters, _cluster(element), pool)
            case "REQUIREMENTS", "VM":
                _add(request.candidates, _candidates(element, lists), pool)
    return request


def _add(pool: dict[int, R], record: R, name: str) -> None:
    if pool.setdefault(record.id, record) is not record:
        raise InputError(f"{name} has the ID {record.id} twice")
    if len(pool) > MAX_RECORDS:
        raise InputError(f"{name} has more than the limit of {MAX_RECORDS:,} records")


def _add_vm(request: Request, element: Element) -> None:
    try:
        vm = read_vm(element)
    except InputError as error:
        vm_id = read_id(element)
        request.unreadable[vm_id] = str(error).removeprefix(f"VM {vm_id}: ")
        if len(request.unreadable) > MAX_RECORDS:
            raise
    else:
        _add(request.vms, vm, "VM_POOL")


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


def _candidates(element: Element, lists: _Lists) -> Candidates:
    vm_id = read_id(element)
    with at(f"REQUIREMENTS of VM {vm_id}"):
        return Candidates(
            id=vm_id,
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
