"""Checks that a domain's XML gives it the GPUs that are booked for it.

The driver attaches no device, so an allocation of `gpu` is only a count. libvirt itself refuses to
start a second guest on a device that is passed through.
"""

import re
from xml.etree.ElementTree import Element

from vmplan.drivers.libvirt.storage import QEMU_ARGUMENTS
from vmplan.plan.action import Action

PCI_CLASSES = 0x03, 0x0B, 0x12
"""The base classes that GPUs have: display controller, processor and processing accelerator."""

_RENDERING = (
    "devices/graphics[@type='egl-headless']",
    "devices/graphics/gl[@enable='yes']",
    "devices/video/model/acceleration[@accel3d='yes']",
)
_QEMU_DEVICE = re.compile(r"vfio-pci|-gl\b")


def candidates(domain: Element) -> tuple[str, ...]:
    """The devices that may be GPUs: each one's name as a PCI device of the host, or else empty."""
    found = [_pci_name(each) for each in domain.iterfind("devices/hostdev[@type='pci']")]
    found += ["" for _ in domain.iterfind("devices/hostdev[@type='mdev']")]
    arguments = [each.get("value", "") for each in domain.iterfind(QEMU_ARGUMENTS)]
    found += ["" for argument in arguments if _QEMU_DEVICE.search(argument)]
    if any(domain.find(path) is not None for path in _RENDERING):
        found.append("")
    return tuple(found)


def shortfall(action: Action, present: int) -> str:
    """Why a domain with so many GPUs does not suit the action's allocation, or empty if it does."""
    if present >= (booked := len(action.allocation.get("gpu", ()))):
        return ""
    return f"it needs {booked} of the host's GPUs, but its XML gives it {present}"


def _pci_name(hostdev: Element) -> str:
    """Empty unless the address is plainly written. libvirt also reads octal, or refuses it."""
    if (address := hostdev.find("source/address")) is None:
        return ""
    try:
        numbers = [int(address.get(key, "0"), 0) for key in ("domain", "bus", "slot", "function")]
    except ValueError:
        return ""
    return "pci_{:04x}_{:02x}_{:02x}_{:x}".format(*numbers)
