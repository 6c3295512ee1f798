"""Where a VM may be. Each rule is written here once, as a mask over the hosts.

Placement, drains, rebalancing, admission, the check before sending and explanations all ask this
module. Rules that keep VMs apart hold at every instant, so a migrating VM counts on both hosts.
Rules that keep VMs together are judged by where the open actions leave them, since no two
migrations end at once.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from enum import Enum
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Columns, Mask
from vmplan.cluster.group import Group
from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules import expressions
from vmplan.cluster.rules.affinity_index import NOWHERE, AffinityIndex, Layer, Term
from vmplan.cluster.rules.attributes import Attributes
from vmplan.cluster.rules.terms import BESIDE, CONFLICTS, GROUP, MATCHED, REPLACES
from vmplan.cluster.vm import VM
from vmplan.values import printable, some

RIVALRIES = frozenset({"conflicts", "apart", "replaced", "replaces"})
"""The kinds of check that a rival's departure satisfies."""


class Moment(Enum):
    """When a rule is asked, which decides who else counts."""

    PLAN = Layer.PLANNED
    SEND = Layer.PRESENT
    STAY = Layer.STAYING
    """Of a VM on the host where it is."""


class Blame(NamedTuple):
    text: str
    rival: str | None = None
    """The VM that is in the way."""


class Check(NamedTuple):
    """One rule's verdict on every host.

    A host that fails only a check of the kind "replaces" is acceptable once the rival has moved.
    """

    kind: str
    hard: bool
    allows: Mask
    """Not to be written to."""
    blame: Callable[[int], Blame]
    """Why not, for the row of a host that it does not allow."""


class Rules:
    def __init__(
        self, hosts: Columns, affinity: AffinityIndex, vms: Mapping[str, VMRecord]
    ) -> None:
        self.hosts = hosts
        self.affinity = affinity
        self.vms = vms

    @property
    def attributes(self) -> Attributes:
        # Not kept: that cycle would hold each view's columns until a full garbage collection.
        return Attributes(self.hosts, self._hosts_of)

    def checks(self, record: VMRecord, moment: Moment = Moment.PLAN) -> Iterator[Check]:
        """A VM's rules, those that no other VM can change coming first."""
        vm, hosts = record.vm, self.hosts
        yield from self._of_hosts(vm, moment)
        if moment is not Moment.STAY:
            yield from self._of_its_state(record)
            yield Check("draining", True, hosts.open, self._closed)
        if vm.id in self.affinity.terms:
            yield from self._together(record, moment)
            yield from self._apart(vm, moment)

    def broken(self, record: VMRecord, host: str, moment: Moment) -> Iterator[tuple[Check, Blame]]:
        row = self.hosts.rows[host]
        for check in self.checks(record, moment):
            if not check.allows[row]:
                yield check, check.blame(row)

    def forbids(self, record: VMRecord, host: str, moment: Moment) -> tuple[Check, Blame] | None:
        """The first hard rule that keeps a VM off a host."""
        return next((found for found in self.broken(record, host, moment) if found[0].hard), None)

    def _hosts_of(self, vm: str) -> Iterable[str]:
        record = self.vms.get(vm)
        return [record.host] if record and record.host else []

    def _closed(self, row: int) -> Blame:
        return Blame(f"{self.hosts.ids[row]} is {self.hosts.statuses[row].unschedulable}")

    def _of_hosts(self, vm: VM, moment: Moment) -> Iterator[Check]:
        hosts = self.hosts

        def check(kind: str, allows: Mask, text: str) -> Check:
            return Check(kind, kind not in vm.soft, allows, lambda row: Blame(text))

        if vm.cluster is not None:
            yield check("cluster", hosts.having(None, (vm.cluster,)), _belongs(vm))
        if vm.pin is not None:
            unknown = ", which is not a known host" * (vm.pin not in hosts.rows)
            yield check("pin", hosts.only([vm.pin]), f"it is pinned to {vm.pin}{unknown}")
        if (listed := vm.hosts) is not None:
            text = f"its hosts are {some(listed) or 'none'}"
            if listed and not any(host in hosts.rows for host in listed):
                text += ", and no such host is known"
            yield check("hosts", self._listed(listed), text)
        for label, wanted in (vm.requires or {}).items():
            text = f"it requires the label {label}={' or '.join(wanted)}"
            yield check("requires", hosts.having(label, tuple(wanted)), text)
        if vm.requirement is not None:
            allows = self._satisfied(vm.requirement, moment)
            text = printable(" ".join(vm.requirement.split()))
            yield check("requirement", allows, f"it requires {text}")

    def _of_its_state(self, record: VMRecord) -> Iterator[Check]:
        """Where a VM can go without leaving its disks and the like behind, or running twice."""
        hosts, facts = self.hosts, record.facts

        def check(kind: str, allows: Mask, text: str) -> Check:
            return Check(kind, True, allows, lambda row: Blame(text))

        if (cluster := record.last_cluster) is not None and record.vm.cluster is None:
            text = f"it stays in cluster {cluster}, where it ran"
            yield check("cluster", hosts.having(None, (cluster,)), text)
        if record.twin:
            yield check("twin", hosts.only(()), record.twin)
        if record.copies and record.home is not None:
            text = f"a stopped copy of it is on {some(record.copies)}"
            yield check("twin", ~hosts.only(record.copies), text)
        if facts is None:
            return
        if facts.immovable and record.home is not None:
            yield check("immobile", hosts.only(()), facts.immovable)
        if (listed := facts.hosts) is not None:
            text = facts.reason or f"its back end allows it only on {some(listed) or 'no host'}"
            yield check("facts", self._listed(listed), text)

    def _listed(self, listed: Collection[str]) -> Mask:
        return self.hosts.memo(("hosts", tuple(listed)), lambda: self.hosts.only(listed))

    def _satisfied(self, text: str, moment: Moment) -> Mask:
        requirement, size = expressions.requirement(text), len(self.hosts.ids)
        changing = self.attributes.changing(requirement.names)
        if changing and moment is Moment.PLAN:
            return requirement.test(self.attributes, size)
        # Once a VM is planned its own use is in the figures, and must not drive it out again.
        return self.hosts.memo(
            ("requirement", text), lambda: requirement.test(self.attributes, size, changing)
        )

    def _together(self, record: VMRecord, moment: Moment) -> Iterator[Check]:
        vm, routes = record.vm, self.affinity.routes
        leaving = None if moment is Moment.STAY else record.home
        for leader in vm.beside:
            route = routes.get(leader, NOWHERE)
            if route.final or not route.planned:
                where = f"is on {route.final[0]}" if route.final else "has no host"
                text = f"it must be beside {leader}, which {where}"
                yield self._with("beside" not in vm.soft, route.final, Blame(text, leader))
        for hard, kind in BESIDE.items() if leaving else ():
            for follower in self.affinity.members((kind, vm.id)):
                if leaving in routes[follower].present and (final := routes[follower].final):
                    text = f"{follower}, on {final[0]}, must be beside it"
                    yield self._with(hard, final, Blame(text, follower))
        for group in vm.groups:
            if group.keep == "together":
                yield self._gathered(vm, group, leaving)

    def _with(self, hard: bool, hosts: Iterable[str], blame: Blame) -> Check:
        return Check("beside", hard, self.hosts.only(hosts), lambda row: blame)

    def _gathered(self, vm: VM, group: Group, leaving: str | None) -> Check:
        """Where most other members are. But a member never leaves others behind."""
        hosts, term = self.hosts, (GROUP, group.name)
        allows = hosts.placed(group.by)
        if others := self.affinity.others(term, Layer.FINAL, vm.id):
            counts, places = hosts.count(others, group.by), hosts.places(group.by)
            home = None if leaving is None else hosts.rows[leaving]
            if home is not None and allows[home] and counts[home]:
                allows = places == places[home]
            elif most := counts[allows].max(initial=0):
                allows = allows & (counts == most)

        def blame(row: int) -> Blame:
            if not hosts.placed(group.by)[row]:
                return self._unlabelled(group, row)
            located = self.affinity.located(term, Layer.FINAL, vm.id)
            other, host = next(found for found in located if allows[hosts.rows[found[1]]])
            return Blame(f"{group}, and {other} is {self._where(host, group.by)}", other)

        return Check("together", group.hard, allows, blame)

    def _apart(self, vm: VM, moment: Moment) -> Iterator[Check]:
        layer = moment.value
        worn = [term[1] for term in self.affinity.terms[vm.id] if term[0] == MATCHED]
        for hard, kind in CONFLICTS.items() if worn or vm.conflicts else ():
            own = vm.conflicts if hard == ("conflicts" not in vm.soft) else ()
            terms = [(MATCHED, p) for p in own] + [(kind, p) for p in worn]
            yield from self._avoiding("conflicts", hard, vm, terms, layer, "it conflicts with {}")
        for group in vm.groups:
            if group.keep == "apart":
                yield self._spread(vm, group, layer)
        if terms := [(REPLACES, pattern) for pattern in worn]:
            yield from self._avoiding("replaced", True, vm, terms, layer, "it is replaced by {}")
        # Where both are already, it is the replaced VM that moves.
        if vm.replaces and moment is not Moment.STAY:
            terms = [(MATCHED, pattern) for pattern in vm.replaces]
            yield from self._avoiding("replaces", True, vm, terms, layer, "it replaces {}")

    def _avoiding(
        self, kind: str, hard: bool, vm: VM, terms: Iterable[Term], layer: Layer, words: str
    ) -> Iterator[Check]:
        affinity, hosts = self.affinity, self.hosts
        taken = {term: others for term in terms if (others := affinity.others(term, layer, vm.id))}

        def blame(row: int) -> Blame:
            host = hosts.ids[row]
            rival = min(
                o for t in taken for o, at in affinity.located(t, layer, vm.id) if at == host
            )
            return Blame(f"{words.format(rival)} on {host}", rival)

        if taken:
            yield Check(kind, hard, ~hosts.only(set().union(*taken.values())), blame)

    def _spread(self, vm: VM, group: Group, layer: Layer) -> Check:
        affinity, hosts, term = self.affinity, self.hosts, (GROUP, group.name)
        counts = hosts.count(affinity.others(term, layer, vm.id), group.by)
        if group.by is not None and group.limit > 1:
            counts -= hosts.count(self._counted_twice(vm, term, group.by, layer), group.by)
        kin: Mapping[str, bool] = {}
        if group.domain is not None:
            kin = affinity.members((*term, group.domain))
            counts -= hosts.count(affinity.others((*term, group.domain), layer, vm.id), group.by)

        def blame(row: int) -> Blame:
            if not hosts.placed(group.by)[row]:
                return self._unlabelled(group, row)
            places = hosts.places(group.by)
            rival, host = next(
                (other, host)
                for other, host in affinity.located(term, layer, vm.id)
                if places[hosts.rows[host]] == places[row] and other not in kin
            )
            return Blame(f"{group}, and {rival} is {self._where(host, group.by)}", rival)

        allows = np.less(counts, group.limit)
        if group.by is not None:
            allows &= hosts.placed(group.by)
        return Check("apart", group.hard, allows, blame)

    def _counted_twice(self, vm: VM, term: Term, by: str, layer: Layer) -> Counter[str]:
        """A member that migrates within a place is on two of its hosts, but is one member."""
        affinity, places, rows = self.affinity, self.hosts.places(by), self.hosts.rows
        twice: Counter[str] = Counter()
        if affinity.others(term, Layer.PLANNED, vm.id) != affinity.others(term, Layer.FINAL, vm.id):
            seen = set()
            for other, host in affinity.located(term, layer, vm.id):
                twice[host] += (key := (other, places[rows[host]])) in seen
                seen.add(key)
        return twice

    def _unlabelled(self, group: Group, row: int) -> Blame:
        return Blame(f"{group}, and {self.hosts.ids[row]} has no label {group.by}")

    def _where(self, host: str, by: str | None) -> str:
        place = "" if by is None else f" in {by} {self.hosts.text(by)[self.hosts.rows[host]]}"
        return f"on {host}{place}"


def _belongs(vm: VM) -> str:
    return f"it belongs in cluster {vm.cluster}"
