"""NUMA nodes: free cores, threads, memory and huge pages, and what is left once a VM is pinned.

A plan cannot name a node. oned chooses one when it deploys, so this makes the choices that oned
makes, to know what the next VM will find. Memory and page sizes are in KiB.
"""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple
from xml.etree.ElementTree import Element

from vmplan import values
from vmplan.drivers.opennebula.model.fields import typed
from vmplan.errors import InputError
from vmplan.formats import xml

MAX_NODES = 256

_RESERVED = "-2"


class Core(NamedTuple):
    threads: int
    """Those that are not reserved."""
    free: int
    """How many more virtual CPUs it takes. VMS_THREAD lets a thread take several."""
    idle: bool


class Node(NamedTuple):
    id: int
    cores: tuple[Core, ...]
    width: int
    """Threads a core."""
    memory: int
    pages: tuple[tuple[int, int], ...]
    """Each size, and how many are free."""
    nearest: tuple[int, ...]

    def holds(self, memory: int, page: int) -> bool:
        return self.memory >= memory and (not page or self.free(page) >= max(memory // page, 1))

    def free(self, page: int) -> int:
        return dict(self.pages).get(page, 0)

    def less(self, memory: int, page: int) -> "Node":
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
    sharing = typed(share, "VMS_THREAD", 1)
    nodes = [_node(node, sharing) for node in _few(share.findall("NUMA_NODES/NODE"))]
    return tuple(sorted({node.id: node for node in nodes}.values()))


def read_topology(template: Element) -> Topology | None:
    """None for a VM that leaves its placement within the host to the hypervisor."""
    topology, nodes = template.find("TOPOLOGY"), _few(template.findall("NUMA_NODE"))
    if topology is None or not nodes:
        return None
    sizes = tuple((_count(node, "TOTAL_CPUS"), _count(node, "MEMORY")) for node in nodes)
    return Topology(
        policy=xml.text(topology, "PIN_POLICY", "NONE").upper(),
        affinity=typed(topology, "NODE_AFFINITY", -1),
        page=_count(topology, "HUGEPAGE_SIZE") * 1024,
        threads=_count(topology, "THREADS"),
        nodes=sizes,
    )


def allocate(nodes: Nodes, wish: Topology | None, devices: Collection[str]) -> Nodes | None:
    """The nodes as a VM leaves them, or None if it does not fit. Its `devices` are on some."""
    if wish is None:
        return nodes
    if wish.affinity >= 0 or (wish.page and wish.policy == "NONE"):
        return _unpinned(nodes, wish)
    for threads in _thread_counts(nodes, wish):
        if (left := _pinned(nodes, wish, threads, devices)) is not None:
            return left
    return None


def _unpinned(nodes: Nodes, wish: Topology) -> Nodes | None:
    """All its memory comes from one node: the one it names, or the one richest in pages."""
    memory = sum(memory for _, memory in wish.nodes)
    able = [n for n in nodes if wish.affinity in (-1, n.id) and n.holds(memory, wish.page)]
    if not able:
        return None
    best = max(able, key=lambda node: node.free(wish.page))
    return tuple(node.less(memory, wish.page) if node is best else node for node in nodes)


def _thread_counts(nodes: Nodes, wish: Topology) -> list[int]:
    """How many of its CPUs may share a core: powers of two that divide every node, most first."""
    if wish.policy == "CORE":
        return [1]
    width = nodes[0].width if nodes else 0
    return [
        count
        for count in (2**power for power in reversed(range(width.bit_length())))
        if wish.threads in (0, count) and all(cpus % count == 0 for cpus, _ in wish.nodes)
    ]


def _pinned(nodes: Nodes, wish: Topology, threads: int, devices: Collection[str]) -> Nodes | None:
    left = {node.id: node for node in nodes}
    whole = wish.policy == "CORE"
    for index, (cpus, memory) in enumerate(size for size in wish.nodes if all(size)):
        room = {n.id: sum(_room(c, threads, whole) for c in n.cores) for n in left.values()}
        # The emptiest node is best, after the one that this virtual node's devices are on.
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
            if near in left and left[near].holds(memory, wish.page)
        )
        if (pair := next(pairs, None)) is None:
            return None
        node, near = pair
        left[node] = left[node]._replace(cores=_take(left[node].cores, cpus, threads, whole))
        left[near] = left[near].less(memory, wish.page)
    return tuple(left.values())


def _room(core: Core, threads: int, whole: bool) -> int:
    return int(core.idle and core.threads > 0) if whole else core.free - core.free % threads


def _take(cores: tuple[Core, ...], cpus: int, threads: int, whole: bool) -> tuple[Core, ...]:
    after = []
    for core in cores:
        if taken := min(cpus, _room(core, threads, whole)):
            core = Core(core.threads, 0 if whole else core.free - taken, idle=False)
        after.append(core)
        cpus -= taken
    return tuple(after)


def _node(element: Element, sharing: int) -> Node:
    node_id = xml.integer(element, "NODE_ID")
    cores = sorted(element.findall("CORE"), key=lambda core: typed(core, "ID"))
    nearest = xml.text(element, "MEMORY/DISTANCE").split()
    return Node(
        id=node_id,
        cores=tuple(_core(core, sharing) for core in cores),
        width=len({thread for thread, _ in _holders(cores[0])}) if cores else 0,
        memory=typed(element, "MEMORY/TOTAL") - typed(element, "MEMORY/USAGE"),
        pages=tuple(
            (size, typed(page, "PAGES") - typed(page, "USAGE"))
            for page in element.findall("HUGEPAGE")
            if (size := _count(page, "SIZE"))
        ),
        nearest=tuple(int(n) for n in nearest if n.isdecimal() and len(n) < 4) or (node_id,),
    )


def _core(element: Element, sharing: int) -> Core:
    holders = _holders(element)
    kinds = Counter(vm if vm.startswith("-") else "vm" for _, vm in holders)
    threads = len({thread for thread, _ in holders}) - kinds[_RESERVED]
    if xml.text(element, "DEDICATED").upper() == "YES":
        return Core(threads, 0, idle=False)
    return Core(threads, max(threads * sharing - kinds["vm"], 0), idle=not kinds["vm"])


def _holders(core: Element) -> list[tuple[str, str]]:
    """CPUS lists `thread:vm`, once for each VM on a thread; -1 is free and -2 reserved."""
    entries = (entry.partition(":") for entry in xml.text(core, "CPUS").split(",") if entry)
    return [(thread.strip(), vm.strip() or "-1") for thread, _, vm in entries]


def _count(element: Element, path: str) -> int:
    return values.integer(typed(element, path), f"{element.tag} {path}", least=0)


def _few(nodes: list[Element]) -> list[Element]:
    if len(nodes) > MAX_NODES:
        raise InputError(f"it has {len(nodes):,} NUMA nodes; the limit is {MAX_NODES}")
    return nodes
