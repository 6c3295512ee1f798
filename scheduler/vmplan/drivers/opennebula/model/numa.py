"""NUMA nodes: free cores, threads, memory and huge pages, and what is left once a VM is pinned.

A plan cannot name a node: oned chooses one when it deploys. This module repeats oned's choice, to
predict what is left for the next VM. Memory and page sizes are in KiB.
"""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple
from xml.etree.ElementTree import Element

from vmplan.drivers.opennebula.model.fields import lenient_int, read_count
from vmplan.errors import InputError
from vmplan.formats import xml

MAX_NODES = 256

_RESERVED = "-2"


class Core(NamedTuple):
    threads: int
    """Hardware threads that are not reserved."""
    free: int
    """How many more virtual CPUs fit. VMS_THREAD lets one thread take several."""
    idle: bool


class Node(NamedTuple):
    id: int
    cores: tuple[Core, ...]
    threads_per_core: int
    memory: int
    pages: tuple[tuple[int, int], ...]
    """Pairs of a huge page size and the number of free pages."""
    nearest: tuple[int, ...]

    def holds(self, memory: int, page: int) -> bool:
        return self.memory >= memory and (not page or self.free(page) >= max(memory // page, 1))

    def free(self, page: int) -> int:
        return dict(self.pages).get(page, 0)

    def minus(self, memory: int, page: int) -> "Node":
        pages = tuple((size, n - memory // page if size == page else n) for size, n in self.pages)
        return self._replace(memory=self.memory - memory, pages=pages)


Nodes = tuple[Node, ...]


class Topology(NamedTuple):
    policy: str
    affinity: int
    page: int
    threads: int
    nodes: tuple[tuple[int, int], ...]
    """The CPUs and memory of each virtual node."""


def read_nodes(share: Element) -> Nodes:
    vms_per_thread = lenient_int(share, "VMS_THREAD", 1)
    nodes = [_node(node, vms_per_thread) for node in _find_nodes(share, "NUMA_NODES/NODE")]
    return tuple(sorted({node.id: node for node in nodes}.values()))


def read_topology(template: Element) -> Topology | None:
    """None for a VM that leaves its placement within the host to the hypervisor."""
    topology, nodes = template.find("TOPOLOGY"), _find_nodes(template, "NUMA_NODE")
    if topology is None or not nodes:
        return None
    sizes = tuple((read_count(node, "TOTAL_CPUS"), read_count(node, "MEMORY")) for node in nodes)
    return Topology(
        policy=xml.text(topology, "PIN_POLICY", "NONE").upper(),
        affinity=lenient_int(topology, "NODE_AFFINITY", -1),
        page=read_count(topology, "HUGEPAGE_SIZE") * 1024,
        threads=read_count(topology, "THREADS"),
        nodes=sizes,
    )


def allocate(nodes: Nodes, wanted: Topology | None, devices: Collection[str]) -> Nodes | None:
    """The nodes after placing a VM, or None if the VM does not fit.

    `devices` holds the IDs of the nodes to which the VM's PCI devices are attached.
    """
    if wanted is None:
        return nodes
    if wanted.affinity >= 0 or (wanted.page and wanted.policy == "NONE"):
        return _unpinned(nodes, wanted)
    for threads in _thread_counts(nodes, wanted):
        if (left := _pinned(nodes, wanted, threads, devices)) is not None:
            return left
    return None


def _unpinned(nodes: Nodes, wanted: Topology) -> Nodes | None:
    """Take all memory from one node: that of NODE_AFFINITY, or the one with most free pages."""
    memory = sum(memory for _, memory in wanted.nodes)
    fit = [n for n in nodes if wanted.affinity in (-1, n.id) and n.holds(memory, wanted.page)]
    if not fit:
        return None
    best = max(fit, key=lambda node: node.free(wanted.page))
    return tuple(node.minus(memory, wanted.page) if node is best else node for node in nodes)


def _thread_counts(nodes: Nodes, wanted: Topology) -> list[int]:
    """Threads per core to try, largest first: powers of two that divide each node's CPU count."""
    if wanted.policy == "CORE":
        return [1]
    threads_per_core = nodes[0].threads_per_core if nodes else 0
    return [
        count
        for count in (2**power for power in reversed(range(threads_per_core.bit_length())))
        if wanted.threads in (0, count) and all(cpus % count == 0 for cpus, _ in wanted.nodes)
    ]


def _pinned(nodes: Nodes, wanted: Topology, threads: int, devices: Collection[str]) -> Nodes | None:
    left = {node.id: node for node in nodes}
    dedicated = wanted.policy == "CORE"
    for index, (cpus, memory) in enumerate(size for size in wanted.nodes if all(size)):
        room = {n.id: sum(_room(c, threads, dedicated) for c in n.cores) for n in left.values()}
        # Prefer the node that has this virtual node's devices, and then the emptiest.
        order = sorted(
            (node for node in left if room[node] >= cpus),
            key=lambda node: (node == index and str(node) in devices, room[node], node),
            reverse=True,
        )
        pairs = (
            (node, near)
            for hop in range(len(left))
            for node in order
            for near in left[node].nearest[hop : hop + 1]
            if near in left and left[near].holds(memory, wanted.page)
        )
        if (pair := next(pairs, None)) is None:
            return None
        node, near = pair
        left[node] = left[node]._replace(cores=_take(left[node].cores, cpus, threads, dedicated))
        left[near] = left[near].minus(memory, wanted.page)
    return tuple(left.values())


def _room(core: Core, threads: int, dedicated: bool) -> int:
    return int(core.idle and core.threads > 0) if dedicated else core.free - core.free % threads


def _take(cores: tuple[Core, ...], cpus: int, threads: int, dedicated: bool) -> tuple[Core, ...]:
    after = []
    for core in cores:
        if taken := min(cpus, _room(core, threads, dedicated)):
            core = Core(core.threads, 0 if dedicated else core.free - taken, idle=False)
        after.append(core)
        cpus -= taken
    return tuple(after)


def _node(element: Element, vms_per_thread: int) -> Node:
    node_id = xml.integer(element, "NODE_ID")
    cores = sorted(element.findall("CORE"), key=lambda core: lenient_int(core, "ID"))
    nearest = xml.text(element, "MEMORY/DISTANCE").split()
    return Node(
        id=node_id,
        cores=tuple(_core(core, vms_per_thread) for core in cores),
        threads_per_core=len({thread for thread, _ in _holders(cores[0])}) if cores else 0,
        memory=lenient_int(element, "MEMORY/TOTAL") - lenient_int(element, "MEMORY/USAGE"),
        pages=tuple(
            (size, lenient_int(page, "PAGES") - lenient_int(page, "USAGE"))
            for page in element.findall("HUGEPAGE")
            if (size := read_count(page, "SIZE"))
        ),
        nearest=tuple(int(n) for n in nearest if n.isdecimal() and len(n) < 4) or (node_id,),
    )


def _core(element: Element, vms_per_thread: int) -> Core:
    holders = _holders(element)
    kinds = Counter(vm if vm.startswith("-") else "vm" for _, vm in holders)
    threads = len({thread for thread, _ in holders}) - kinds[_RESERVED]
    if xml.text(element, "DEDICATED").upper() == "YES":
        return Core(threads, 0, idle=False)
    return Core(threads, max(threads * vms_per_thread - kinds["vm"], 0), idle=not kinds["vm"])


def _holders(core: Element) -> list[tuple[str, str]]:
    """CPUS lists `thread:vm`, once for each VM on a thread; -1 is free and -2 reserved."""
    entries = (entry.partition(":") for entry in xml.text(core, "CPUS").split(",") if entry)
    return [(thread.strip(), vm.strip() or "-1") for thread, _, vm in entries]


def _find_nodes(element: Element, path: str) -> list[Element]:
    nodes = element.findall(path)
    if len(nodes) > MAX_NODES:
        raise InputError(f"it has {len(nodes):,} NUMA nodes; the limit is {MAX_NODES}")
    return nodes
