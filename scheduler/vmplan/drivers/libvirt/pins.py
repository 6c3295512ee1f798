"""Reads from a domain's XML which of its host's CPUs and NUMA nodes it may use."""

import re
from collections.abc import Iterable
from xml.etree.ElementTree import Element

import attrs

from vmplan import values
from vmplan.errors import InputError

MARK = "{urn:vmplan:cells}binding"
"""The element in <metadata> which says that vmplan wrote the domain's pins."""
MAX_NUMBER = 16383
"""libvirt's highest number for a CPU or a node."""

_RANGE = re.compile(r"\s*(?:\^(\d{1,5})|(\d{1,5})(?:\s*-\s*(\d{1,5}))?)\s*", re.ASCII)


@attrs.frozen(kw_only=True)
class Pins:
    cpus: frozenset[int] = frozenset()
    """The host's CPUs on which its vCPUs may run. Empty if one of them may run on any."""
    nodes: frozenset[int] = frozenset()
    """The host's nodes from which its memory comes. Empty if it may come from any."""
    ours: bool = False
    """vmplan wrote the pins."""
    plain: bool = False
    """It has one set of CPUs and strict memory, and no finer pins that rebinding would lose."""


def pins_of(domain: Element) -> Pins:
    """A domain's pins. Unreadable ones count as none, since libvirt refuses them and says why."""
    ours = domain.find(f"metadata/{MARK}") is not None
    try:
        cpus, nodes = _cpus(domain), _nodes(domain)
    except InputError:
        return Pins(ours=ours)
    finer = "cputune/vcpupin", "cputune/emulatorpin", "cputune/iothreadpin", "numatune/memnode"
    strict = all(
        each.get("mode", "strict") == "strict" for each in domain.iterfind("numatune/memory")
    )
    plain = bool(cpus and nodes) and strict and all(domain.find(path) is None for path in finer)
    return Pins(cpus=cpus, nodes=nodes, ours=ours, plain=plain)


def read_set(text: str) -> frozenset[int]:
    """The numbers of a set in libvirt's notation, such as "0-7,^3,16"."""
    numbers: set[int] = set()
    for part in text.split(","):
        if not (found := _RANGE.fullmatch(part)):
            raise InputError(f'{values.shown(text)} is not a set of numbers such as "0-7,^3,16"')
        excluded, first, last = found.groups()
        if excluded:
            numbers.discard(int(excluded))
        elif int(first) <= int(last or first) <= MAX_NUMBER:
            numbers.update(range(int(first), int(last or first) + 1))
        else:
            raise InputError(f"{values.shown(part)} is not a range within 0-{MAX_NUMBER}")
    return frozenset(numbers)


def write_set(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def enabled_vcpus(domain: Element) -> frozenset[int]:
    if listed := domain.findall("vcpus/vcpu[@enabled='yes']"):
        return read_set(",".join(each.get("id", "") for each in listed))
    vcpu = domain.find("vcpu")
    count = "1" if vcpu is None else vcpu.get("current") or vcpu.text or "1"
    return read_set(f"0-{count}") - read_set(count)


def _cpus(domain: Element) -> frozenset[int]:
    vcpu = domain.find("vcpu[@cpuset]")
    default = "" if vcpu is None or vcpu.get("placement") == "auto" else vcpu.get("cpuset")
    own = {pin.get("vcpu"): pin.get("cpuset") for pin in domain.iterfind("cputune/vcpupin")}
    if not (default or own):
        return frozenset()
    return _union({own.get(str(number), default) for number in enabled_vcpus(domain)})


def _nodes(domain: Element) -> frozenset[int]:
    memory = domain.find("numatune/memory")
    default = "" if memory is None or memory.get("placement") == "auto" else memory.get("nodeset")
    own = {each.get("cellid"): each.get("nodeset") for each in domain.iterfind("numatune/memnode")}
    guest_cells = len(domain.findall("cpu/numa/cell")) or 1
    return _union({own.get(str(cell), default) for cell in range(guest_cells)})


def _union(sets: set[str | None]) -> frozenset[int]:
    """The union of some sets. A missing set means any number, and makes the result empty."""
    if not all(sets):
        return frozenset()
    return frozenset().union(*(read_set(text) for text in sets if text))
