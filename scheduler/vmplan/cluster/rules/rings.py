"""VMs that must be beside each other in a ring. None may run alone, so they start as one."""

from collections.abc import Callable, Iterable, Sequence

import attrs

from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import total
from vmplan.cluster.rules.affinity_index import NOWHERE
from vmplan.cluster.rules.rule import Context
from vmplan.cluster.rules.terms import BESIDE


def ring_of(context: Context, vm: str) -> set[str]:
    """The VMs on a cycle of hard `beside` rules with a VM, itself included. Empty if none."""
    followers = _reached(vm, lambda other: context.affinity.members((BESIDE[True], other)))
    if vm not in followers:
        return set()
    return _reached(vm, lambda other: followers.intersection(context.vms[other].vm.beside))


def unplaced_ring(context: Context, record: VMRecord) -> list[VMRecord]:
    """A VM's ring if none of it has a host, the most urgent request first. Otherwise empty."""
    routes = context.affinity.routes
    if all(routes.get(leader, NOWHERE).planned for leader in record.vm.beside):
        return []
    names = ring_of(context, record.vm.id)
    if any(routes[vm].planned for vm in names):
        return []
    return sorted((context.vms[vm] for vm in names), key=lambda r: (-r.vm.priority, r.order))


def as_one_vm(ring: Sequence[VMRecord]) -> VMRecord:
    """The first VM of a ring, with the size of them all. It holds their reservation."""
    first = ring[0]
    if len(ring) > 1 and first.vm.cells:  # The others need not share its cells.
        first = first._replace(vm=attrs.evolve(first.vm, cells=None))
    return first._replace(shape=total(member.shape for member in ring))


def as_reserving(context: Context, record: VMRecord) -> VMRecord:
    """A waiting VM with the size that its reservation holds."""
    ring = unplaced_ring(context, record) if record.vm.beside else []
    return as_one_vm(ring) if ring and ring[0].vm.id == record.vm.id else record


def _reached(start: str, step: Callable[[str], Iterable[str]]) -> set[str]:
    found, ahead = set[str](), [start]
    while ahead:
        new = [other for other in step(ahead.pop()) if other not in found]
        ahead += new
        found.update(new)
    return found
