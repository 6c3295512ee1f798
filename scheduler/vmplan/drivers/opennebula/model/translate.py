"""Converts oned's hosts and VM sizes to vmplan's model.

Host, VM and cluster IDs are oned's numbers as text. `cpu` is in cores and `memory` in MiB.
"""

import functools
from collections.abc import Callable, Iterable

from vmplan import values
from vmplan.cluster.host import Host
from vmplan.drivers.opennebula.model.records import OneHost, OneVM


def host_of(host: OneHost, known: Iterable[OneVM] = ()) -> Host:
    """All usage that oned reports becomes `occupied`, except that of the `known` VMs."""
    known = list(known)
    free_cpu = host.max_cpu - host.cpu_usage + sum(vm.cpu for vm in known)
    # Round free memory down, so that a VM fits here exactly when it fits for oned.
    free_memory = (host.max_mem - host.mem_usage) // 1024 + sum(vm.memory for vm in known)
    cpu, memory = bounded(host.max_cpu), bounded(host.max_mem // 1024)
    return Host(
        str(host.id),
        {"cpu": cpu / 100, "memory": memory},
        cluster=str(host.cluster_id),
        occupied={"cpu": bounded(cpu - free_cpu) / 100, "memory": bounded(memory - free_memory)},
    )


def host_names(hosts: Iterable[int]) -> Callable[[tuple[int, ...]], tuple[str, ...] | None]:
    """A cached converter from oned's candidates to `VM.hosts`, where None means all of `hosts`."""
    names = {host: str(host) for host in hosts}

    @functools.cache
    def convert(candidates: tuple[int, ...]) -> tuple[str, ...] | None:
        allowed = tuple(filter(None, map(names.get, candidates)))
        return None if len(allowed) == len(names) else allowed

    return convert


def bounded(amount: int) -> int:
    """Clamp one of oned's totals, which may be negative or fill 64 bits, to vmplan's range."""
    return min(max(amount, 0), values.MAX_NUMBER)


def resources_of(vm: OneVM) -> dict[str, float]:
    return {"cpu": vm.cpu / 100, "memory": vm.memory}
