"""The devices that a domain runs with and its definition lacks, as after `attach-disk --live`."""

from collections.abc import Collection, Iterable
from xml.etree.ElementTree import Element, SubElement, tostring

from vmplan.drivers.libvirt import images
from vmplan.drivers.libvirt.storage import attribute
from vmplan.formats import xml

Identity = tuple[str, str]
"""A device's place in the guest, and for a disk the image in that place."""


def identities(domain: Element) -> frozenset[Identity]:
    return frozenset(filter(None, map(_identity, domain.iterfind("devices/*"))))


def extract(text: str, wanted: Collection[Identity]) -> tuple[str, ...]:
    """The XML of some devices of a domain."""
    if not wanted:
        return ()
    devices = xml.document(text, "domain").iterfind("devices/*")
    return tuple(tostring(each, "unicode").strip() for each in devices if _identity(each) in wanted)


def plug(text: str, plugged: Iterable[str]) -> str:
    """A definition with those devices. Each takes the place of any that has its target."""
    added = xml.document(f"<devices>{''.join(plugged)}</devices>", "devices")
    if len(added) == 0:
        return text
    domain = xml.document(text, "domain")
    devices = domain.find("devices")
    if devices is None:
        devices = SubElement(domain, "devices")
    places = set(map(_place, added))
    devices[:] = [device for device in devices if _place(device) not in places]
    taken = [address.attrib for address in devices.iterfind("*/address")]
    for device in added:
        address = device.find("address")
        # The definition may have given its slot to a device that was not plugged in yet.
        if address is not None and address.get("type") == "pci" and address.attrib in taken:
            device.remove(address)
        devices.append(device)
    return tostring(domain, "unicode")


def _identity(device: Element) -> Identity | None:
    if not (place := _place(device)):
        return None
    # A removable medium is as the definition has it, and a transient disk's overlay is made anew.
    fixed = device.get("device", "disk") in ("disk", "lun") and device.find("transient") is None
    return place, images.location(device) if device.tag == "disk" and fixed else ""


def _place(device: Element) -> str:
    """Empty for a device that gives access to no storage and no network."""
    if device.tag == "disk":
        return f"disk {attribute(device, 'target', 'dev')}"
    if device.tag == "interface":
        return f"interface {attribute(device, 'mac', 'address')}"
    if device.tag == "filesystem":
        return f"filesystem {attribute(device, 'target', 'dir')}"
    if device.tag == "controller" and device.get("type") == "scsi":
        return f"controller {device.get('index')}"
    if device.tag == "hostdev":
        # A USB device that is given by its product has an address too while the domain runs.
        source = device.findall("source/product") or device.findall("source/*")
        return f"hostdev {[sorted(each.attrib.items()) for each in source]}"
    return ""
