"""The rules that keep VMs apart. They hold at every instant: a migrating VM is on both hosts.

The degree of a soft one counts each VM only where its open actions leave it.
"""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from vmplan.cluster.columns import Floats
from vmplan.cluster.group import Group
from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.affinity import member_in_the_way, unlabelled, unlabelled_degree
from vmplan.cluster.rules.affinity_index import GROUP, Layer, Term
from vmplan.cluster.rules.rule import Blame, Check, Context, EasedBy, Moment, Rivalry, Rule
from vmplan.cluster.rules.terms import CONFLICTS, MATCHED, REPLACES


class _PatternRule(Rule):
    """Keeps a VM off the hosts of other VMs that have certain terms."""

    eased_by = EasedBy.DEPARTURE
    only_with: ClassVar[tuple[str, ...]] = ()
    blame_prefix: str

    def applies(self, context: Context, record: VMRecord) -> bool:
        return context.affinity.has_pairwise_terms(record.vm.id)

    def _avoid(
        self, context: Context, vm: str, terms: list[Term], layer: Layer, hard: bool = True
    ) -> Iterator[Check]:
        affinity, hosts = context.affinity, context.hosts
        terms = [term for term in terms if affinity.has_others(term, Layer.PLANNED, vm)]

        def rivals(layer: Layer) -> Floats:
            return np.asarray(sum(affinity.count_others(t, layer, vm, hosts) for t in terms))

        def blame(row: int) -> Blame:
            here = [hosts.ids[row]]
            rival, host = min(
                found for t in terms for found in affinity.others_on(t, layer, vm, here)
            )
            return Blame(f"{self.blame_prefix} {rival} on {host}", rival)

        if terms:
            degree = None if hard else rivals(Layer.FINAL)
            rivalry = Rivalry(rivals(layer), 1, terms)
            allows = np.equal(rivalry.counts, 0)
            yield self.check(allows, blame, hard=hard, degree=degree, rivalry=rivalry)


class Conflicts(_PatternRule):
    """It binds both sides: the VM that names a pattern, and the VMs that the pattern matches."""

    kind = "conflicts"
    blame_prefix = "it conflicts with"

    def checks(self, context: Context, record: VMRecord, moment: Moment) -> Iterator[Check]:
        vm, matching = record.vm, _patterns_matching(context, record)
        for hard, kind in CONFLICTS.items():
            terms: list[Term] = [(kind, pattern) for pattern in matching]
            if hard == self.is_hard(record):
                terms += [(MATCHED, pattern) for pattern in vm.conflicts]
            if terms:
                yield from self._avoid(context, vm.id, terms, moment.value, hard)


class Replaced(_PatternRule):
    kind = "replaced"
    blame_prefix = "it is replaced by"

    def checks(self, context: Context, record: VMRecord, moment: Moment) -> Iterator[Check]:
        if patterns := _patterns_matching(context, record):
            terms: list[Term] = [(REPLACES, pattern) for pattern in patterns]
            yield from self._avoid(context, record.vm.id, terms, moment.value)


class Replaces(_PatternRule):
    """A host that fails only this rule is taken all the same, once the replaced VMs have moved."""

    kind = "replaces"
    only_with = ("vm.replaces",)
    blame_prefix = "it replaces"
    # Where both VMs are on one host already, the replaced VM is the one to move.
    binds_residents = False

    def applies(self, context: Context, record: VMRecord) -> bool:
        return bool(record.vm.replaces)

    def checks(self, context: Context, record: VMRecord, moment: Moment) -> Iterator[Check]:
        terms: list[Term] = [(MATCHED, pattern) for pattern in record.vm.replaces]
        yield from self._avoid(context, record.vm.id, terms, moment.value)


class KeepApart(Rule):
    kind = "apart"
    only_with = ("vm.groups",)
    eased_by = EasedBy.DEPARTURE

    def applies(self, context: Context, record: VMRecord) -> bool:
        return bool(record.vm.groups)

    def checks(self, context: Context, record: VMRecord, moment: Moment) -> Iterator[Check]:
        for group in record.vm.groups:
            if group.keep == "apart":
                yield self._check(context, record.vm.id, group, moment.value)

    def _check(self, context: Context, vm: str, group: Group, layer: Layer) -> Check:
        affinity, hosts, term = context.affinity, context.hosts, (GROUP, group.name)
        same_domain = () if group.domain is None else affinity.members((*term, group.domain))

        def blame(row: int) -> Blame:
            if not hosts.labelled(group.by)[row]:
                return unlabelled(hosts, group, row)
            places = hosts.places(group.by)
            near = affinity.others_on(term, layer, vm, hosts.ids_of(places == places[row]))
            rival, host = min(found for found in near if found[0] not in same_domain)
            return member_in_the_way(hosts, group, rival, host)

        counts = _rivals_in_place(context, vm, group, layer)
        allows = np.less(counts, group.limit)
        if group.by is not None:
            allows &= hosts.labelled(group.by)
        if group.hard:
            exempt = None if group.domain is None else (*term, group.domain)
            rivalry = Rivalry(counts, group.limit, (term,), exempt, group.by)
            return self.check(allows, blame, rivalry=rivalry)
        # Each member over the limit costs one more than the last, so even numbers cost least.
        over = np.maximum(_rivals_in_place(context, vm, group, Layer.FINAL) + 1 - group.limit, 0)
        degree = over + unlabelled_degree(context, group)
        return self.check(allows, blame, hard=False, degree=degree)


def _rivals_in_place(context: Context, vm: str, group: Group, layer: Layer) -> Floats:
    """For each host, a group's other members in its place, but for those of the VM's domain."""
    affinity, hosts, term = context.affinity, context.hosts, (GROUP, group.name)
    counts = affinity.count_others(term, layer, vm, hosts, group.by)
    if group.by is not None and group.limit > 1:
        _count_migrating_once(context, counts, vm, term, layer, group.by)
    if group.domain is not None:
        counts -= affinity.count_others((*term, group.domain), layer, vm, hosts, group.by)
    return counts


def _patterns_matching(context: Context, record: VMRecord) -> list[str]:
    return [term[1] for term in context.affinity.terms[record.vm.id] if term[0] == MATCHED]


def _count_migrating_once(
    context: Context, counts: Floats, vm: str, term: Term, layer: Layer, by: str
) -> None:
    """A member that migrates within a place is on two of its hosts, but is only one member."""
    affinity, places, rows = context.affinity, context.hosts.places(by), context.hosts.rows
    for member in (affinity.migrating & affinity.members(term).keys()) - {vm}:
        visited = [places[rows[host]] for host in affinity.routes[member].layers[layer]]
        for place in set(visited):
            counts[places == place] -= visited.count(place) - 1
