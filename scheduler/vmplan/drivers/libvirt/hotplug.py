"""Hot-plugged devices: those in a running domain but not in its persistent definition."""

from collections.abc import Collection, Iterable
from xml.etree.ElementTree import Element, SubElement, tostring

from vmplan.drivers.libvirt import images
from vmplan.drivers.libvirt.storage import attribute
from vmplan.formats import xml

Identity = tuple[str, str]
"""A device's slot in the guest and, for a disk, the image in that slot."""


def identities(domain: Element) -> frozenset[Identity]:
    return frozenset(filter(None, map(_identity, domain.iterfind("devices/*"))))


def extract(text: str, wanted: Collection[Identity]) -> tuple[str, ...]:
    """The XML of the `wanted` devices of a domain."""
    if not wanted:
        return ()
    devices = xml.document(text, "domain").iterfind("devices/*")
    return tuple(tostring(each, "unicode").strip() for each in devices if _identity(each) in wanted)


def plug(text: str, plugged: Iterable[str]) -> str:
    """Add devices to a definition. Each replaces any device that has the same slot."""
    added = xml.document(f"<devices>{''.join(plugged)}</devices>", "devices")
    domain = xml.document(text, "domain")
    devices = domain.find("devices")
    if devices is None:
        devices = SubElement(domain, "devices")
    slots = set(map(_slot, added))
    devices[:] = [device for device in devices if _slot(device) not in slots]
    taken = [address.attrib for address in devices.iterfind("*/address")]
    for device in added:
        address = device.find("address")
        # The definition may have given this PCI address to a device that is not live yet.
        if address is not None and address.get("type") == "pci" and address.attrib in taken:
            device.remove(address)
        devices.append(device)
    return tostring(domain, "unicode")


def _identity(device: Element) -> Identity | None:
    if not (slot := _slot(device)):
        return None
    # Ignore the image of removable media, and of a transient disk, whose overlay is recreated.
    fixed = device.get("device", "disk") in ("disk", "lun") and device.find("transient") is None
    return slot, images.location(device) if device.tag == "disk" and fixed else ""


def _slot(device: Element) -> str:
    """The device's slot, or empty for a device that involves neither storage nor a network."""
    if device.tag == "disk":
        return f"disk {attribute(device, 'target', 'dev')}"
    if device.tag == "interface":
        return f"interface {attribute(device, 'mac', 'address')}"
    if device.tag == "filesystem":
        return f"filesystem {attribute(device, 'target', 'dir')}"
    if device.tag == "controller" and device.get("type") == "scsi":
        return f"controller {device.get('index')}"
    if device.tag == "hostdev":
        # Prefer the product ID, since a USB device gains an address only while the domain runs.
        source = device.findall("source/product") or device.findall("source/*")
        return f"hostdev {[sorted(each.attrib.items()) for each in source]}"
    return ""
