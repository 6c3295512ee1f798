"""Which affinity terms apply to each VM. Keeps the affinity index current as VMs come and go.

A VM has the terms that its own rules declare, and a `MATCHED` term for each pattern of another VM
that matches its ID.
"""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence

from vmplan.cluster.group import Group, group_settings
from vmplan.cluster.rules.affinity_index import GROUP, AffinityIndex, Route, Term
from vmplan.cluster.rules.globs import escape
from vmplan.cluster.rules.patterns import Patterns, matched, refuse_cycles
from vmplan.cluster.vm import VM
from vmplan.errors import Conflict

MATCHED = "matched by"
CONFLICTS = {True: "conflicts with", False: "would rather avoid"}
"""This and `BESIDE` are indexed by whether the rule is hard."""
BESIDE = {True: "is beside", False: "would rather be beside"}
REPLACES = "replaces"


class TermMatcher:
    def __init__(self, known: Iterable[str], route: Callable[[str], Route]) -> None:
        """`known` holds the IDs of the known VMs, and is kept current by the caller."""
        self.affinity = AffinityIndex()
        self._known = known
        self._route = route
        self._patterns = Patterns()
        self._names: list[str] = []
        """The known IDs in order, kept only while there are patterns."""
        self._replacers: dict[str, VM] = {}
        self._groups: dict[str, Group] = {}

    def check(self, vms: Sequence[VM]) -> None:
        """Refuse new or changed VMs whose rules contradict those of known VMs, or each other."""
        ids = {vm.id for vm in vms}
        if any(vm.replaces for vm in vms):
            refuse_cycles(vms, {k: vm for k, vm in self._replacers.items() if k not in ids})
        seen: dict[str, Group] = {}
        for vm in vms:
            for group in vm.groups:
                if group.name not in seen:
                    stays = not ids.issuperset(self.affinity.members((GROUP, group.name)))
                    seen[group.name] = self._groups[group.name] if stays else group
                if group_settings(first := seen[group.name]) != group_settings(group):
                    raise Conflict(
                        f"VM {vm.id}: it says that {_describe(group)}, "
                        f"but other members say that {_describe(first)}"
                    )

    def enter(self, vm: VM) -> None:
        """Index the terms of a new VM, and the VMs that its patterns match."""
        affinity = self.affinity
        if self._patterns:
            bisect.insort(self._names, vm.id)
            for pattern in self._patterns.matching(vm.id):
                affinity.add(vm.id, (MATCHED, pattern), self._route(vm.id))
        if not declares_terms(vm):
            return
        for term in _declared(vm):
            affinity.add(vm.id, term, self._route(vm.id))
        for pattern in _patterns(vm):
            if not self._patterns:
                self._names = sorted(self._known)
            if self._patterns.add(pattern):
                for other in matched(pattern, self._names):
                    affinity.add(other, (MATCHED, pattern), self._route(other))
        if vm.replaces:
            self._replacers[vm.id] = vm
        self._groups.update((group.name, group) for group in vm.groups)

    def leave(self, vm: VM) -> None:
        affinity = self.affinity
        if self._patterns:
            del self._names[bisect.bisect_left(self._names, vm.id)]
        if vm.id not in affinity.terms:
            return
        for term in affinity.terms[vm.id]:
            affinity.remove(vm.id, term)
        for pattern in _patterns(vm):
            if self._patterns.remove(pattern):
                for other in list(affinity.members((MATCHED, pattern))):
                    affinity.remove(other, (MATCHED, pattern))
        self._replacers.pop(vm.id, None)
        for group in vm.groups:
            if not affinity.members((GROUP, group.name)):
                del self._groups[group.name]


def declares_terms(vm: VM) -> bool:
    """Whether a VM has an affinity rule of its own. Other VMs' patterns may match it anyway."""
    return bool(vm.groups or vm.conflicts or vm.beside or vm.replaces)


def bound_to(vm: VM, affinity: AffinityIndex) -> Iterator[str]:
    """The VMs that may come to break a rule when `vm` arrives, moves or fails to move."""
    yield from vm.beside
    for kind in BESIDE.values():
        yield from affinity.members((kind, vm.id))
    for pattern in vm.replaces:
        yield from affinity.members((MATCHED, pattern))
    for group in vm.groups:
        if group.keep == "together":
            yield from affinity.members((GROUP, group.name))


def ties(vm: VM, affinity: AffinityIndex) -> Iterator[tuple[str, str | None]]:
    """The VMs that hard rules keep with `vm`, each with the label they share (None: the host)."""
    yield from ((other, None) for other in affinity.members((BESIDE[True], vm.id)))
    if "beside" not in vm.soft:
        yield from ((leader, None) for leader in vm.beside if leader in affinity.terms)
    for group in vm.groups:
        if group.keep == "together" and group.hard:
            mates = affinity.members((GROUP, group.name))
            yield from ((mate, group.by) for mate in mates if mate != vm.id)


def _declared(vm: VM) -> Iterator[Term]:
    yield from ((CONFLICTS["conflicts" not in vm.soft], pattern) for pattern in vm.conflicts)
    yield from ((BESIDE["beside" not in vm.soft], leader) for leader in vm.beside)
    yield from ((REPLACES, pattern) for pattern in vm.replaces)
    for group in vm.groups:
        yield GROUP, group.name
        if group.domain is not None:
            yield GROUP, group.name, group.domain


def _patterns(vm: VM) -> list[str]:
    # The VMs that `beside` names become patterns too, so that the index tracks where they are.
    return [*vm.conflicts, *vm.replaces, *map(escape, vm.beside)]


def _describe(group: Group) -> str:
    return str(group) if group.hard else f"{group} (soft)"
