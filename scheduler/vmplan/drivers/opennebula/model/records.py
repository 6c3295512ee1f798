"""oned's HOST, VM, DATASTORE and VNET records: the fields that placement needs, in oned's units.

CPU is in hundredths of a core, a host's memory in KiB, a VM's memory in MiB, and disks in MiB.
Free-form user input, such as USER_PRIORITY, is kept as text. Each class is made from its XML, and
raises `InputError` with only the cause. `RecordPool` adds which record it was.
"""

from typing import NamedTuple
from xml.etree.ElementTree import Element

from vmplan import values
from vmplan.drivers.opennebula.model import numa, pci
from vmplan.drivers.opennebula.model.fields import (
    leading_int,
    lenient_int,
    read_attributes,
    read_count,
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


class OneHost:
    def __init__(self, element: Element) -> None:
        share = element.find("HOST_SHARE")
        if share is None:
            raise InputError("HOST_SHARE is missing")
        self.id = read_id(element)
        self.name = xml.text(element, "NAME")
        self.state = xml.integer(element, "STATE")
        self.cluster_id = xml.integer(element, "CLUSTER_ID", 0)
        self.max_cpu = xml.integer(share, "MAX_CPU")
        self.cpu_usage = xml.integer(share, "CPU_USAGE")
        self.max_mem = xml.integer(share, "MAX_MEM")
        self.mem_usage = xml.integer(share, "MEM_USAGE")
        xml.integer(share, "RUNNING_VMS", 0)  # Only checked. Ranks read it from `attributes`.
        self.vms = read_ids(element, "VMS")
        disks = section(share, "DATASTORES")
        self._disk = _space(disks, "FREE_DISK", "USED_DISK", "MAX_DISK")
        self._local = {
            lenient_int(local, "ID", -1): _space(local, "FREE_MB", "USED_MB", "TOTAL_MB")
            for local in disks.iterfind("DS")
        }
        self.devices = pci.read_devices(share)
        """Only the free PCI devices."""
        self.nodes = numa.read_nodes(share)
        self.attributes = read_attributes(element, _HOST_SECTIONS)
        """The values that requirement and rank expressions can refer to."""

    @property
    def usable(self) -> bool:
        return self.state in _HOST_MONITORED

    @property
    def down(self) -> bool:
        """Whether the host is in error or offline."""
        return self.state in _HOST_DOWN

    def space(self, datastore: int) -> Space:
        """This host's space in a datastore that is not shared, or else on its own disk."""
        return self._local.get(datastore, self._disk)


class OneVM:
    def __init__(self, element: Element) -> None:
        template, user = section(element, "TEMPLATE"), section(element, "USER_TEMPLATE")
        history = _history(element)
        self.host = _id_or_none(xml.integer(history, "HID", -1))
        """This and `datastore` come from the latest history record. The VM may have left since."""
        self.datastore = _id_or_none(xml.integer(history, "DS_ID", -1))
        self.state = xml.integer(element, "STATE")
        if self.state in _RESIDENT and self.host is None:
            raise InputError("it has been deployed, but its history names no host")
        self.system_disk, self.image_disks = _disks(template)
        nics = _auto_nics(template)
        # oned truncates to hundredths. The epsilon is needed because 0.29 * 100 < 29 in floats.
        self.cpu = int(_amount(template, "CPU") * 100 + 1e-6)
        self.id = read_id(element)
        self.lcm_state = xml.integer(element, "LCM_STATE", 0)
        self.resched = xml.integer(element, "RESCHED", 0) == 1
        self.resumes = xml.integer(history, "ACTION", 0) in _UNDEPLOY_OR_STOP
        """The VM was stopped or undeployed, so its disks and leases already exist."""
        self.memory = int(_amount(template, "MEMORY"))
        self.auto_nics = {xml.integer(nic, "NIC_ID"): xml.text(nic, "SCHED_RANK") for nic in nics}
        """By NIC ID, the SCHED_RANK of each NIC whose network the scheduler chooses."""
        self.devices = pci.read_requests(template)
        self.topology = numa.read_topology(template)
        self.requirement = xml.text(user, "SCHED_REQUIREMENTS")
        self.rank = xml.text(user, "SCHED_RANK") or xml.text(user, "RANK")
        self.datastore_rank = xml.text(user, "SCHED_DS_RANK")
        self.priority = xml.text(user, "USER_PRIORITY")
        self.match_inputs = (
            xml.text(element, "UID"),
            xml.text(element, "GID"),
            self.requirement,
            xml.text(user, "SCHED_DS_REQUIREMENTS"),
            *(xml.text(nic, "SCHED_REQUIREMENTS") for nic in nics),
        )
        """The fields from which oned computes the VM's candidates."""
        flags = (flag for flag in user if flag.tag.upper() == "ONEDRS_BLOCKED")
        self.blocked = any(xml.text(flag, ".").upper() == "YES" for flag in flags)
        """No optimisation may move the VM."""
        self.group = _id_or_none(lenient_int(template, "VMGROUP/VMGROUP_ID", -1))
        """The VM group that the VM's template names."""
        self.usage = _usage(section(element, "MONITORING"))
        """Pairs of monitored and forecast use: `cpu_usage`, and `disk` and `net` in bytes/s."""

    @property
    def running(self) -> bool:
        return self.state == ACTIVE and self.lcm_state == _LCM_RUNNING

    @property
    def unknown(self) -> bool:
        """Whether oned has lost contact with the VM's host."""
        return self.lcm_state == _LCM_UNKNOWN

    @property
    def pinned(self) -> bool:
        """Whether the VM's CPUs are pinned to NUMA nodes."""
        return self.topology is not None and self.topology.policy != "NONE"

    @property
    def resident(self) -> bool:
        """Whether the VM holds capacity on `host`."""
        return self.host is not None and self.state in _RESIDENT

    @property
    def movable(self) -> bool:
        unknown = self.state == ACTIVE and self.unknown
        return self.resident and (self.running or unknown or self.state == POWEROFF)

    @property
    def wants_host(self) -> bool:
        return self.state == PENDING or (self.resched and self.movable)


class Datastore:
    def __init__(self, element: Element) -> None:
        total, used, free = (xml.integer(element, f"{k}_MB", 0) for k in ("TOTAL", "USED", "FREE"))
        self.id = read_id(element)
        self.shared = xml.text(element, "TEMPLATE/SHARED", "YES").upper() == "YES"
        kind = xml.integer(element, "TYPE"), xml.integer(element, "STATE", _ENABLED)
        monitored = any((total, used, free))
        self.runs_vms = kind == (_SYSTEM_DATASTORE, _ENABLED) and (monitored or not self.shared)
        self.clusters = read_ids(element, "CLUSTERS")
        # LIMIT_MB is user input, and oned ignores a limit that it cannot read.
        limit = leading_int(xml.text(element, "TEMPLATE/LIMIT_MB"))
        self.free = free if limit is None else min(free, limit - used)
        """For a datastore that is not shared, see `OneHost.space`."""
        self.withheld = free - self.free
        """How much more would be free without LIMIT_MB."""
        self.attributes = read_attributes(element, ["TEMPLATE"])


class Network:
    def __init__(self, element: Element) -> None:
        self.id = read_id(element)
        self.clusters = read_ids(element, "CLUSTERS")
        size = sum(lenient_int(ar, "SIZE") for ar in element.iterfind("AR_POOL/AR"))
        self.free = size - xml.integer(element, "USED_LEASES", 0)
        self.attributes = read_attributes(element, ["TEMPLATE"])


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


def _id_or_none(number: int) -> int | None:
    return number if number >= 0 else None


def _space(element: Element, *paths: str) -> Space:
    return Space(*(lenient_int(element, path) for path in paths))


def _amount(element: Element, path: str) -> float:
    return values.number(xml.number(element, path, 0), path)


def _usage(monitoring: Element) -> dict[str, tuple[float, float]]:
    def gauge(name: str) -> float:
        # A bad monitoring value must not keep a VM from being placed.
        try:
            return _amount(monitoring, name)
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
    """The space that deploying a VM takes in its system datastore, and in each image datastore."""
    system = 0
    images: dict[int, int] = {}
    for disk in template.findall("DISK"):
        size = read_count(disk, "SIZE") + read_count(disk, "DISK_SNAPSHOT_TOTAL_SIZE")
        cloned = xml.text(disk, "CLONE").upper() == "YES"
        target = xml.text(disk, "CLONE_TARGET" if cloned else "LN_TARGET").upper()
        if xml.text(disk, "TYPE").upper() in ("FS", "SWAP") or target == "SYSTEM":
            system += size
        elif target == "SELF" and size:
            datastore = xml.integer(disk, "DATASTORE_ID")
            images[datastore] = images.get(datastore, 0) + size
    return values.integer(system, "the size of its disks"), images
