"""Turns a `place` request into an inventory for the planner.

A VM that is to be rescheduled is entered as a new pending VM. Its present usage stays in its host's
`occupied`.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from vmplan.cluster.group import Group
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.vm import MAX_RULES, VM
from vmplan.drivers.opennebula.model.demand import AffinityGroup, OneDemand
from vmplan.drivers.opennebula.model.rank_conf import RankConf
from vmplan.drivers.opennebula.model.request import UNKNOWN_HOST, SchedulerRequest
from vmplan.drivers.opennebula.model.translate import host_names, host_of, resources_of
from vmplan.drivers.opennebula.model.vm_groups import NO_GROUP, memberships
from vmplan.drivers.opennebula.plugin.plan_xml import Message
from vmplan.errors import InputError

NOW = 0.0


class PlacementProblem:
    def __init__(self, request: SchedulerRequest, conf: RankConf) -> None:
        self.inventory = Inventory()
        self.messages: list[Message] = []
        self.demands: dict[str, OneDemand] = {}
        """For each pending VM in the inventory, by the inventory's ID."""
        self.groups: dict[str, AffinityGroup] = {}
        self._request = request
        self._usable = {host.id: host for host in request.hosts.values() if host.usable}
        self._members = memberships(request.groups.values(), request.vms.values())
        self._current_hosts = request.current_hosts(self._members)
        self._names = host_names(self._usable)

        self.inventory.add_hosts(map(host_of, self._usable.values()))
        self._add_placeholders()
        demands = list(self._demands(conf))
        # vmplan's priorities are integers, and only their order matters.
        levels = {priority: n for n, priority in enumerate(sorted({d.priority for d in demands}))}
        vms = []
        for group, hosts in self._affinity_groups(demands):
            level = max(levels[demand.priority] for demand in group)
            placeable: list[OneDemand] = []
            for demand in group:
                try:
                    vm = self._vm(demand, level, hosts, len(group) > 1)
                except InputError as error:
                    self.refuse(demand.vm.id, str(error).removeprefix(f"VM {demand.vm.id}: "))
                else:
                    vms.append(vm)
                    placeable.append(demand)
                    self.demands[vm.id], self.groups[vm.id] = demand, placeable
        self.inventory.request(sorted(vms, key=lambda vm: int(vm.id)), NOW)

    def refuse(self, vm: int, why: str) -> None:
        """Report why a VM is not placed, and name unreadable candidates that may be the cause."""
        if vm not in self._request.unreadable:
            why = "; ".join([why, *itertools.islice(self._unreadable_candidates(vm), 2)])
        self.messages.append(Message("ERROR", vm, f"Cannot dispatch VM: {why}"))

    def _unreadable_candidates(self, vm: int) -> Iterator[str]:
        request = self._request
        candidates = request.candidates[vm]
        images = request.vms[vm].image_disks if vm in request.vms else {}
        for pool, lists in (
            (request.hosts, [candidates.hosts]),
            (request.datastores, [candidates.datastores, images]),
            (request.networks, candidates.networks.values()),
        ):
            yield from (pool.fault(n) for n in pool.unreadable if any(n in ids for ids in lists))

    def _demands(self, conf: RankConf) -> Iterator[OneDemand]:
        request = self._request
        offered = request.offered()
        for vm_id in sorted(request.vms.unreadable.keys() - offered):
            self._warn(vm_id, request.vms.fault(vm_id))
        for vm_id in sorted(offered):
            if vm_id in request.unreadable:
                self.refuse(vm_id, request.unreadable[vm_id])
                continue
            vm, candidates = request.vms.get(vm_id), request.candidates[vm_id]
            if not candidates.complete:
                continue
            if vm is None:
                self.refuse(vm_id, "oned's request has no readable record of it")
            elif vm.wants_host:
                yield OneDemand(vm, candidates, conf, functools.partial(self._warn, vm_id))

    def _warn(self, vm: int, text: str) -> None:
        self.messages.append(Message("WARN", vm, text))

    def _add_placeholders(self) -> None:
        """Add placeholders for placed VMs with anti-affinity. Their size is in `occupied`."""
        for vm, host in self._current_hosts.items():
            if host not in self._usable:
                continue
            apart = self._members[vm].apart
            for start in range(0, len(apart), MAX_RULES):
                name = f"VM {vm} ({start})" if start else f"VM {vm}"
                groups = apart[start : start + MAX_RULES]
                placeholder = VM(name, {"presence": 1}, groups=groups, movable=False)
                self.inventory.adopt([placeholder], str(host), NOW)

    def _affinity_groups(
        self, demands: Iterable[OneDemand]
    ) -> Iterator[tuple[AffinityGroup, set[int] | None]]:
        """Yield each group to place as a unit, with the hosts to which affinity limits it."""
        pending: dict[Group, list[OneDemand]] = defaultdict(list)
        for demand in demands:
            if (together := self._members.get(demand.vm.id, NO_GROUP).together) is None:
                yield [demand], None
            else:
                pending[together].append(demand)
        moving = {demand.vm.id for members in pending.values() for demand in members}
        settled: dict[Group | None, set[int]] = defaultdict(set)
        for vm, host in self._current_hosts.items():
            if vm not in moving:
                settled[self._members[vm].together].add(host)
        for together, members in pending.items():
            leaving = {self._current_hosts[d.vm.id] for d in members if d.migrates}
            if together in settled:
                for demand in members:
                    yield [demand], settled[together]
            elif leaving and not all(demand.migrates for demand in members):
                # A new member must not wait for a move that may never be possible. It joins the
                # others where they are, and they stay for this round.
                for demand in members:
                    yield [demand], set() if demand.migrates else leaving
            else:
                yield members, None

    def _vm(self, demand: OneDemand, level: int, within: set[int] | None, with_group: bool) -> VM:
        """The VM for the planner. Raises `InputError` with the reason if it cannot be placed."""
        vm, member = demand.vm, self._members.get(demand.vm.id, NO_GROUP)
        hosts = demand.hosts
        if demand.migrates and vm.host in hosts:
            hosts = tuple(host for host in hosts if host != vm.host)
        if member.only_hosts or member.never_hosts:
            hosts = member.allowed(hosts)
            if not hosts:
                raise InputError("its role's host affinity allows none of its hosts")
        if within == {UNKNOWN_HOST}:
            lost = min(
                other
                for other, host in self._current_hosts.items()
                if host == UNKNOWN_HOST and self._members[other].together == member.together
            )
            raise InputError(f"it must be with VM {lost}, whose record cannot be read")
        if within is not None and not (hosts := tuple(sorted(within.intersection(hosts)))):
            raise InputError("it must be with its affined group, on a host that it cannot go to")
        size, groups = resources_of(vm), member.groups if with_group else member.apart
        return VM(str(vm.id), size, priority=level, hosts=self._names(hosts), groups=groups)
