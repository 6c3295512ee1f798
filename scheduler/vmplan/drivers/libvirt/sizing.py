"""Rewrites a domain's XML for a new size, and plans the steps that resize a running guest.

Memory is what the guest can use with an empty balloon. A guest may let its balloon go at any time,
so a balloon frees no room, and only memory modules resize a running guest's memory.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from vmplan.drivers.libvirt.definitions import MIB, Definition, bytes_of, child, whole_number
from vmplan.drivers.libvirt.storage import attribute
from vmplan.errors import InputError
from vmplan.formats import xml


class SetCpus(NamedTuple):
    before: int
    after: int

    def reverse(self) -> "SetCpus":
        return SetCpus(self.after, self.before)

    @property
    def grows(self) -> bool:
        return self.after > self.before


class Module(NamedTuple):
    """A memory module that is plugged in if the step `grows`, and unplugged otherwise."""

    xml: str
    slot: str
    grows: bool

    def reverse(self) -> "Module":
        return self._replace(grows=not self.grows)


Step = SetCpus | Module


def whole_size(resources: Mapping[str, float], present: Mapping[str, int]) -> dict[str, int]:
    """The vCPUs and the MiB that a resize asks for. What it leaves out stays as it is."""
    size = {name: resources.get(name, amount) for name, amount in present.items()}
    for name, amount in size.items():
        if amount < 1 or amount != int(amount):
            raise InputError(f"a domain's {name} must be a whole number from 1, not {amount:.15g}")
    return {name: int(amount) for name, amount in size.items()}


def resized(definition: Definition, size: Mapping[str, int]) -> str:
    """The definition's XML at another size. Raises `InputError` where that would take a guess."""
    domain = definition.tree()
    if size["cpu"] != definition.resources["cpu"]:
        _set_cpus(domain, size["cpu"])
    if size["memory"] != definition.resources["memory"]:
        _set_memory(domain, size["memory"])
    return tostring(domain, "unicode")


def live_steps(live: Definition, size: Mapping[str, int]) -> list[Step]:
    """The steps to a size. Those that shrink come first, since a guest may ignore them.

    Raises `InputError` if the running guest cannot get there.
    """
    domain, steps = live.tree(), list[Step]()
    if (cpus := size["cpu"]) != live.resources["cpu"]:
        fixed = len(domain.findall("vcpus/vcpu[@hotpluggable='no']")) or live.resources["cpu"]
        if cpus > (most := xml.integer(domain, "vcpu")):
            raise InputError(f"it was started with room for {most} vCPUs")
        if cpus < fixed:
            raise InputError(f"{fixed} of its vCPUs cannot be unplugged")
        steps.append(SetCpus(live.resources["cpu"], cpus))
    # The cells of a guest that vmplan has bound stay even, as they are booked.
    cells = len(domain.findall("numatune/memnode")) if live.pins.ours else 0
    more, rest = divmod(size["memory"] - live.resources["memory"], cells or 1)
    if rest:
        raise InputError(f"its memory must change by the same in each of its {cells} cells")
    if more > 0:
        steps += _new_modules(domain, more, cells or 1, size["memory"])
    elif more < 0:
        for cell in range(cells) if cells else [None]:
            steps += _modules_to_unplug(domain, -more, cell)
    return sorted(steps, key=lambda step: step.grows)


def has_taken(live: Definition, step: Step) -> bool:
    """Whether a step has taken effect on the running guest."""
    if isinstance(step, SetCpus):
        return live.resources["cpu"] == step.after
    return (step.slot in _used_slots(live.tree())) == step.grows


def _used_slots(domain: Element) -> set[str | None]:
    return {each.get("slot") for each in domain.iterfind("devices/memory/address[@type='dimm']")}


def _set_cpus(domain: Element, cpus: int) -> None:
    vcpu, topology = child(domain, "vcpu"), domain.find("cpu/topology")
    most, cells = xml.integer(domain, "vcpu", 1), domain.findall("cpu/numa/cell")
    numbered = len(cells) > 1 or domain.find("cputune/vcpupin") is not None
    listed = domain.find("vcpus")
    if cpus > most and numbered:
        raise InputError(f"its {most} vCPUs are pinned or in NUMA cells; use `virsh edit`")
    # A definition that has spare vCPUs keeps them, for later live resizes.
    if cpus > most or not (numbered or listed is not None or "current" in vcpu.attrib):
        most = cpus if topology is None else _set_sockets(topology, cpus)
        if cells:
            cells[0].set("cpus", f"0-{most - 1}")
    vcpu.text = str(most)
    vcpu.set("current", str(cpus))
    if listed is not None:
        fixed = min(cpus, len(listed.findall("vcpu[@hotpluggable='no']")))
        listed.clear()
        for n in range(most):
            enabled, hotpluggable = ("yes" if each else "no" for each in (n < cpus, n >= fixed))
            SubElement(listed, "vcpu", id=str(n), enabled=enabled, hotpluggable=hotpluggable)


def _set_sockets(topology: Element, cpus: int) -> int:
    """Give a topology the fewest sockets that hold `cpus` vCPUs. Returns how many they hold."""
    sockets = -(-cpus // per_socket(topology))
    topology.set("sockets", str(sockets))
    return sockets * per_socket(topology)


def per_socket(topology: Element) -> int:
    levels = "dies", "clusters", "cores", "threads"
    return math.prod(whole_number(topology.get(level, "1"), level) for level in levels)


def _set_memory(domain: Element, memory: int) -> None:
    limit = domain.find("memtune/hard_limit")
    if limit is not None and memory >= _mebibytes(limit):
        raise InputError(f"its <hard_limit> is {_mebibytes(limit)} MiB; raise it with virsh first")
    before, page = _mebibytes(child(domain, "memory")), page_size(domain)
    if memory % page:
        raise InputError(f"it has huge pages, so its memory must be a multiple of {page} MiB")
    cells = domain.findall("cpu/numa/cell")
    modules = sum(map(_mebibytes, domain.iterfind("devices/memory/target/size")))
    if (pages := (memory - modules) // page) < max(len(cells), 1):
        raise InputError(f"its memory devices have {modules} MiB; remove some with `virsh edit`")
    shares = [bytes_of(cell, cell.get("memory")) for cell in cells]
    while cells:  # Each cell keeps its share, and the first takes what rounding leaves.
        own = min(max(1, pages * shares[-1] // sum(shares)), pages - len(cells) + 1)
        cells.pop().attrib.update(memory=str(own * page), unit="MiB")
        shares.pop()
        pages -= own
    if (most := domain.find("maxMemory")) is not None and memory >= _mebibytes(most):
        _set_mebibytes(most, _mebibytes(most) + memory - before)
    for tag in ("memory", "currentMemory"):
        _set_mebibytes(child(domain, tag), memory)


def page_size(domain: Element) -> int:
    """The guest's page size in MiB. Huge pages of no stated size count as x86's usual 2 MiB."""
    if (pages := domain.find("memoryBacking/hugepages")) is None:
        return 1
    return max([2, *(bytes_of(page, page.get("size")) // MIB for page in pages)])


def _new_modules(domain: Element, more: int, cells: int, total: int) -> list[Module]:
    """A module of `more` MiB for each of the guest's first cells."""
    most = domain.find("maxMemory")
    if most is None:
        raise InputError("it was started without <maxMemory>, so it takes no memory modules")
    if total > _mebibytes(most):
        raise InputError(f"it was started with room for {_mebibytes(most)} MiB")
    used = _used_slots(domain)
    free = [slot for slot in map(str, range(int(most.get("slots", 0)))) if slot not in used]
    if len(free) < cells:
        raise InputError("it has no free slot for a memory module")
    # With its slot named, a call that is sent twice cannot plug in two modules.
    return [
        Module(
            f"<memory model='dimm'><target><size unit='MiB'>{more}</size><node>{cell}</node>"
            f"</target><address type='dimm' slot='{slot}'/></memory>",
            slot,
            grows=True,
        )
        for cell, slot in enumerate(free[:cells])
    ]


def _modules_to_unplug(domain: Element, less: int, cell: int | None) -> list[Module]:
    """Modules of exactly `less` MiB in all, from one cell or any. Later modules are preferred."""
    sets: dict[int, list[Module]] = {0: []}  # By their total size.
    for module in reversed(domain.findall("devices/memory[@model='dimm']")):
        if cell not in (None, xml.integer(module, "target/node", 0)):
            continue
        size = _mebibytes(child(child(module, "target"), "size"))
        slot = attribute(module, "address", "slot")
        step = Module(tostring(module, "unicode"), slot, grows=False)
        sets = {n + size: [*steps, step] for n, steps in sets.items() if n + size <= less} | sets
    if less not in sets:
        where = "" if cell is None else f" from its cell {cell}"
        raise InputError(f"it has no memory modules of {less} MiB in all to unplug{where}")
    return sets[less]


def _mebibytes(element: Element) -> int:
    return bytes_of(element, element.text) // MIB


def _set_mebibytes(element: Element, amount: int) -> None:
    element.text = str(amount)
    element.set("unit", "MiB")
