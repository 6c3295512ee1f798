"""The files and devices that hold a domain's state, and the storage that hosts share."""

import posixpath
from collections.abc import Iterator
from enum import Enum, auto
from xml.etree.ElementTree import Element

import attrs

from vmplan.formats import xml

_USUAL_NVRAM = "/var/lib/libvirt/qemu/nvram"
_USUAL_TPM = "/var/lib/libvirt/swtpm"
"""Where libvirt keeps NVRAM and TPM state if the definition gives no path."""

QEMU_ARGUMENTS = "{*}commandline/{*}arg"
_QEMU_DISK_OPTIONS = {"drive", "blockdev", "hda", "hdb", "hdc", "hdd", "cdrom", "pflash"}
_NETWORK_POOLS = {"netfs", "gluster", "rbd", "iscsi", "iscsi-direct", "sheepdog", "vstorage"}


class PartKind(Enum):
    DISK = auto()
    """A writable disk, which a live migration can copy."""
    NVRAM = auto()
    TPM = auto()
    """QEMU migrates NVRAM and TPM state along with a running guest's memory."""
    BACKING = auto()
    """A backing file. No migration copies one."""
    FIXED = auto()
    """Anything else that no migration copies, such as an ISO or a host device."""


@attrs.frozen
class Part:
    """A file, volume or device that a domain accesses through its host. Network disks are not."""

    what: str
    kind: PartKind
    path: str = ""
    pool: str = ""
    """If set, `path` is the volume's name. A part with neither can never be shared."""
    device: str = ""
    """The disk's name in the guest, such as vda."""

    @property
    def location(self) -> str:
        return posixpath.join(self.pool, self.path)

    @property
    def at_default_path(self) -> bool:
        return self.path in (_USUAL_NVRAM, _USUAL_TPM)

    def __str__(self) -> str:
        if not self.path or self.at_default_path:
            return self.what
        return f"{self.what} ({self.location})"


@attrs.frozen
class SharedStorage:
    """Shared storage as one host sees it. Hosts with equal values see the same data."""

    source: str
    """The server and export, or empty for a path from the `shared` setting."""
    path: str = ""
    pool: str = ""
    target: str = ""
    """An iSCSI target, needed because the devices of all targets are in one folder."""

    def holds(self, part: Part) -> bool:
        if part.pool:
            return part.pool == self.pool
        if self.target and f"-iscsi-{self.target}-lun-" not in part.path:
            return False
        return is_under(part.path, self.path)


@attrs.frozen
class StoragePool:
    """An active storage pool of a host."""

    name: str
    path: str
    source: str = ""
    """The server and export of a network pool, or empty for any other pool."""
    target: str = ""


def is_under(path: str, folder: str) -> bool:
    if not (posixpath.isabs(path) and posixpath.isabs(folder)):
        return False
    return f"{posixpath.normpath(path)}/".startswith(posixpath.normpath(folder).rstrip("/") + "/")


def stores_of(pools: list[StoragePool], shared: list[str]) -> set[SharedStorage]:
    """A host's shared storage: its network pools, the `shared` paths, and the pools under those."""
    stores = {SharedStorage("", posixpath.normpath(path)) for path in shared}
    for pool in pools:
        if pool.source:
            # Hosts may give one export different names, or mount it in different places.
            stores.add(SharedStorage(pool.source, path=pool.path, target=pool.target))
            stores.add(SharedStorage(pool.source, pool=pool.name))
        elif any(is_under(pool.path, path) for path in shared):
            stores.add(SharedStorage(pool.path, pool=pool.name))
    return stores


def read_pool(text: str) -> StoragePool:
    pool = xml.document(text, "pool")
    name, path = xml.text(pool, "name"), xml.text(pool, "target/path")
    kind = pool.get("type", "")
    if kind not in _NETWORK_POOLS:
        return StoragePool(name, path)
    servers = sorted(host.get("name", "") for host in pool.iterfind("source/host"))
    target = attribute(pool, "source/device", "path")
    export = [target, xml.text(pool, "source/name"), attribute(pool, "source/dir", "path")]
    return StoragePool(name, path, " ".join(filter(None, [kind, *servers, *export])), target)


def parts_of(domain: Element) -> tuple[Part, ...]:
    return (*_disks(domain), *_firmware(domain), *_others(domain))


def _disks(domain: Element) -> Iterator[Part]:
    for disk in domain.iterfind("devices/disk"):
        device = attribute(disk, "target", "dev")
        private = disk.find("readonly") is None and disk.find("shareable") is None
        copyable = private and disk.get("device", "disk") == "disk"
        yield from _source(
            disk, f"disk {device}", PartKind.DISK if copyable else PartKind.FIXED, device
        )
        for layer in (*disk.iter("backingStore"), *disk.iter("dataStore")):
            yield from _source(layer, f"backing file of {device}", PartKind.BACKING)


def _source(holder: Element, what: str, kind: PartKind, device: str = "") -> Iterator[Part]:
    source, form = holder.find("source"), holder.get("type", "file")
    if source is None or form == "network":
        return
    if form == "volume":
        if pool := source.get("pool"):
            yield Part(what, kind, source.get("volume", ""), pool, device)
    elif form not in ("file", "block", "dir"):
        yield Part(what, PartKind.FIXED)
    elif path := source.get("file") or source.get("dev") or source.get("dir"):
        yield Part(what, kind, path, device=device)


def _firmware(domain: Element) -> Iterator[Part]:
    nvram = domain.find("os/nvram")
    flash = attribute(domain, "os/loader", "type") == "pflash"
    uefi = flash or attribute(domain, "os", "firmware") == "efi"
    if nvram is not None and nvram.find("source") is not None:
        yield from _source(nvram, "NVRAM", PartKind.NVRAM)
    elif nvram is not None or (uefi and attribute(domain, "os/loader", "stateless") != "yes"):
        yield Part("NVRAM", PartKind.NVRAM, xml.text(domain, "os/nvram", _USUAL_NVRAM))
    if flash and attribute(domain, "os/loader", "readonly") == "no":
        yield Part("writable firmware", PartKind.FIXED, xml.text(domain, "os/loader"))
    for backend in domain.iterfind("devices/tpm/backend"):
        if backend.get("type") == "emulator":
            yield Part("TPM", PartKind.TPM, attribute(backend, "source", "path") or _USUAL_TPM)
        else:
            yield Part("TPM device", PartKind.FIXED)


def _others(domain: Element) -> Iterator[Part]:
    for tag in ("kernel", "initrd", "dtb"):
        if path := xml.text(domain, f"os/{tag}"):
            yield Part(tag, PartKind.FIXED, path)
    for source in domain.iterfind("devices/filesystem/source"):
        if "usage" not in source.attrib:  # `usage` marks a RAM file system.
            yield Part("file system", PartKind.FIXED, source.get("dir") or source.get("file", ""))
    for element in domain.iterfind("devices/memory/source/path"):
        yield Part("persistent memory", PartKind.FIXED, xml.text(element, "."))
    for source in domain.iterfind("devices/hostdev/source"):
        if source.get("protocol") != "iscsi":
            yield Part("host device", PartKind.FIXED)
    if domain.find("devices/interface[@type='hostdev']") is not None:
        yield Part("host network device", PartKind.FIXED)
    options = {argument.get("value", "") for argument in domain.iterfind(QEMU_ARGUMENTS)}
    if any(option[:1] == "-" and option.lstrip("-") in _QEMU_DISK_OPTIONS for option in options):
        yield Part("disk on QEMU's command line", PartKind.FIXED)


def attribute(element: Element, path: str, name: str) -> str:
    found = element.find(path)
    return "" if found is None else found.get(name, "")
