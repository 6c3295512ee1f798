"""A host's cells: its NUMA nodes as libvirt reports them, or as its settings divide them.

vmplan numbers a host's cells from 0. Those are not the nodes' IDs, which may have gaps, and which
include nodes that can hold no VM, since they lack CPUs or memory.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs

from vmplan import values
from vmplan.cluster.hardware import MAX_CELLS
from vmplan.cluster.resources import SCALE, plain
from vmplan.drivers.libvirt.definitions import bytes_of
from vmplan.drivers.libvirt.pins import Pins, read_set
from vmplan.errors import InputError, at
from vmplan.formats import xml

MAX_CAPABILITIES = 2**24


class HostNode(NamedTuple):
    id: int
    cpus: frozenset[int]
    memory: int


@attrs.frozen(kw_only=True)
class CellSettings:
    """One entry of a host's `cells`."""

    node: int
    """The ID of the NUMA node that has the cell's CPUs and memory."""
    cpus: str | None = None
    """Some of the node's CPUs, in libvirt's notation, such as `"0-7,^3"`. By default, all."""
    resources: dict[str, float] = attrs.Factory(dict)
    """These add to, or override, its share of the host's `cpu` and `memory`."""

    def __attrs_post_init__(self) -> None:
        values.integer(self.node, "node", least=0)
        with at("cpus"):
            if self.cpus is not None and not read_set(self.cpus):
                raise InputError("it names no CPU")


@attrs.frozen
class Cell:
    node: int
    cpus: frozenset[int]
    """Empty if the settings name a node or CPUs that the host lacks. It then holds nothing."""
    shares: Mapping[str, float]
    """Its fraction of the host's `cpu` and `memory`."""

    def amounts(self, resources: Mapping[str, float]) -> dict[str, float]:
        """The cell's share of `resources`, rounded down so that cells never exceed their host."""
        return {
            name: plain(math.floor(round(resources[name] * share * SCALE, 3)))
            for name, share in self.shares.items()
        }


def read_nodes(capabilities: str) -> tuple[HostNode, ...]:
    """A host's NUMA nodes, from its capabilities XML."""
    root, nodes = xml.document(capabilities, "capabilities", limit=MAX_CAPABILITIES), []
    for cell in root.iterfind("host/topology/cells/cell"):
        [number, *_] = read_set(cell.get("id", ""))
        ids = [cpu.get("id", "") for cpu in cell.iterfind("cpus/cpu")]
        memory = sum(bytes_of(each, each.text) for each in cell.iterfind("memory"))
        nodes.append(HostNode(number, read_set(",".join(ids)) if ids else frozenset(), memory))
    return tuple(sorted(nodes, key=lambda node: node.id))


def check_cells(given: Sequence[CellSettings]) -> None:
    for index, cell in enumerate(given):
        for earlier, other in enumerate(given[:index]):
            apart = cell.cpus and other.cpus and not read_set(cell.cpus) & read_set(other.cpus)
            if cell.node == other.node and not apart:
                raise InputError(f"cells[{index}] shares CPUs with cells[{earlier}]")


def cells_of(nodes: Sequence[HostNode], given: Sequence[CellSettings] | None) -> tuple[Cell, ...]:
    """A host's cells. Those of one node divide its memory in proportion to their CPUs."""
    usable = {node.id: node for node in nodes if node.cpus and node.memory}
    if given is None:
        given = [CellSettings(node=number) for number in usable][:MAX_CELLS]
    places = []
    for each in given:
        cpus = usable[each.node].cpus if each.node in usable else frozenset()
        places.append((each.node, cpus if each.cpus is None else cpus & read_set(each.cpus)))
    all_cpus, all_memory = sum(len(n.cpus) for n in nodes), sum(n.memory for n in nodes)
    cells = []
    for node, cpus in places:
        shares = {"cpu": 0.0, "memory": 0.0}
        if cpus:
            of_node = len(cpus) / sum(len(others) for place, others in places if place == node)
            shares["cpu"] = len(cpus) / all_cpus
            shares["memory"] = of_node * usable[node].memory / all_memory
        cells.append(Cell(node, cpus, shares))
    return tuple(cells)


def cells_used(pins: Pins, cells: Sequence[Cell]) -> tuple[int, ...]:
    """The numbers of the cells that a domain is confined to. Its memory counts before its CPUs."""
    by_cpus = tuple(n for n, cell in enumerate(cells) if cell.cpus & pins.cpus)
    if not pins.nodes:  # Pins that only keep it off some CPUs confine its memory to nothing.
        return by_cpus if len(by_cpus) == 1 else ()
    by_memory = tuple(n for n, cell in enumerate(cells) if cell.cpus and cell.node in pins.nodes)
    both = tuple(n for n in by_memory if n in by_cpus)
    return both if {cells[n].node for n in both} == pins.nodes else by_memory


def may_rebind(pins: Pins, cells: Sequence[Cell]) -> bool:
    """Whether pins say no more than `VM(cells=)` does, so that they can be written anew."""
    whole = any(pins.cpus == cell.cpus and pins.nodes == {cell.node} for cell in cells)
    return pins.ours or (pins.plain and whole)
