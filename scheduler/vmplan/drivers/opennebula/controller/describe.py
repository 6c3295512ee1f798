"""oned's hosts and VMs as the controller keeps them.

A label is a host's name or a number, so nothing secret in a host's template reaches the database.
"""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import attrs

from vmplan import values
from vmplan.cluster.facts import Facts
from vmplan.cluster.group import Group
from vmplan.cluster.host import Host
from vmplan.cluster.vm import VM
from vmplan.drivers.opennebula.controller.lessons import Lesson
from vmplan.drivers.opennebula.controller.mobility import why_immovable, why_stranded
from vmplan.drivers.opennebula.controller.offers import Offer, Offers
from vmplan.drivers.opennebula.controller.outcome import Sighting
from vmplan.drivers.opennebula.model.records import PENDING, Datastore, OneHost, OneVM
from vmplan.drivers.opennebula.model.translate import host_of, resources_of
from vmplan.drivers.opennebula.model.vm_groups import NO_GROUP, Membership
from vmplan.errors import InputError

_FIGURE = re.compile(r"-?[0-9]{1,12}(\.[0-9]{1,12})?")
_NO_LABEL = re.compile(
    r"(FREE|USED|MAX|RUNNING)_.*|.*(_USAGE|STATE|PASS.*|SECRET.*|TOKEN.*|KEY.*)|TIMESTAMP|ID|.{256,}"
)
"""The controller has its own, fresher figures of use, which a label would hide."""
_FLAGGED = "it is flagged `resched`, but cannot move: "
_TOKEN_SIZE = {"cpu": 0.01}
"""For a VM that is set aside, whose own size may be what cannot be read."""


def describe_host(host: OneHost, known: Iterable[OneVM]) -> Host:
    """With what a SCHED_RANK can name as labels."""
    labels = {
        name: text
        for name, text in host.attributes.items()
        if _FIGURE.fullmatch(text) and not _NO_LABEL.fullmatch(name)
    }
    labels["NAME"] = values.remark(host.name)[: values.MAX_NAME]
    return attrs.evolve(host_of(host, known), labels=labels)


class Cloud:
    """The VMs of one look, each described for the controller or set aside."""

    def __init__(
        self,
        offers: Offers,
        hosts: Mapping[int, OneHost],
        datastores: Mapping[int, Datastore],
        members: Mapping[int, Membership],
        held: Mapping[int, str],
        *,
        live: bool,
    ) -> None:
        """`held` says why some VMs must be neither placed nor moved."""
        self._offers, self._hosts, self._held, self._live = offers, hosts, held, live
        self._datastores = {**offers.request.datastores, **datastores}
        self.members = members
        self.seen: dict[int, Sighting] = {}
        self.waiting: dict[int, VM] = {}
        self.residents: dict[int, VM] = {}
        self.facts: dict[str, Facts] = {}
        self.unreadable: dict[int, str] = {}
        self.troubles: dict[int, str] = {}
        """Why each readable VM is held up, where the controller would not show that by itself."""
        self.held_back: set[int] = set()

    def add(self, seen: Sighting, lesson: Lesson | None) -> None:
        vm = seen.vm
        self.seen[vm.id] = seen
        if not (vm.resident or vm.state == PENDING):
            return
        if seen.fault:
            self.unreadable[vm.id] = seen.fault
            self._add_set_aside(vm, f"its record in oned cannot be read: {seen.fault}")
            return
        held = self._held.get(vm.id, "")
        if vm.wants_host:
            held = held or self._offers.request.unreadable.get(vm.id, "")
        offer = self._offers.of(vm) if vm.wants_host and not held else None
        if vm.wants_host and (why := held or (offer and offer.lack)):
            self.troubles[vm.id] = why
        try:
            if vm.resident:
                self._add_resident(seen, offer, lesson, held)
            elif offer is not None:
                self._add_waiting(vm, offer, lesson)
            elif held:
                self._add_set_aside(vm, held)
        except InputError as error:
            self.unreadable[vm.id] = str(error).removeprefix(f"VM {vm.id}: ")
            self._add_set_aside(vm, self.unreadable[vm.id])

    def note_tied(self) -> None:
        """Once all VMs are added, say why flagged VMs wait for their affined group."""
        circles: dict[tuple[Group, int | None], list[int]] = defaultdict(list)
        for vm in self.residents:
            if group := self.members.get(vm, NO_GROUP).together:
                circles[group, self.seen[vm].vm.host].append(vm)
        for circle in circles.values():
            flagged = [vm for vm in circle if self.seen[vm].vm.resched]
            if flagged and self.held_back.isdisjoint(circle) and (why := self._why_tied(circle)):
                for vm in flagged:
                    if not self.facts[str(vm)].immovable:
                        self.troubles[vm] = _FLAGGED + why

    def hold_back(self, vm: int) -> None:
        """Leave a VM's description and facts in the controller as they are."""
        self.held_back.add(vm)
        self.facts.pop(str(vm), None)
        self.troubles.pop(vm, None)

    def _why_tied(self, circle: Sequence[int]) -> str:
        for vm in circle:
            facts = self.facts[str(vm)]
            if why := facts.immovable or (facts.reason if facts.hosts == () else ""):
                return f"its affined VM {vm} must move with it, and cannot: {why}"
        lists = [set(hosts) for vm in circle if (hosts := self.residents[vm].hosts) is not None]
        if lists and not set.intersection(*lists):
            return f"oned allows the affined VMs {values.some(map(str, circle))} no common host"
        return ""

    def _add_waiting(self, vm: OneVM, offer: Offer, lesson: Lesson | None) -> None:
        hosts = _narrowed(offer.hosts, lesson)
        self.waiting[vm.id] = _describe_vm(vm, self.members.get(vm.id), hosts or None)
        # ONEDRS_BLOCKED must hold from the moment that the VM runs.
        self.facts[str(vm.id)] = Facts(
            hosts=None if hosts else (), reason=offer.lack, rebalance=not vm.blocked
        )

    def _add_set_aside(self, vm: OneVM, why: str) -> None:
        """A pending VM that oned has listed waits with no hosts, so that `explain` can say why."""
        listed = self._offers.request.candidates
        if vm.state == PENDING and (vm.id in listed or vm.id in listed.unreadable):
            self.waiting[vm.id] = VM(str(vm.id), _TOKEN_SIZE)
            self.facts[str(vm.id)] = Facts(hosts=(), reason=why)

    def _add_resident(
        self, seen: Sighting, offer: Offer | None, lesson: Lesson | None, held: str
    ) -> None:
        vm = seen.vm
        home = None if vm.host is None else self._hosts.get(vm.host)
        # A list leaves out the host that the VM is on, so the controller moves it.
        wished = _narrowed(offer.hosts, lesson) if offer is not None and offer.hosts else None
        cluster = self._other_cluster(vm, wished) if wished else None
        self.residents[vm.id] = _describe_vm(vm, self.members.get(vm.id), wished, cluster)
        why = held or why_immovable(seen, live=self._live)
        # A VM that is off stays so when its host dies, and only the host's record tells.
        if not why and (seen.silent or (seen.off and home is not None and home.down)):
            why = why_stranded(seen, self._datastores)
        if not why and vm.resched and not wished:
            said = f": {seen.message}" if seen.message else " yet"
            why = offer.lack if offer else f"oned lists no other host for it{said}"
        if why and vm.resched and (seen.message or offer):
            self.troubles[vm.id] = _FLAGGED + why
        facts = Facts(immovable=why, rebalance=not vm.blocked)
        if lesson is not None and not wished:
            facts = attrs.evolve(facts, hosts=lesson.hosts, reason=lesson.why)
        self.facts[str(vm.id)] = facts

    def _other_cluster(self, vm: OneVM, hosts: Collection[str]) -> str | None:
        """A planner keeps a VM in its cluster. If oned lists no host there, name another."""
        listed = self._offers.request.hosts
        clusters = Counter(listed[int(host)].cluster_id for host in hosts)
        home = None if vm.host is None else self._hosts.get(vm.host)
        if home is not None and home.cluster_id in clusters:
            return None
        return str(clusters.most_common(1)[0][0])


def _narrowed(hosts: tuple[str, ...], lesson: Lesson | None) -> tuple[str, ...]:
    """Those of a fresh list that oned has not refused since, unless it has refused them all."""
    if lesson is None:
        return hosts
    return tuple(filter(set(lesson.hosts).__contains__, hosts)) or hosts


def groups_of(member: Membership | None) -> list[Group]:
    return [*member.apart, *filter(None, [member.together])] if member else []


def _describe_vm(
    vm: OneVM, member: Membership | None, hosts: Collection[str] | None, cluster: str | None = None
) -> VM:
    described = VM(
        str(vm.id),
        resources_of(vm),
        priority=_priority(vm.priority),
        cluster=cluster,
        hosts=hosts,
        groups=groups_of(member),
    )
    # As in oned's own scheduler, a rank that cannot be read is passed over.
    with contextlib.suppress(InputError):
        return attrs.evolve(described, rank=vm.rank) if vm.rank else described
    return described


def _priority(text: str) -> int:
    try:
        return max(-values.MAX_NUMBER, min(round(float(text)), values.MAX_NUMBER))
    except (ValueError, OverflowError):
        return 0
