"""The folder of domain XML files. The VM `web` is `web.xml`, and its domain is called `web`.

A file that has no name or no UUID is given one. Each is read afresh for every deploy.
"""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

import attrs

from vmplan import values
from vmplan.errors import InputError, at
from vmplan.formats import xml
from vmplan.formats.document import read_text

MAX_BYTES = 2**20

_NAMESPACE = uuid.UUID("6f1d3c0e-5b7a-4c58-9d52-0a8e4b7c21f3")
"""With a VM's ID it makes the UUID, so it can never change."""
_BYTES = {"b": 1, "byte": 1, "bytes": 1} | {
    letter + ending: base**power
    for power, letter in enumerate("kmgtpe", 1)
    for ending, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


@attrs.frozen
class Definition:
    path: Path
    xml: str = attrs.field(repr=False)
    uuid: str
    resources: Mapping[str, float]


class Definitions:
    def __init__(self, folder: Path) -> None:
        if not os.path.isdir(folder):
            raise InputError(f"domains: {folder} is not a folder")
        self._folder = folder

    def read(self, vm: str) -> Definition:
        if os.sep in vm:
            raise InputError(f"a domain's name cannot hold {os.sep!r}")
        path = self._folder / f"{vm}.xml"
        text = read_text(path).lstrip()
        with at(path):
            domain = xml.document(text, "domain", limit=MAX_BYTES)
            for tag, default in ("name", vm), ("uuid", str(uuid.uuid5(_NAMESPACE, vm))):
                if len(found := domain.findall(tag)) > 1:
                    raise InputError(f"it has <{tag}> twice")
                element = found[0] if found else SubElement(domain, tag)
                element.text = xml.text(element, ".", default)
            if (name := xml.text(domain, "name")) != vm:
                raise InputError(f"its <name> must be {vm!r}, not {values.shown(name)}")
            return Definition(path, tostring(domain, "unicode"), _uuid(domain), _size(domain))


def _uuid(domain: Element) -> str:
    text = xml.text(domain, "uuid")
    try:
        return str(uuid.UUID(text))
    except ValueError:
        raise InputError(f"its <uuid> is not one: {values.shown(text)}") from None


def _size(domain: Element) -> dict[str, float]:
    """What it asks for, as far as that is plain. Whether it is valid is for libvirt to say."""
    size: dict[str, float] = {}
    vcpu, memory = domain.find("vcpu"), domain.find("memory")
    if vcpu is not None and "current" not in vcpu.attrib:
        size["cpu"] = xml.integer(domain, "vcpu")
    if memory is not None and (unit := _BYTES.get(memory.get("unit", "KiB").lower())):
        size["memory"] = -(-xml.integer(domain, "memory") * unit // 2**20)
    return size
