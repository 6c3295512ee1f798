"""Converts oned's hosts and VMs into the controller's `Host`, `VM` and `Facts`.

Only a host's name and its numeric attributes become labels, so no secret in a host's template
reaches the database.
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
from vmplan.drivers.opennebula.controller.candidate_cache import CachedCandidates
from vmplan.drivers.opennebula.controller.mobility import why_immovable, why_stranded
from vmplan.drivers.opennebula.controller.offers import Offer, Offers
from vmplan.drivers.opennebula.controller.outcome import Observation, unreadable_record
from vmplan.drivers.opennebula.model.demand import priority_of
from vmplan.drivers.opennebula.model.records import PENDING, Datastore, OneHost, OneVM
from vmplan.drivers.opennebula.model.translate import host_of, resources_of
from vmplan.drivers.opennebula.model.vm_groups import NO_GROUP, Membership
from vmplan.errors import InputError

_NUMBER = re.compile(r"-?[0-9]{1,12}(\.[0-9]{1,12})?")
_NO_LABEL = re.compile(
    r"(FREE|USED|MAX|RUNNING)_.*|.*(_USAGE|STATE|PASS.*|SECRET.*|TOKEN.*|KEY.*)|TIMESTAMP|ID|.{256,}"
)
"""Secrets, and usage attributes that would shadow the controller's own, fresher values."""
_FLAGGED = "it is flagged `resched`, but cannot move: "
_PLACEHOLDER_SIZE = {"cpu": 0.01}
"""The size given to a pending VM that is set aside, since its real size may be unreadable."""


def describe_host(host: OneHost, known: Iterable[OneVM]) -> Host:
    """The host, labelled with the attributes that a SCHED_RANK can refer to."""
    labels = {
        name: text
        for name, text in host.attributes.items()
        if _NUMBER.fullmatch(text) and not _NO_LABEL.fullmatch(name)
    }
    labels["NAME"] = values.remark(host.name)[: values.MAX_NAME]
    return attrs.evolve(host_of(host, known), labels=labels)


class CloudView:
    """The VMs that one poll found, each either described for the controller or set aside."""

    def __init__(
        self,
        offers: Offers,
        hosts: Mapping[int, OneHost],
        datastores: Mapping[int, Datastore],
        members: Mapping[int, Membership],
        blocked: Mapping[int, str],
        *,
        live: bool,
    ) -> None:
        """`blocked` gives the VMs that must be neither placed nor moved, and why."""
        self._offers, self._hosts, self._blocked, self._live = offers, hosts, blocked, live
        self._datastores = {**offers.request.datastores, **datastores}
        self.members = members
        self.observed: dict[int, Observation] = {}
        self.waiting: dict[int, VM] = {}
        self.residents: dict[int, VM] = {}
        self.facts: dict[str, Facts] = {}
        self.unreadable: dict[int, str] = {}
        self.problems: dict[int, str] = {}
        """Why each readable VM is stuck, where the controller could not tell by itself."""
        self.skipped: set[int] = set()

    def add(self, observed: Observation, cached: CachedCandidates | None) -> None:
        vm = observed.vm
        self.observed[vm.id] = observed
        if not (vm.resident or vm.state == PENDING):
            return
        if observed.fault:
            self.unreadable[vm.id] = observed.fault
            self._add_set_aside(vm, unreadable_record(observed.fault))
            return
        blocked_by = self._blocked.get(vm.id, "")
        offer = None
        if vm.wants_host:
            blocked_by = blocked_by or self._offers.request.unreadable.get(vm.id, "")
            offer = None if blocked_by else self._offers.of(vm)
            why = offer.shortage if offer else blocked_by
            if why:
                self.problems[vm.id] = why
        try:
            if vm.resident:
                self._add_resident(observed, offer, cached, blocked_by)
            elif offer is not None:
                self._add_waiting(vm, offer, cached)
            elif blocked_by:
                self._add_set_aside(vm, blocked_by)
        except InputError as error:
            self.unreadable[vm.id] = str(error).removeprefix(f"VM {vm.id}: ")
            self._add_set_aside(vm, self.unreadable[vm.id])

    def note_stuck_groups(self) -> None:
        """Once all VMs are added, record why flagged VMs wait for their affinity group."""
        colocated: dict[tuple[Group, int | None], list[int]] = defaultdict(list)
        for vm in self.residents:
            if group := self.members.get(vm, NO_GROUP).together:
                colocated[group, self.observed[vm].vm.host].append(vm)
        for vms in colocated.values():
            flagged = [vm for vm in vms if self.observed[vm].vm.resched]
            if flagged and self.skipped.isdisjoint(vms) and (why := self._why_group_stuck(vms)):
                for vm in flagged:
                    if not self.facts[str(vm)].immovable:
                        self.problems[vm] = _FLAGGED + why

    def skip(self, vm: int) -> None:
        """Keep this poll from changing a VM's description and facts in the controller."""
        self.skipped.add(vm)
        self.facts.pop(str(vm), None)
        self.problems.pop(vm, None)

    def _why_group_stuck(self, vms: Sequence[int]) -> str:
        for vm in vms:
            facts = self.facts[str(vm)]
            if why := facts.immovable or (facts.reason if facts.hosts == () else ""):
                return f"its affined VM {vm} must move with it, and cannot: {why}"
        lists = [set(hosts) for vm in vms if (hosts := self.residents[vm].hosts) is not None]
        if lists and not set.intersection(*lists):
            return f"oned allows the affined VMs {values.some(map(str, vms))} no common host"
        return ""

    def _add_waiting(self, vm: OneVM, offer: Offer, cached: CachedCandidates | None) -> None:
        hosts = _narrowed(offer.hosts, cached)
        self.waiting[vm.id] = self._describe(vm, hosts or None)
        # Set `rebalance` already, since ONEDRS_BLOCKED must apply as soon as the VM runs.
        self.facts[str(vm.id)] = Facts(
            hosts=None if hosts else (), reason=offer.shortage, rebalance=not vm.blocked
        )

    def _add_set_aside(self, vm: OneVM, why: str) -> None:
        """Enter a pending VM with no allowed hosts, so that `explain` can say why it waits."""
        candidates = self._offers.request.candidates
        if vm.state == PENDING and (vm.id in candidates or vm.id in candidates.unreadable):
            self.waiting[vm.id] = VM(str(vm.id), _PLACEHOLDER_SIZE)
            self.facts[str(vm.id)] = Facts(hosts=(), reason=why)

    def _add_resident(
        self,
        observed: Observation,
        offer: Offer | None,
        cached: CachedCandidates | None,
        blocked_by: str,
    ) -> None:
        vm = observed.vm
        home = None if vm.host is None else self._hosts.get(vm.host)
        # oned's candidates omit the VM's current host, which makes the controller move the VM.
        candidates = _narrowed(offer.hosts, cached) if offer is not None and offer.hosts else None
        cluster = self._other_cluster(home, candidates) if candidates else None
        self.residents[vm.id] = self._describe(vm, candidates, cluster)
        why = blocked_by or why_immovable(observed, live=self._live)
        # A powered-off VM does not become UNKNOWN when its host dies, so check the host too.
        if not why and (observed.unreachable or (observed.off and home is not None and home.down)):
            why = why_stranded(observed, self._datastores)
        if not why and vm.resched and not candidates:
            detail = f": {observed.message}" if observed.message else " yet"
            why = offer.shortage if offer else f"oned lists no other host for it{detail}"
        if why and vm.resched and (observed.message or offer):
            self.problems[vm.id] = _FLAGGED + why
        facts = Facts(immovable=why, rebalance=not vm.blocked)
        if cached is not None and not candidates:
            facts = attrs.evolve(facts, hosts=cached.hosts, reason=cached.why)
        self.facts[str(vm.id)] = facts

    def _describe(self, vm: OneVM, hosts: Collection[str] | None, cluster: str | None = None) -> VM:
        described = VM(
            str(vm.id),
            resources_of(vm),
            priority=max(-values.MAX_NUMBER, min(round(priority_of(vm)), values.MAX_NUMBER)),
            cluster=cluster,
            hosts=hosts,
            groups=self.members.get(vm.id, NO_GROUP).groups,
        )
        # As in oned's own scheduler, a rank that cannot be parsed is ignored.
        with contextlib.suppress(InputError):
            return attrs.evolve(described, rank=vm.rank) if vm.rank else described
        return described

    def _other_cluster(self, home: OneHost | None, hosts: Collection[str]) -> str | None:
        """The cluster to move the VM to, if its own has no candidate. Planners never pick one."""
        listed = self._offers.request.hosts
        clusters = Counter(listed[int(host)].cluster_id for host in hosts)
        if home is not None and home.cluster_id in clusters:
            return None
        return str(clusters.most_common(1)[0][0])


def _narrowed(hosts: tuple[str, ...], cached: CachedCandidates | None) -> tuple[str, ...]:
    """Narrow fresh candidates by the cached ones, unless that would leave none."""
    if cached is None:
        return hosts
    allowed = set(cached.hosts)
    return tuple(host for host in hosts if host in allowed) or hosts
