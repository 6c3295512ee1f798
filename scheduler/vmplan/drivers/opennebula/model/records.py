"""oned's HOST, VM, DATASTORE and VNET records: the fields that placement needs, in oned's units.

CPU is in hundredths of a core, a host's memory in KiB, a VM's memory in MiB, and disks in MiB.
Free-form user input, such as USER_PRIORITY, is kept as text. The readers raise `InputError` with
only the cause, and `RecordPool` adds which record it was.
"""

from collections.abc import Mapping
from typing import NamedTuple
from xml.etree.ElementTree import Element

import attrs

from vmplan import values
from vmplan.drivers.opennebula.model import numa, pci
from vmplan.drivers.opennebula.model.fields import (
    leading_int,
    lenient_int,
    read_attributes,
    read_id,
    read_ids,
    section,
)
from vmplan.errors import InputError
from vmplan.formats import xml

MAX_AUTO_NICS = 128

PENDING, ACTIVE, SUSPENDED, POWEROFF = 1, 3, 5, 8
"""Values of a VM's STATE."""

_RESIDENT = (ACTIVE, SUSPENDED, POWEROFF)
_HOST_MONITORED = (1, 2)
_HOST_DOWN = (3, 8)
_LCM_RUNNING, _LCM_UNKNOWN = 3, 16
_GAUGES = {
    "cpu_usage": ("CPU",),
    "disk": ("DISKRDBYTES_BW", "DISKWRBYTES_BW"),
    "net": ("NETRX_BW", "NETTX_BW"),
}
_SYSTEM_DATASTORE, _ENABLED = 1, 0
_UNDEPLOY_OR_STOP = (5, 6, 9)
_HOST_SECTIONS = frozenset(
    {"TEMPLATE", "HOST_SHARE", "DATASTORES", "MONITORING", "CAPACITY", "SYSTEM", "CLUSTER_TEMPLATE"}
)


class Space(NamedTuple):
    free: int
    used: int
    total: int


@attrs.frozen(kw_only=True, eq=False)
class OneHost:
    id: int
    name: str
    state: int
    cluster_id: int
    cluster: str
    max_cpu: int
    cpu_usage: int
    max_mem: int
    mem_usage: int
    running_vms: int
    vms: frozenset[int]
    disk: Space
    """The fallback for a local datastore that has no entry in `local`."""
    local: Mapping[int, Space]
    devices: pci.Devices
    """Only the free PCI devices."""
    nodes: numa.Nodes
    attributes: Mapping[str, str]
    """The values that requirement and rank expressions can refer to."""

    @property
    def usable(self) -> bool:
        return self.state in _HOST_MONITORED

    @property
    def down(self) -> bool:
        """Whether the host is in error or offline."""
        return self.state in _HOST_DOWN

    def space(self, datastore: int) -> Space:
        """This host's space in a datastore that is not shared."""
        return self.local.get(datastore, self.disk)


@attrs.frozen(kw_only=True, eq=False)
class OneVM:
    id: int
    name: str
    state: int
    lcm_state: int
    resched: bool
    host: int | None
    """This and `datastore` come from the latest history record. The VM may have left since."""
    datastore: int | None
    resumes: bool
    """The VM was stopped or undeployed, so its disks and leases already exist."""
    cpu: int
    memory: int
    system_disk: int
    image_disks: Mapping[int, int]
    """By image datastore, the space that deploying the VM takes there."""
    auto_nics: Mapping[int, str]
    """By NIC ID, the SCHED_RANK of each NIC whose network the scheduler chooses."""
    devices: pci.Requests
    topology: numa.Topology | None
    requirement: str
    rank: str
    datastore_rank: str
    priority: str
    match_inputs: tuple[str, ...]
    """The fields from which oned computes the VM's candidates: owner, group and requirements."""
    blocked: bool
    """ONEDRS_BLOCKED is set, so no optimisation may move the VM."""
    group: int | None
    """The VM group that the VM's template names."""
    usage: Mapping[str, tuple[float, float]]
    """Pairs of monitored and forecast use: `cpu_usage`, and `disk` and `net` in bytes/s."""

    @property
    def running(self) -> bool:
        return self.state == ACTIVE and self.lcm_state == _LCM_RUNNING

    @property
    def resident(self) -> bool:
        """Whether the VM holds capacity on `host`."""
        return self.host is not None and self.state in _RESIDENT

    @property
    def movable(self) -> bool:
        unknown = self.state == ACTIVE and self.lcm_state == _LCM_UNKNOWN
        return self.resident and (self.running or unknown or self.state == POWEROFF)

    @property
    def wants_host(self) -> bool:
        return self.state == PENDING or (self.resched and self.movable)


@attrs.frozen(kw_only=True, eq=False)
class Datastore:
    id: int
    runs_vms: bool
    """Whether this is an enabled system datastore, and monitored if it is shared."""
    shared: bool
    clusters: frozenset[int]
    free: int
    """In MiB, within LIMIT_MB. For a datastore that is not shared, see `OneHost.space`."""
    withheld: int
    """How much more would be free without LIMIT_MB."""
    attributes: Mapping[str, str]


@attrs.frozen(kw_only=True, eq=False)
class Network:
    id: int
    clusters: frozenset[int]
    free: int
    attributes: Mapping[str, str]


def read_host(element: Element) -> OneHost:
    share = element.find("HOST_SHARE")
    if share is None:
        raise InputError("HOST_SHARE is missing")
    disks = section(share, "DATASTORES")
    return OneHost(
        id=read_id(element),
        name=xml.text(element, "NAME"),
        state=xml.integer(element, "STATE"),
        cluster_id=xml.integer(element, "CLUSTER_ID", 0),
        cluster=xml.text(element, "CLUSTER"),
        max_cpu=xml.integer(share, "MAX_CPU"),
        cpu_usage=xml.integer(share, "CPU_USAGE"),
        max_mem=xml.integer(share, "MAX_MEM"),
        mem_usage=xml.integer(share, "MEM_USAGE"),
        running_vms=xml.integer(share, "RUNNING_VMS", 0),
        vms=read_ids(element, "VMS"),
        disk=Space(*(lenient_int(disks, f"{kind}_DISK") for kind in ("FREE", "USED", "MAX"))),
        local=_local_space(disks),
        devices=pci.read_devices(share),
        nodes=numa.read_nodes(share),
        attributes=read_attributes(element, _HOST_SECTIONS),
    )


def read_vm(element: Element) -> OneVM:
    template, user = section(element, "TEMPLATE"), section(element, "USER_TEMPLATE")
    history = _history(element)
    host, datastore = xml.integer(history, "HID", -1), xml.integer(history, "DS_ID", -1)
    state = xml.integer(element, "STATE")
    if state in _RESIDENT and host < 0:
        raise InputError("it has been deployed, but its history names no host")
    system_disk, image_disks = _disks(template)
    nics = _auto_nics(template)
    group = lenient_int(template, "VMGROUP/VMGROUP_ID", -1)
    cpu = values.number(xml.number(template, "CPU", 0), "CPU")
    return OneVM(
        id=read_id(element),
        name=xml.text(element, "NAME"),
        state=state,
        lcm_state=xml.integer(element, "LCM_STATE", 0),
        resched=xml.integer(element, "RESCHED", 0) == 1,
        host=host if host >= 0 else None,
        datastore=datastore if datastore >= 0 else None,
        resumes=xml.integer(history, "ACTION", 0) in _UNDEPLOY_OR_STOP,
        # oned truncates to hundredths. The epsilon is needed because 0.29 * 100 < 29 in floats.
        cpu=int(cpu * 100 + 1e-6),
        memory=int(values.number(xml.number(template, "MEMORY", 0), "MEMORY")),
        system_disk=system_disk,
        image_disks=image_disks,
        auto_nics={xml.integer(nic, "NIC_ID"): xml.text(nic, "SCHED_RANK") for nic in nics},
        devices=pci.read_requests(template),
        topology=numa.read_topology(template),
        requirement=xml.text(user, "SCHED_REQUIREMENTS"),
        rank=xml.text(user, "SCHED_RANK") or xml.text(user, "RANK"),
        datastore_rank=xml.text(user, "SCHED_DS_RANK"),
        priority=xml.text(user, "USER_PRIORITY"),
        match_inputs=(
            xml.text(element, "UID"),
            xml.text(element, "GID"),
            xml.text(user, "SCHED_REQUIREMENTS"),
            xml.text(user, "SCHED_DS_REQUIREMENTS"),
            *(xml.text(nic, "SCHED_REQUIREMENTS") for nic in nics),
        ),
        blocked=any(
            flag.tag.upper() == "ONEDRS_BLOCKED" and xml.text(flag, ".").upper() == "YES"
            for flag in user
        ),
        group=group if group >= 0 else None,
        usage=_usage(section(element, "MONITORING")),
    )


def read_datastore(element: Element) -> Datastore:
    total, used, free = (xml.integer(element, f"{k}_MB", 0) for k in ("TOTAL", "USED", "FREE"))
    shared = xml.text(element, "TEMPLATE/SHARED", "YES").upper() == "YES"
    kind = xml.integer(element, "TYPE"), xml.integer(element, "STATE", _ENABLED)
    monitored = any((total, used, free))
    # LIMIT_MB is user input, and oned ignores a limit that it cannot read.
    limit = leading_int(xml.text(element, "TEMPLATE/LIMIT_MB"))
    allowed = free if limit is None else min(free, limit - used)
    return Datastore(
        id=read_id(element),
        runs_vms=kind == (_SYSTEM_DATASTORE, _ENABLED) and (monitored or not shared),
        shared=shared,
        clusters=read_ids(element, "CLUSTERS"),
        free=allowed,
        withheld=free - allowed,
        attributes=read_attributes(element, ["TEMPLATE"]),
    )


def read_network(element: Element) -> Network:
    size = sum(lenient_int(ar, "SIZE") for ar in element.iterfind("AR_POOL/AR"))
    return Network(
        id=read_id(element),
        clusters=read_ids(element, "CLUSTERS"),
        free=size - xml.integer(element, "USED_LEASES", 0),
        attributes=read_attributes(element, ["TEMPLATE"]),
    )


def last_host(element: Element) -> int | None:
    """The host on which a VM holds capacity, if any, read from an otherwise invalid record.

    Raises `InputError` if the state or the history is invalid too.
    """
    if xml.integer(element, "STATE") not in _RESIDENT:
        return None
    return xml.integer(_history(element), "HID")


def _history(element: Element) -> Element:
    return max(
        section(element, "HISTORY_RECORDS"),
        key=lambda record: xml.integer(record, "SEQ", 0),
        default=Element("HISTORY"),
    )


def _local_space(disks: Element) -> dict[int, Space]:
    spaces = {}
    for local in disks.iterfind("DS"):
        sizes = (lenient_int(local, f"{kind}_MB") for kind in ("FREE", "USED", "TOTAL"))
        spaces[lenient_int(local, "ID", -1)] = Space(*sizes)
    return spaces


def _size(disk: Element, path: str) -> int:
    return values.integer(lenient_int(disk, path), f"DISK {path}", least=0)


def _usage(monitoring: Element) -> dict[str, tuple[float, float]]:
    def gauge(name: str) -> float:
        # A bad monitoring value must not keep a VM from being placed.
        try:
            return values.number(xml.number(monitoring, name, 0), name)
        except InputError:
            return 0

    if not len(monitoring):
        return {}
    return {
        kind: (sum(map(gauge, names)), sum(gauge(f"{name}_FORECAST") for name in names))
        for kind, names in _GAUGES.items()
    }


def _auto_nics(template: Element) -> list[Element]:
    nics = [n for n in template.findall("NIC") if xml.text(n, "NETWORK_MODE").upper() == "AUTO"]
    if len(nics) > MAX_AUTO_NICS:
        raise InputError(f"it has {len(nics):,} automatic NICs; the limit is {MAX_AUTO_NICS}")
    return nics


def _disks(template: Element) -> tuple[int, dict[int, int]]:
    system = 0
    images: dict[int, int] = {}
    for disk in template.findall("DISK"):
        size = _size(disk, "SIZE") + _size(disk, "DISK_SNAPSHOT_TOTAL_SIZE")
        cloned = xml.text(disk, "CLONE").upper() == "YES"
        target = xml.text(disk, "CLONE_TARGET" if cloned else "LN_TARGET").upper()
        if xml.text(disk, "TYPE").upper() in ("FS", "SWAP") or target == "SYSTEM":
            system += size
        elif target == "SELF" and size:
            datastore = xml.integer(disk, "DATASTORE_ID")
            images[datastore] = images.get(datastore, 0) + size
    return values.integer(system, "the size of its disks"), images
