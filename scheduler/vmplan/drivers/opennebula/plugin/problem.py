"""A `place` request as an inventory for our planner.

A VM that is to move waits there like a new one, while its present use stays in its host's books.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from vmplan.cluster.group import Group
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.vm import MAX_RULES, VM
from vmplan.drivers.opennebula.model.demand import Demand, Party, demand_of
from vmplan.drivers.opennebula.model.rank_conf import RankConf
from vmplan.drivers.opennebula.model.request import UNKNOWN_HOST, IDs, Request
from vmplan.drivers.opennebula.model.translate import NO_GROUP, host_of, memberships, resources_of
from vmplan.drivers.opennebula.plugin.plan_xml import Message
from vmplan.errors import InputError

NOW = 0.0


class Problem:
    def __init__(self, request: Request, conf: RankConf) -> None:
        self.inventory = Inventory()
        self.messages: list[Message] = []
        self.demands: dict[str, Demand] = {}
        """Of the VMs that wait in the inventory, by their IDs there."""
        self.parties: dict[str, Party] = {}
        self._request = request
        self._usable = {host.id: str(host.id) for host in request.hosts.values() if host.usable}
        self._members = memberships(request.groups.values(), request.vms.values())
        self._homes = request.homes(self._members)
        self._names = functools.cache(self._name_hosts)

        self.inventory.add_hosts(host_of(request.hosts[host]) for host in self._usable)
        self._anchor()
        demands = list(self._demands(conf))
        # Ours are whole numbers, and only their order counts.
        levels = {priority: n for n, priority in enumerate(sorted({d.priority for d in demands}))}
        vms = []
        for party, hosts in self._parties(demands):
            level = max(levels[demand.priority] for demand in party)
            entered = [e for d in party if (e := self._vm(d, level, hosts, len(party) > 1))]
            party = [self.demands[vm.id] for vm in entered]
            self.parties.update((vm.id, party) for vm in entered)
            vms += entered
        self.inventory.request(sorted(vms, key=lambda vm: int(vm.id)), NOW)

    def refuse(self, vm: int, why: str) -> None:
        """Also name what was set aside and might have suited it, since that may be the cause."""
        if vm not in self._request.unreadable:
            why = "; ".join([why, *itertools.islice(self._lost_candidates(vm), 2)])
        self.messages.append(Message("ERROR", vm, f"Cannot dispatch VM: {why}"))

    def _lost_candidates(self, vm: int) -> Iterator[str]:
        request = self._request
        candidates = request.candidates[vm]
        images = request.vms[vm].image_disks if vm in request.vms else {}
        for pool, lists in (
            (request.hosts, [candidates.hosts]),
            (request.datastores, [candidates.datastores, images]),
            (request.networks, candidates.networks.values()),
        ):
            yield from (pool.fault(n) for n in pool.unreadable if any(n in ids for ids in lists))

    def _demands(self, conf: RankConf) -> Iterator[Demand]:
        request = self._request
        offered = request.candidates.keys() | request.candidates.unreadable.keys()
        for vm_id in sorted(request.vms.unreadable.keys() - offered):
            self._warn(vm_id, request.vms.fault(vm_id))
        for vm_id in sorted(offered):
            if vm_id in request.unreadable:
                self.refuse(vm_id, request.unreadable[vm_id])
                continue
            vm, candidates = request.vms.get(vm_id), request.candidates[vm_id]
            # Where a list is empty, oned has refused the VM and given a better reason than ours.
            lists = candidates.hosts, candidates.datastores, *candidates.networks.values()
            if not all(lists):
                continue
            if vm is None:
                self.refuse(vm_id, "oned's request has no readable record of it")
            elif vm.wants_host:
                yield demand_of(vm, candidates, conf, functools.partial(self._warn, vm_id))

    def _warn(self, vm: int, text: str) -> None:
        self.messages.append(Message("WARN", vm, text))

    def _anchor(self) -> None:
        """Mark the hosts of members that others must avoid. Their size is in `occupied`."""
        for vm, host in self._homes.items():
            apart = self._members[vm].apart if host in self._usable else ()
            for start in range(0, len(apart), MAX_RULES):
                name = f"VM {vm}" + f" ({start})" * bool(start)
                groups = apart[start : start + MAX_RULES]
                anchor = VM(name, {"presence": 1}, groups=groups, movable=False)
                self.inventory.adopt([anchor], str(host), NOW)

    def _parties(self, demands: Iterable[Demand]) -> Iterator[tuple[Party, set[int] | None]]:
        """Each party, and the hosts that its affined group confines it to."""
        circles: dict[Group, list[Demand]] = defaultdict(list)
        for demand in demands:
            if (group := self._members.get(demand.vm.id, NO_GROUP).together) is None:
                yield [demand], None
            else:
                circles[group].append(demand)
        moving = {demand.vm.id for circle in circles.values() for demand in circle}
        settled: dict[Group | None, set[int]] = defaultdict(set)
        for vm, host in self._homes.items():
            if vm not in moving:
                settled[self._members[vm].together].add(host)
        for group, circle in circles.items():
            leaving = {self._homes[d.vm.id] for d in circle if d.migrates}
            if group in settled:
                yield from (([demand], settled[group]) for demand in circle)
            elif leaving and not all(demand.migrates for demand in circle):
                # A new member must not wait for a move that may never be possible.
                yield from (([d], set() if d.migrates else leaving) for d in circle)
            else:
                yield circle, None

    def _vm(self, demand: Demand, level: int, within: set[int] | None, founds: bool) -> VM | None:
        vm, member = demand.vm, self._members.get(demand.vm.id, NO_GROUP)
        hosts = demand.hosts
        if demand.migrates and vm.host in hosts:
            hosts = tuple(host for host in hosts if host != vm.host)
        if member.only_hosts or member.never_hosts:
            hosts = tuple(member.allowed(hosts))
            if not hosts:
                self.refuse(vm.id, "its role's host affinity allows none of its hosts")
                return None
        if within == {UNKNOWN_HOST}:
            lost = min(
                other
                for other, host in self._homes.items()
                if host == UNKNOWN_HOST and self._members[other].together == member.together
            )
            self.refuse(vm.id, f"it must be with VM {lost}, whose record cannot be read")
            return None
        if within is not None and not (hosts := tuple(sorted(within.intersection(hosts)))):
            self.refuse(vm.id, "it must be with its affined group, on a host that it cannot go to")
            return None
        groups = [*member.apart, *([member.together] if founds and member.together else [])]
        try:
            made = VM(
                str(vm.id),
                resources_of(vm),
                priority=level,
                hosts=self._names(hosts),
                groups=groups,
            )
        except InputError as error:
            self.refuse(vm.id, str(error).removeprefix(f"VM {vm.id}: "))
            return None
        self.demands[made.id] = demand
        return made

    def _name_hosts(self, hosts: IDs) -> tuple[str, ...] | None:
        names = tuple(filter(None, map(self._usable.get, hosts)))
        return None if len(names) == len(self._usable) else names
