"""PCI devices: which are free on a host, which a VM requests, and which the VM would get.

A plan cannot name a device. oned takes the first match in address order, and so does `choose`.
"""

import contextlib
from typing import NamedTuple
from xml.etree.ElementTree import Element

from vmplan import values
from vmplan.errors import InputError
from vmplan.formats import xml

_CODES = ("VENDOR", "DEVICE", "CLASS")


class Device(NamedTuple):
    """A host's device, or a request for one.

    A request matches by `short_address` if it has one, or else by `codes`, where None matches
    anything.
    """

    short_address: str
    codes: tuple[int | None, ...]
    address: str = ""
    node: str = ""
    """The NUMA node to which the device is attached."""


Devices = tuple[Device, ...]


def read_devices(share: Element) -> Devices:
    free = [d for d in share.iterfind("PCI_DEVICES/PCI") if xml.text(d, "VMID", "-1") == "-1"]
    free.sort(key=lambda device: xml.text(device, "ADDRESS"))
    devices = []
    for element in free:
        short, address = xml.text(element, "SHORT_ADDRESS"), xml.text(element, "ADDRESS")
        # Skip a device that the probe described badly. The rest of the host stays usable.
        with contextlib.suppress(InputError):
            devices.append(Device(short, _codes(element), address, xml.text(element, "NUMA_NODE")))
    return tuple(devices)


def read_requests(template: Element) -> Devices:
    """A VM's PCI requests, with requests by address first.

    If a request has both codes and an address, the address is left over from an earlier host.
    """
    by_address, by_codes = [], []
    for request in template.findall("PCI"):
        if any(code is not None for code in _codes(request)):
            by_codes.append(Device("", _codes(request)))
        elif address := xml.text(request, "SHORT_ADDRESS"):
            by_address.append(Device(address, ()))
        else:
            raise InputError("a PCI needs a SHORT_ADDRESS, a VENDOR, a DEVICE or a CLASS")
    return (*by_address, *by_codes)


def choose(free: Devices, requests: Devices) -> set[Device] | None:
    """The devices that a VM would get, or None if a request cannot be met."""
    taken: set[Device] = set()
    for request in requests:
        device = next((d for d in free if d not in taken and _matches(d, request)), None)
        if device is None:
            return None
        taken.add(device)
    return taken


def _matches(device: Device, request: Device) -> bool:
    if request.short_address:
        return request.short_address == device.short_address
    pairs = zip(request.codes, device.codes, strict=True)
    return all(asked in (None, code) for asked, code in pairs)


def _codes(element: Element) -> tuple[int | None, ...]:
    codes = []
    for name in _CODES:
        text = xml.text(element, name)
        try:
            codes.append(int(text, 16) if text else None)
        except ValueError:
            raise InputError(f"PCI {name} must be hexadecimal, not {values.shown(text)}") from None
    return tuple(codes)
