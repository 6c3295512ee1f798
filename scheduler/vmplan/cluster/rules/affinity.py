"""The rules that keep VMs together.

No two migrations end at the same instant, so these rules judge by where the open actions will
leave each VM.
"""

from collections.abc import Collection, Iterator

import numpy as np

from vmplan.cluster.columns import Columns, Floats
from vmplan.cluster.group import Group
from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.affinity_index import GROUP, NOWHERE, Layer, Term
from vmplan.cluster.rules.rings import ring_of
from vmplan.cluster.rules.rule import Blame, Check, Context, EasedBy, Moment, Rule
from vmplan.cluster.rules.terms import BESIDE


class Beside(Rule):
    """A follower shares its leader's host, and a leader does not leave its followers."""

    kind = "beside"
    only_with = ()

    def applies(self, context: Context, record: VMRecord) -> bool:
        return context.affinity.has_pairwise_terms(record.vm.id)

    def checks(self, context: Context, record: VMRecord, moment: Moment) -> Iterator[Check]:
        routes = context.affinity.routes
        for leader in _leaders(context, record):
            route = routes.get(leader, NOWHERE)
            if route.planned and not route.final:
                continue  # The leader is moving together with this VM.
            where = f"is on {route.final[0]}" if route.final else "has no host"
            if leader not in context.vms:
                where += " and is not known; request it, or update this VM"
            blame = Blame(f"it must be beside {leader}, which {where}", leader)
            check = self._only(context.hosts, route.final, blame, self.is_hard(record))
            yield check if route.final else check._replace(eased_by=EasedBy.LEADER)
        if record.home is None:
            return
        if context.affinity.members(term := (BESIDE[False], record.vm.id)):
            # The breach is the follower's, so the leader is allowed anywhere, but shares the cost.
            degree = _elsewhere(context, term, record.vm.id, None)
            yield self.check(context.hosts.labelled(None), "", hard=False, degree=degree)
        if moment is Moment.STAY:
            return
        for follower in context.affinity.members((BESIDE[True], record.vm.id)):
            route = routes[follower]
            if route.final and record.home in route.present:
                blame = Blame(f"{follower}, on {route.final[0]}, must be beside it", follower)
                yield self._only(context.hosts, route.final, blame, hard=True)

    def _only(self, hosts: Columns, allowed: tuple[str, ...], blame: Blame, hard: bool) -> Check:
        return self.check(hosts.only(allowed), lambda row: blame, hard=hard)


def _leaders(context: Context, record: VMRecord) -> Collection[str]:
    """Of VMs that follow each other in a ring, any may start first. The others then follow it."""
    vm, routes = record.vm, context.affinity.routes
    if all(routes.get(leader, NOWHERE).planned for leader in vm.beside):
        return vm.beside
    if not (ring := ring_of(context, vm.id)):
        return vm.beside
    placed = sorted(other for other in ring - {vm.id} if routes[other].planned)
    return [*(leader for leader in vm.beside if leader not in ring), *placed]


class KeepTogether(Rule):
    """A member goes where most of its group is, but never leaves other members behind."""

    kind = "together"
    only_with = ("vm.groups",)

    def applies(self, context: Context, record: VMRecord) -> bool:
        return bool(record.vm.groups)

    def checks(self, context: Context, record: VMRecord, moment: Moment) -> Iterator[Check]:
        leaving = None if moment is Moment.STAY else record.home
        for group in record.vm.groups:
            if group.keep == "together":
                yield self._check(context, record.vm.id, group, leaving)

    def _check(self, context: Context, vm: str, group: Group, leaving: str | None) -> Check:
        hosts, affinity, term = context.hosts, context.affinity, (GROUP, group.name)
        allows = hosts.labelled(group.by)
        if affinity.has_others(term, Layer.FINAL, vm):
            counts = affinity.count_others(term, Layer.FINAL, vm, hosts, group.by)
            home = None if leaving is None else hosts.rows[leaving]
            if home is not None and allows[home] and counts[home]:
                allows = hosts.places(group.by) == hosts.places(group.by)[home]
            elif most := counts[allows].max(initial=0):
                allows = allows & (counts == most)

        def blame(row: int) -> Blame:
            if not hosts.labelled(group.by)[row]:
                return unlabelled(hosts, group, row)
            other, host = min(affinity.others_on(term, Layer.FINAL, vm, hosts.ids_of(allows)))
            return member_in_the_way(hosts, group, other, host)

        if group.hard:
            return self.check(allows, blame)
        degree = _elsewhere(context, term, vm, group.by) + unlabelled_degree(context, group)
        return self.check(allows, blame, hard=False, degree=degree)


def _elsewhere(context: Context, term: Term, vm: str, by: str | None) -> Floats:
    """For each host, the other members of a term that end up outside its place."""
    on_host = context.affinity.count_others(term, Layer.FINAL, vm, context.hosts)
    places = context.hosts.places(by)
    return np.asarray(on_host.sum() - np.bincount(places, on_host)[places])


def unlabelled_degree(context: Context, group: Group) -> Floats:
    """What makes a host without a soft group's label worse than any that has it."""
    size = len(context.affinity.members((GROUP, group.name)))
    return np.where(context.hosts.labelled(group.by), 0.0, size)


def unlabelled(hosts: Columns, group: Group, row: int) -> Blame:
    return Blame(f"{group}, and {hosts.ids[row]} has no label {group.by}")


def member_in_the_way(hosts: Columns, group: Group, member: str, host: str) -> Blame:
    text = f"{group}, and {member} is on {host}"
    if group.by is not None:
        text += f" in {group.by} {hosts.text(group.by)[hosts.rows[host]]}"
    return Blame(text, member)
