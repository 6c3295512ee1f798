"""oned's HOST and VM records, as much of them as placement needs, in oned's own units.

CPU is in hundredths of a core, a host's memory in KiB, a VM's in MiB, and disks in MiB. A record
keeps no XML. What a VM's owner can type freely, such as USER_PRIORITY, is kept as text. A reader
raises `InputError` with the cause alone; the `Pool` names the record.
"""

from collections.abc import Mapping
from typing import NamedTuple
from xml.etree.ElementTree import Element

import attrs

from vmplan import values
from vmplan.drivers.opennebula.model import numa, pci
from vmplan.drivers.opennebula.model.fields import (
    read_attributes,
    read_id,
    read_ids,
    section,
    typed,
)
from vmplan.errors import InputError
from vmplan.formats import xml

MAX_AUTO_NICS = 128

PENDING, ACTIVE, SUSPENDED, POWEROFF = 1, 3, 5, 8
"""Of a VM's states."""

_RESIDENT = (ACTIVE, SUSPENDED, POWEROFF)
_HOST_MONITORED = (1, 2)
_HOST_DOWN = (3, 8)
_LCM_RUNNING, _LCM_UNKNOWN = 3, 16
_GAUGES = {
    "cpu_usage": ("CPU",),
    "disk": ("DISKRDBYTES_BW", "DISKWRBYTES_BW"),
    "net": ("NETRX_BW", "NETTX_BW"),
}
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
    """For a local datastore that has no figures of its own in `local`."""
    local: Mapping[int, Space]
    devices: pci.Devices
    """The free ones."""
    nodes: numa.Nodes
    attributes: Mapping[str, str]
    """What an expression can name."""

    @property
    def usable(self) -> bool:
        return self.state in _HOST_MONITORED

    @property
    def down(self) -> bool:
        """Whether it is in error or offline."""
        return self.state in _HOST_DOWN

    def space(self, datastore: int) -> Space:
        """What this host has of a datastore that is not shared."""
        return self.local.get(datastore, self.disk)


@attrs.frozen(kw_only=True, eq=False)
class OneVM:
    id: int
    name: str
    state: int
    lcm_state: int
    resched: bool
    host: int | None
    """Of its latest history record, which it may have left since. So is `datastore`."""
    datastore: int | None
    resumes: bool
    """It was stopped or undeployed, so its disks and leases exist already."""
    cpu: int
    memory: int
    system_disk: int
    image_disks: Mapping[int, int]
    """What it adds to each image datastore."""
    auto_nics: Mapping[int, str]
    """The rank of each NIC whose network is the scheduler's to choose."""
    devices: pci.Wishes
    topology: numa.Topology | None
    requirement: str
    rank: str
    datastore_rank: str
    priority: str
    terms: tuple[str, ...]
    """What oned reads to list its candidates: its owner, its group and its requirements."""
    blocked: bool
    """Its owner has asked, with ONEDRS_BLOCKED, that no optimisation move it."""
    group: int | None
    """The VM group that its own template names."""
    usage: Mapping[str, tuple[float, float]]
    """As monitored and as forecast: `cpu_usage`, and `disk` and `net` in bytes a second."""

    @property
    def running(self) -> bool:
        return self.state == ACTIVE and self.lcm_state == _LCM_RUNNING

    @property
    def resident(self) -> bool:
        """Whether it holds capacity on `host`."""
        return self.host is not None and self.state in _RESIDENT

    @property
    def movable(self) -> bool:
        unknown = self.state == ACTIVE and self.lcm_state == _LCM_UNKNOWN
        return self.resident and (self.running or unknown or self.state == POWEROFF)

    @property
    def wants_host(self) -> bool:
        return self.state == PENDING or (self.resched and self.movable)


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
        disk=Space(*(typed(disks, f"{kind}_DISK") for kind in ("FREE", "USED", "MAX"))),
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
    group = typed(template, "VMGROUP/VMGROUP_ID", -1)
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
        # oned drops what is finer than a hundredth; 0.29 * 100 is a hair under 29.
        cpu=int(cpu * 100 + 1e-6),
        memory=int(values.number(xml.number(template, "MEMORY", 0), "MEMORY")),
        system_disk=system_disk,
        image_disks=image_disks,
        auto_nics={xml.integer(nic, "NIC_ID"): xml.text(nic, "SCHED_RANK") for nic in nics},
        devices=pci.read_wishes(template),
        topology=numa.read_topology(template),
        requirement=xml.text(user, "SCHED_REQUIREMENTS"),
        rank=xml.text(user, "SCHED_RANK") or xml.text(user, "RANK"),
        datastore_rank=xml.text(user, "SCHED_DS_RANK"),
        priority=xml.text(user, "USER_PRIORITY"),
        terms=(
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


def last_host(element: Element) -> int | None:
    """For a VM that cannot be read whole: the host on which it holds capacity, if any.

    Raises `InputError` if not even that can be told.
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
    return {
        typed(local, "ID", -1): Space(
            *(typed(local, f"{kind}_MB") for kind in ("FREE", "USED", "TOTAL"))
        )
        for local in disks.iterfind("DS")
    }


def _size(disk: Element, path: str) -> int:
    return values.integer(typed(disk, path), f"DISK {path}", least=0)


def _usage(monitoring: Element) -> dict[str, tuple[float, float]]:
    def gauge(name: str) -> float:
        # A probe's bad figure must not keep a VM from being placed.
        try:
            return values.number(xml.number(monitoring, name, 0), name)
        except InputError:
            return 0

    return {
        kind: (sum(map(gauge, names)), sum(gauge(f"{name}_FORECAST") for name in names))
        for kind, names in (_GAUGES.items() if len(monitoring) else ())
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
