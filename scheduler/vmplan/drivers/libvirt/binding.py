"""Binds a domain to the cells of its allocation, by rewriting its XML.

Pins name CPUs and nodes of one host. So all XML goes through here on its way to a host, and the
pins that vmplan wrote before, which a mark in <metadata> identifies, are removed first. A VM that
asks for cells loses its own pins too. Any other XML is returned untouched.
"""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, canonicalize, tostring

import attrs

from vmplan.cluster.hardware import CELLS
from vmplan.drivers.libvirt import definitions, guest_cells
from vmplan.drivers.libvirt.cells import Cell
from vmplan.drivers.libvirt.definitions import Definition
from vmplan.drivers.libvirt.pins import MARK, read_set, write_set
from vmplan.errors import ActionFailed, InputError
from vmplan.plan.action import Action

_OWN_CELLS = "own-cells"
"""An attribute of the mark: vmplan split the guest, whose definition had this many cells."""
_PINS = {
    ".": ["numatune"],
    "cputune": ["vcpupin", "emulatorpin", "iothreadpin"],
    "devices/memory/source": ["nodemask"],
}


@attrs.frozen
class Binding:
    """The host's cells to which one action binds its domain. With none, it only unbinds."""

    numbers: tuple[int, ...] = ()
    cells: Sequence[Cell] = ()
    splits: bool = False
    """Whether the guest is to see its cells as NUMA nodes."""

    @classmethod
    def of(cls, action: Action, host_cells: Sequence[Cell]) -> "Binding":
        """The action's binding. A VM without `cells` keeps its own pins, despite an allocation."""
        if action.spec is not None and action.spec.cells is None:
            return cls()
        numbers = tuple(sorted(action.allocation.get(CELLS, ())))
        for number in numbers:
            if number >= len(host_cells) or not host_cells[number].cpus:
                raise ActionFailed(f"{action.host} has no cell {number}")
        # A VM is found on more cells than it asked for if its host's cells were divided since.
        asked = action.spec is None or action.spec.cells == len(numbers)
        return cls(numbers, [host_cells[n] for n in numbers], splits=asked and len(numbers) > 1)

    def changes(self, definition: Definition) -> bool:
        return bool(self.cells) or definition.pins.ours

    def clear(self, definition: Definition) -> Definition:
        """The definition without the pins, and the guest's cells, that `apply` would replace."""
        if not self.changes(definition):
            return definition
        domain = definition.tree()
        if (own := _unpin(domain)) is not None:
            guest_cells.join(domain, keep_one=own != "0")
        return definitions.parse(tostring(domain, "unicode"))

    def apply(self, definition: Definition) -> Definition:
        """Bind a definition for its next start. Raises `InputError` if it cannot be split."""
        definition = self.clear(definition)
        if not self.cells:
            return definition
        domain = definition.tree()
        own, split = len(guest_cells.of(domain)), self.splits
        if split:
            guest_cells.split(domain, len(self.cells), definition.resources["memory"])
        self._pin(domain, str(own) if split and own <= 1 else None, by_cell=split)
        return definitions.parse(tostring(domain, "unicode"))

    def apply_live(self, running: Definition) -> Definition:
        """Bind a domain for a live migration's target, where the guest must see the same hardware.

        A guest that was not started with as many cells is interleaved over them instead. Even
        adding a <memnode> would change how older machine types lay out their memory.
        """
        domain = running.tree()
        had = len(domain.findall("numatune/memnode"))
        fits = had == len(guest_cells.of(domain)) == len(self.cells)
        own = _unpin(domain)
        if self.cells:
            self._pin(domain, own, by_cell=self.splits and fits)
        return definitions.parse(tostring(domain, "unicode"))

    def _pin(self, domain: Element, own_cells: str | None, *, by_cell: bool) -> None:
        mark = SubElement(definitions.child(domain, "metadata"), MARK)
        if own_cells is not None:
            mark.set(_OWN_CELLS, own_cells)
        vcpu = definitions.child(domain, "vcpu")
        vcpu.text = vcpu.text or "1"
        # This set also holds QEMU's own threads, and vCPUs that are plugged in later.
        vcpu.set("cpuset", write_set(cpu for cell in self.cells for cpu in cell.cpus))
        nodes, tune = {cell.node for cell in self.cells}, SubElement(domain, "numatune")
        mode = "strict" if by_cell or len(nodes) == 1 else "interleave"
        SubElement(tune, "memory", mode=mode, nodeset=write_set(nodes))
        if not by_cell:
            return
        for index, (guest, cell) in enumerate(zip(guest_cells.of(domain), self.cells, strict=True)):
            SubElement(tune, "memnode", cellid=str(index), mode="strict", nodeset=str(cell.node))
            cputune, cpus = definitions.child(domain, "cputune"), write_set(cell.cpus)
            for number in sorted(read_set(guest.get("cpus", ""))):
                SubElement(cputune, "vcpupin", vcpu=str(number), cpuset=cpus)


def same_but_for_binding(one: str, other: str) -> bool:
    """Whether two definitions differ only in pins that vmplan wrote."""
    try:
        bare = [Binding().clear(definitions.parse(text)).xml for text in (one, other)]
    except InputError:
        return one == other
    first, second = (canonicalize(text, strip_text=True, rewrite_prefixes=True) for text in bare)
    return first == second


def _unpin(domain: Element) -> str | None:
    """Remove all pins and the mark. Returns the mark's `_OWN_CELLS`."""
    mark = domain.find(f"metadata/{MARK}")
    for path, tags in {**_PINS, "metadata": [MARK]}.items():
        for parent in domain.findall(path):
            parent[:] = [child for child in parent if child.tag not in tags]
    domain[:] = [each for each in domain if len(each) or each.tag not in ("metadata", "cputune")]
    for vcpu in domain.findall("vcpu"):
        vcpu.attrib.pop("cpuset", None)
        vcpu.set("placement", "static")
    return None if mark is None else mark.get(_OWN_CELLS)
