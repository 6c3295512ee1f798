"""oned's HOST and VM records, as much of them as placement needs, in oned's own units.

CPU is in hundredths of a core, a host's memory in KiB, a VM's in MiB, and disks in MiB. A record
keeps no XML. What a VM's owner can type freely, such as USER_PRIORITY, is kept as text.
"""

from collections.abc import Collection, Mapping
from xml.etree.ElementTree import Element

import attrs

from vmplan import values
from vmplan.drivers.opennebula import numa, pci
from vmplan.errors import InputError, at
from vmplan.formats import xml

MAX_AUTO_NICS = 128

PENDING, ACTIVE, SUSPENDED, POWEROFF = 1, 3, 5, 8
"""Of a VM's states."""

_HOST_MONITORED = (1, 2)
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
    free_disk: int
    """For a local datastore that has no figure of its own in `local_free`."""
    local_free: Mapping[int, int]
    devices: pci.Devices
    """The free ones."""
    nodes: numa.Nodes
    attributes: Mapping[str, str]
    """What an expression can name."""

    @property
    def usable(self) -> bool:
        return self.state in _HOST_MONITORED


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
    """Its owner has asked that no optimisation move it."""
    usage: Mapping[str, tuple[float, float]]
    """As monitored and as forecast: `cpu_usage`, and `disk` and `net` in bytes a second."""

    @property
    def running(self) -> bool:
        return self.state == ACTIVE and self.lcm_state == _LCM_RUNNING

    @property
    def resident(self) -> bool:
        """Whether it holds capacity on `host`."""
        return self.host is not None and self.state in (ACTIVE, SUSPENDED, POWEROFF)

    @property
    def movable(self) -> bool:
        unknown = self.state == ACTIVE and self.lcm_state == _LCM_UNKNOWN
        return self.resident and (self.running or unknown or self.state == POWEROFF)

    @property
    def wants_host(self) -> bool:
        return self.state == PENDING or (self.resched and self.movable)


def read_host(element: Element) -> OneHost:
    host_id = read_id(element)
    with at(f"HOST {host_id}"):
        share = element.find("HOST_SHARE")
        if share is None:
            raise InputError("HOST_SHARE is missing")
        return OneHost(
            id=host_id,
            name=xml.text(element, "NAME"),
            state=xml.integer(element, "STATE"),
            cluster_id=xml.integer(element, "CLUSTER_ID", 0),
            cluster=xml.text(element, "CLUSTER"),
            max_cpu=figure(share, "MAX_CPU"),
            cpu_usage=figure(share, "CPU_USAGE"),
            max_mem=figure(share, "MAX_MEM"),
            mem_usage=figure(share, "MEM_USAGE"),
            running_vms=figure(share, "RUNNING_VMS"),
            vms=read_ids(element, "VMS"),
            free_disk=figure(share, "DATASTORES/FREE_DISK"),
            local_free={
                read_id(local): figure(local, "FREE_MB")
                for local in share.iterfind("DATASTORES/DS")
            },
            devices=pci.read_devices(share),
            nodes=numa.read_nodes(share),
            attributes=read_attributes(element, _HOST_SECTIONS),
        )


def read_vm(element: Element) -> OneVM:
    vm_id = read_id(element)
    with at(f"VM {vm_id}"):
        template, user = _section(element, "TEMPLATE"), _section(element, "USER_TEMPLATE")
        history = max(
            _section(element, "HISTORY_RECORDS"),
            key=lambda record: xml.integer(record, "SEQ", 0),
            default=Element("HISTORY"),
        )
        host, datastore = xml.integer(history, "HID", -1), xml.integer(history, "DS_ID", -1)
        system_disk, image_disks = _disks(template)
        nics = _auto_nics(template)
        cpu = values.number(xml.number(template, "CPU", 0), "CPU")
        return OneVM(
            id=vm_id,
            name=xml.text(element, "NAME"),
            state=xml.integer(element, "STATE"),
            lcm_state=xml.integer(element, "LCM_STATE", 0),
            resched=xml.integer(element, "RESCHED", 0) == 1,
            host=host if host >= 0 else None,
            datastore=datastore if datastore >= 0 else None,
            resumes=xml.integer(history, "ACTION", 0) in _UNDEPLOY_OR_STOP,
            # oned drops what is finer than a hundredth; 0.29 * 100 is a hair under 29.
            cpu=int(cpu * 100 + 1e-6),
            memory=_size(template, "MEMORY"),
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
            blocked=xml.text(user, "ONEDRS_BLOCKED").upper() == "YES",
            usage=_usage(_section(element, "MONITORING")),
        )


def read_id(element: Element) -> int:
    with at(f"a {element.tag}"):
        return values.integer(xml.integer(element, "ID"), "ID", least=0)


def read_ids(element: Element, path: str) -> frozenset[int]:
    """A list of IDs, as `<ID>` children or as text with commas."""
    text = ids_text(element, path)
    try:
        return frozenset(map(int, text.replace(",", " ").split()))
    except ValueError:
        raise InputError(f"{path} must be a list of IDs, not {values.shown(text)}") from None


def ids_text(element: Element, path: str) -> str:
    found = _section(element, path)
    return ",".join([child.text or "" for child in found]) or found.text or ""


def read_attributes(element: Element, sections: Collection[str]) -> dict[str, str]:
    """The plain values of a record and of its `sections`. Of two with one name, the first wins."""
    found: dict[str, str] = {}
    for child in element:
        if child.tag in sections and len(child):
            found = read_attributes(child, sections) | found
        elif not len(child):
            found.setdefault(child.tag, child.text or "")
    return found


def figure(element: Element, path: str) -> int:
    """One of oned's own sums, which a reservation or a miscount can make negative."""
    return values.integer(xml.integer(element, path, 0), path)


def _size(element: Element, path: str) -> int:
    # oned keeps a size as it was typed, and reads "512.0" as 512.
    return int(values.number(xml.number(element, path, 0), path))


def _section(element: Element, path: str) -> Element:
    found = element.find(path)
    return Element(path) if found is None else found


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
    return system, images
