"""PCI devices: what a host has free, what a VM wishes for, and which of them it would get.

A plan cannot name a device. oned takes the first that suits, by address, so this does the same.
"""

import contextlib
from typing import NamedTuple
from xml.etree.ElementTree import Element

from vmplan import values
from vmplan.errors import InputError
from vmplan.formats import xml

_CODES = ("VENDOR", "DEVICE", "CLASS")


class Device(NamedTuple):
    """In a wish, a code of None matches any; with no code at all, the address must match."""

    short_address: str
    codes: tuple[int | None, ...]
    address: str = ""
    node: str = ""
    """The NUMA node that it is attached to."""


Devices = tuple[Device, ...]
Wishes = tuple[Device, ...]


def read_devices(share: Element) -> Devices:
    free = [d for d in share.iterfind("PCI_DEVICES/PCI") if xml.text(d, "VMID", "-1") == "-1"]
    free.sort(key=lambda device: xml.text(device, "ADDRESS"))
    devices = []
    for element in free:
        # A device that a probe described badly is given to no VM, and the host takes others.
        with contextlib.suppress(InputError):
            devices.append(_device(element))
    return tuple(devices)


def read_wishes(template: Element) -> Wishes:
    """Those for an address come first. One that has codes too was filled in by a past host."""
    by_address, by_codes = [], []
    for wish in template.findall("PCI"):
        if any(code is not None for code in _codes(wish)):
            by_codes.append(Device("", _codes(wish)))
        elif address := xml.text(wish, "SHORT_ADDRESS"):
            by_address.append(Device(address, ()))
        else:
            raise InputError("a PCI needs a SHORT_ADDRESS, a VENDOR, a DEVICE or a CLASS")
    return (*by_address, *by_codes)


def choose(free: Devices, wishes: Wishes) -> set[Device] | None:
    """The devices that a VM would get, or None if a wish cannot be met."""
    taken: set[Device] = set()
    for wish in wishes:
        device = next(
            (device for device in free if device not in taken and _suits(device, wish)), None
        )
        if device is None:
            return None
        taken.add(device)
    return taken


def _device(element: Element) -> Device:
    address, node = xml.text(element, "ADDRESS"), xml.text(element, "NUMA_NODE")
    return Device(xml.text(element, "SHORT_ADDRESS"), _codes(element), address, node)


def _suits(device: Device, wish: Device) -> bool:
    if wish.short_address:
        return wish.short_address == device.short_address
    return all(asked in (None, code) for asked, code in zip(wish.codes, device.codes, strict=True))


def _codes(element: Element) -> tuple[int | None, ...]:
    codes = []
    for name in _CODES:
        text = xml.text(element, name)
        try:
            codes.append(int(text, 16) if text else None)
        except ValueError:
            raise InputError(f"PCI {name} must be hexadecimal, not {values.shown(text)}") from None
    return tuple(codes)
