"""The NUMA cells that a guest sees: one for each cell of its host that it is bound to.

Without them the guest could not keep a process near its memory, and nothing would hold each host
cell to the even share that is booked on it.
"""

from xml.etree.ElementTree import Element, SubElement

from vmplan.drivers.libvirt import sizing
from vmplan.drivers.libvirt.definitions import MIB, bytes_of, child, whole_number
from vmplan.drivers.libvirt.pins import MAX_NUMBER, enabled_vcpus, read_set, write_set
from vmplan.errors import InputError
from vmplan.formats import xml


def of(domain: Element) -> list[Element]:
    """The guest's <cell> elements, in the order of their IDs."""
    cells = domain.findall("cpu/numa/cell")
    return sorted(cells, key=lambda cell: whole_number(cell.get("id", "0"), "a cell's id"))


def split(domain: Element, count: int, memory: int) -> None:
    """Give a guest of `memory` MiB `count` even cells, unless it has several of its own."""
    own, vcpus = of(domain), len(enabled_vcpus(domain))
    if vcpus < count:
        raise InputError(f"it asks for {count} cells, but has only {vcpus} vCPUs")
    if len(own) > 1:
        _check_even(domain, own, count)
        return
    for index, target in enumerate(domain.iterfind("devices/memory/target")):
        child(target, "node").text = str(index % count)
    for pages in domain.iterfind("memoryBacking/hugepages"):
        if (page := pages.find("page[@nodeset]")) is not None:  # That of its only cell.
            del page.attrib["nodeset"]
            pages[:] = [page]
    page_size, plugged = sizing.page_size(domain), _plugged(domain, count)
    each, extra = divmod(memory // page_size, count)
    page_counts = [each + 1] * extra + [each] * (count - extra)
    shares = [page_counts[n] * page_size - plugged[n] for n in range(count)]
    shares[0] += memory % page_size
    if min(shares) < 1:
        raise InputError(f"its memory cannot be split evenly over {count} cells")
    numa, most = child(child(domain, "cpu"), "numa"), xml.integer(domain, "vcpu")
    if most > MAX_NUMBER:
        raise InputError(f"it has {most:,} vCPUs; the limit is {MAX_NUMBER:,}")
    numa.clear()
    # Round-robin and not in halves, so that the cells stay even as spare vCPUs are plugged in.
    stride = _stride(domain, vcpus, count)
    for index, share in enumerate(shares):
        cpus = write_set(number for number in range(most) if number // stride % count == index)
        given = {"id": str(index), "cpus": cpus, "memory": str(share), "unit": "MiB"}
        SubElement(numa, "cell", (own[0].attrib if own else {}) | given)


def join(domain: Element, *, keep_one: bool) -> None:
    """Undo `split`."""
    if not (cells := of(domain)):
        return
    cpu, numa = child(domain, "cpu"), child(child(domain, "cpu"), "numa")
    total = sum(bytes_of(cell, cell.get("memory")) for cell in cells)
    cpus = write_set(range(xml.integer(domain, "vcpu", 1)))
    cells[0].attrib.update(cpus=cpus, memory=str(total // 1024), unit="KiB")
    numa[:] = cells[:1]
    for node in domain.iterfind("devices/memory/target/node"):
        node.text = "0"
    if not keep_one and domain.find("maxMemory") is None:  # Memory modules need a cell.
        cpu.remove(numa)
        if not len(cpu) and not cpu.attrib:
            domain.remove(cpu)


def _check_even(domain: Element, cells: list[Element], count: int) -> None:
    if len(cells) != count:
        raise InputError(f"it asks for {count} cells, but its <numa> has {len(cells)}")
    enabled, plugged = enabled_vcpus(domain), _plugged(domain, count)
    vcpus = [len(enabled & read_set(each)) if (each := c.get("cpus")) else 0 for c in cells]
    sizes = [bytes_of(c, c.get("memory")) // MIB + plugged[n] for n, c in enumerate(cells)]
    # Cores and pages cannot be divided.
    uneven_cpus = not min(vcpus) or max(vcpus) - min(vcpus) > _socket_and_core(domain)[-1]
    if uneven_cpus or max(sizes) - min(sizes) > count * sizing.page_size(domain):
        raise InputError("the cells in its <numa> differ in size; even them, or leave <numa> out")


def _plugged(domain: Element, count: int) -> list[int]:
    """The MiB of each cell's memory modules."""
    amounts = [0] * count
    for target in domain.iterfind("devices/memory/target"):
        size = child(target, "size")
        amounts[xml.integer(target, "node", 0) % count] += bytes_of(size, size.text) // MIB
    return amounts


def _stride(domain: Element, vcpus: int, count: int) -> int:
    """How many consecutive vCPUs go to one cell: a socket's, a core's, or else one."""
    socket, core = _socket_and_core(domain)
    if vcpus % (socket * count) == 0:
        return socket
    return core if vcpus >= core * count else 1


def _socket_and_core(domain: Element) -> tuple[int, int]:
    """The vCPUs of a socket and of a core, which are best kept in one cell."""
    if (topology := domain.find("cpu/topology")) is None:
        return 1, 1
    threads = whole_number(topology.get("threads", "1"), "threads")
    return max(sizing.per_socket(topology), 1), max(threads, 1)
