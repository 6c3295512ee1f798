"""Parses domain XML for a domain's size and storage, and finds the XML of a new VM.

A definition can hold passwords, so its text is never shown.
"""

import hashlib
import os
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from vmplan import values
from vmplan.drivers.libvirt import gpus, hotplug, images
from vmplan.drivers.libvirt.pins import pins_of
from vmplan.drivers.libvirt.storage import parts_of
from vmplan.errors import ActionFailed, InputError, at
from vmplan.formats import xml
from vmplan.formats.document import read_text
from vmplan.plan.action import Action

MIB = 2**20
MAX_BYTES = MIB

_NAMESPACE = uuid.UUID("6f1d3c0e-5b7a-4c58-9d52-0a8e4b7c21f3")
"""A domain's UUID is derived from this and the VM's ID, so this value must never change."""
_BYTES = {"b": 1, "byte": 1, "bytes": 1} | {
    letter + ending: base**power
    for power, letter in enumerate("kmgtpe", 1)
    for ending, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


class Definition:
    def __init__(self, text: str, domain: Element) -> None:
        """`domain` is `text` as a tree."""
        self.xml = text
        cpus, memory = _cpus(domain), _memory(domain)
        self.resources = {"cpu": cpus, "memory": -(-memory // MIB)}
        self._memory_rounded_down = memory // MIB
        self.uuid = _uuid(domain)
        self.parts = parts_of(domain)
        self.devices = hotplug.identities(domain)
        self.gpus = gpus.candidates(domain)
        self.pins = pins_of(domain)
        self.backing = images.backing_links(domain)
        self.survives_reboot = xml.text(domain, "on_reboot") not in ("destroy", "preserve")
        self.open_ends = images.open_ends(domain)
        self._secrets = [graphics.get("passwd") for graphics in domain.iterfind("devices/graphics")]
        self._secrets += [cookie.text for cookie in domain.iter("cookie")]
        self._secrets += [source.get("query") for source in domain.iter("source")]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Definition) and other.xml == self.xml

    def matching_size(self, asked: Mapping[str, float]) -> Mapping[str, float]:
        """A requested size, with its memory rounded as in `resources` if they differ only by that.

        A size such as 16GB is no whole number of MiB. vmplan rounds it down, and libvirt up.
        """
        if asked.get("memory") == self._memory_rounded_down:
            return {**asked, "memory": self.resources["memory"]}
        return asked

    def tree(self) -> Element:
        """The definition as a new tree, which may be edited."""
        return xml.document(self.xml, "domain", limit=MAX_BYTES)

    def with_devices(self, plugged: Collection[str]) -> "Definition":
        return parse(hotplug.plug(self.xml, plugged)) if plugged else self

    def blanked(self, message: str) -> str:
        """A libvirt error message with this definition's passwords removed."""
        for secret in filter(None, self._secrets):
            message = message.replace(secret, "***")
        return message


def parse(text: str) -> Definition:
    """Parse a complete definition, as libvirt returns it."""
    return Definition(text, xml.document(text, "domain", limit=MAX_BYTES))


def complete(text: str, vm: str) -> Definition:
    """Parse a user's definition, and fill in a missing name, UUID and MAC addresses.

    These are derived from the VM's ID, so they are the same on every attempt and on every host.
    """
    domain = xml.document(text.lstrip(), "domain", limit=MAX_BYTES)
    for tag, default in ("name", vm), ("uuid", str(uuid.uuid5(_NAMESPACE, vm))):
        if len(found := domain.findall(tag)) > 1:
            raise InputError(f"it has <{tag}> twice")
        element = found[0] if found else SubElement(domain, tag)
        element.text = xml.text(element, ".", default)
    if (name := xml.text(domain, "name")) != vm:
        raise InputError(f"its <name> must be {vm!r}, not {values.shown(name)}")
    for index, interface in enumerate(domain.iterfind("devices/interface")):
        mac = interface.find("mac")
        if mac is None:
            mac = SubElement(interface, "mac")
        if not mac.get("address"):
            # 52 marks it as locally administered. The other 40 bits make a clash unlikely.
            digest = hashlib.sha256(f"{_uuid(domain)} {index}".encode()).digest()
            mac.set("address", f"52:{digest[:5].hex(':')}")
    return Definition(tostring(domain, "unicode"), domain)


def empty(name: str, capabilities: Element) -> str:
    """The smallest definition that a host with these capabilities accepts."""
    for guest in capabilities.iterfind("guest"):
        if (arch := guest.find("arch")) is not None and (kind := arch.find("domain")) is not None:
            domain = Element("domain", type=kind.get("type", ""))
            child(domain, "name").text = name
            SubElement(domain, "memory", unit="MiB").text = "16"
            system = SubElement(child(domain, "os"), "type", arch=arch.get("name", ""))
            system.text = xml.text(guest, "os_type")
            return tostring(domain, "unicode")
    raise InputError("they name no kind of guest")


def with_persistent_tpm(text: str) -> str:
    """The same definition, changed so that its TPM state survives an undefine."""
    domain = xml.document(text, "domain")
    backends = domain.findall("devices/tpm/backend[@type='emulator']")
    for backend in backends:
        backend.set("persistent_state", "yes")
    return tostring(domain, "unicode") if backends else text


def find(folder: Path, action: Action) -> tuple[Definition, str]:
    """A new VM's definition and its origin: the action's data, the VM's data, or else a file."""
    given = {"the action's data": action.data, "the VM's data": action.spec and action.spec.data}
    for origin, data in given.items():
        if isinstance(data, Mapping) and "xml" in data:
            with at(origin):
                if not isinstance(data["xml"], str):
                    raise InputError("its xml must be a string")
                return complete(data["xml"], action.vm), origin
    if os.sep in action.vm:
        raise InputError(f"a domain's name cannot hold {os.sep!r}")
    path = folder / f"{action.vm}.xml"
    try:
        text = read_text(path)
    except InputError as error:  # Unlike a fault in the XML, this is worth another try.
        raise ActionFailed(str(error), blame="vm") from None
    with at(path):
        return complete(text, action.vm), str(path)


def _uuid(domain: Element) -> str:
    text = xml.text(domain, "uuid")
    try:
        return str(uuid.UUID(text))
    except ValueError:
        raise InputError(f"its <uuid> is not one: {values.shown(text)}") from None


def _cpus(domain: Element) -> int:
    """The vCPUs that are plugged in."""
    if enabled := domain.findall("vcpus/vcpu[@enabled='yes']"):
        return len(enabled)
    vcpu = domain.find("vcpu[@current]")
    if vcpu is not None:
        return whole_number(vcpu.get("current"), "vcpu's current")
    return whole_number(xml.text(domain, "vcpu", "1"), "vcpu")


def _memory(domain: Element) -> int:
    """The bytes that a guest can use with an empty balloon, not counting future hotplug.

    As in libvirt, NUMA cells and memory devices together override <memory>.
    """
    if cells := domain.findall("cpu/numa/cell"):
        amounts = [(cell, cell.get("memory")) for cell in cells]
        amounts += [(size, size.text) for size in domain.iterfind("devices/memory/target/size")]
    else:
        amounts = [(memory, memory.text) for memory in domain.findall("memory")[:1]]
    return sum(bytes_of(element, amount) for element, amount in amounts)


def child(parent: Element, tag: str) -> Element:
    """The first child with this tag, which is added if there is none."""
    found = parent.find(tag)
    return SubElement(parent, tag) if found is None else found


def bytes_of(element: Element, amount: str | None) -> int:
    """An amount of memory that is given in an element's unit."""
    unit = element.get("unit") or "KiB"
    if unit.lower() not in _BYTES:
        raise InputError(f"its <{element.tag}> has an unknown unit: {values.shown(unit)}")
    return whole_number(amount, "memory") * _BYTES[unit.lower()]


def whole_number(text: str | None, what: str) -> int:
    digits = (text or "").strip().removeprefix("+")
    if not (digits.isascii() and digits.isdigit() and len(digits) <= 20):
        raise InputError(f"{what} must be a whole number, not {values.shown(text or '')}")
    return int(digits)
