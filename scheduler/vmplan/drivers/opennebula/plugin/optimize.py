"""oned's `optimize`: one cluster of a request as an inventory, and our rebalancing of it.

oned starts a plan's migrations without waiting for earlier ones, goes on after one has failed, and
checks neither CPU nor memory. So no move here counts on another: any part of the plan, in any
order, is safe. All that is weighed or used up is a resource, which the planner then counts.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterator

from vmplan import values
from vmplan.cluster.columns import HostColumns, Mask
from vmplan.cluster.group import Group
from vmplan.cluster.host import Host
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.vm import MAX_RULES, VM
from vmplan.drivers.opennebula.model.books import Books, Decision
from vmplan.drivers.opennebula.model.demand import Demand, demand_of
from vmplan.drivers.opennebula.model.rank_conf import RankConf
from vmplan.drivers.opennebula.model.records import POWEROFF, OneHost, OneVM
from vmplan.drivers.opennebula.model.request import IDs, Request
from vmplan.drivers.opennebula.model.translate import (
    NO_GROUP,
    bounded,
    host_of,
    memberships,
    resources_of,
)
from vmplan.drivers.opennebula.plugin.drs import DRS, read_drs
from vmplan.drivers.opennebula.plugin.plan_xml import Answer, Message, in_turns
from vmplan.errors import InputError, at
from vmplan.formats import xml
from vmplan.plan.action import Operation
from vmplan.planners.planner import Planner
from vmplan.planners.rebalance.planner import rebalance
from vmplan.planners.rebalance.preview import Preview
from vmplan.planners.rebalance.settings import Rebalancing

MAX_LOCAL = 50
"""Each local datastore that is in use is a resource, and a host has a limited number of those."""

_TRAFFIC = ("disk", "net")
"""A host has no known capacity for these, so its load is its share of the cluster's."""
_PLENTY = 10**9
_NEIGHBOUR = re.compile(r"CURRENT_VMS\W*+([0-9]{1,10})", re.IGNORECASE)
_CONF = RankConf()
"""Its ranks choose nothing here, where every VM keeps its datastore and its networks."""


def optimize(request: Request, cluster: int) -> Answer:
    if cluster in request.clusters.unreadable:
        raise InputError(request.clusters.fault(cluster))
    if cluster not in request.clusters:
        listed = values.some(map(str, sorted(request.clusters))) or "none"
        raise InputError(f"the request has no cluster {cluster}; it has {listed}")
    with at(f"ONE_DRS of cluster {cluster}"):
        drs = read_drs(request.clusters[cluster].drs)
    messages = [Message("WARN", None, f"In ONE_DRS, {text}") for text in drs.warnings]
    messages += [Message("WARN", None, text) for text in request.faults()]
    messages += [Message("WARN", vm, f"It stays: {why}") for vm, why in request.unreadable.items()]
    hosts = [host for host in request.hosts.values() if host.usable and host.cluster_id == cluster]
    if not hosts:
        return Answer([], messages)
    model = _Model(request, hosts, drs)
    if model.uncounted:
        listed = values.some(map(str, sorted(model.uncounted)))
        text = f"VMs on datastores {listed} stay: the limit is {MAX_LOCAL} local ones in a cluster"
        messages.append(Message("WARN", None, text))
    preview = model.rebalance(str(cluster))
    decisions = [model.decision(int(move.vm), int(move.host)) for move in preview.moves]
    for move in preview.moves:
        text = f"Moves from host {move.source} to host {move.host}: {move.reason}"
        messages.append(Message("INFO", int(move.vm), text))
    if preview.note:
        messages.append(Message("INFO", None, f"In cluster {cluster}, {preview.note}"))
    return Answer(in_turns(decisions), messages)


class _Model:
    def __init__(self, request: Request, hosts: list[OneHost], drs: DRS) -> None:
        self._request, self._drs = request, drs
        self._hosts = {host.id: host for host in hosts}
        self._members = memberships(request.groups.values(), request.vms.values())
        self._names = functools.cache(self._name_hosts)
        self._demands: dict[str, Demand] = {}
        """Of the VMs that may move."""

        vms = [vm for vm in request.vms.values() if vm.resident and vm.host in self._hosts]
        local = {store.id for store in request.datastores.values() if not store.shared}
        in_use = Counter(vm.datastore for vm in vms if vm.datastore in local)
        self._local = local.intersection(store for store, _ in in_use.most_common(MAX_LOCAL))
        self.uncounted = local.intersection(in_use) - self._local
        self._bound = set(self._bound_by_rules(vms))
        self._traffic = {name: sum(self._usage(vm, name) for vm in vms) for name in _TRAFFIC}
        residents: dict[int | None, list[OneVM]] = {host: [] for host in self._hosts}
        for vm in vms:
            residents[vm.host].append(vm)
        self._inventory = Inventory()
        for host in hosts:
            self._enter(host, residents[host.id])

    def rebalance(self, cluster: str) -> Preview:
        snapshot, weights = self._inventory.snapshot(), self._drs.weights
        books = Books(self._request, [self._hosts[int(host)] for host in snapshot.hosts.ids], _CONF)

        def suits(vm: VM, _: HostColumns) -> Mask:
            return books.allows([self._demands[vm.id]])

        # Ten points of the whole cluster's traffic would hide any difference between many hosts.
        scale = sum(w / len(self._hosts) if name in _TRAFFIC else w for name, w in weights.items())
        settings = Rebalancing(
            goal=self._drs.goal,
            weights=weights,
            budget=self._drs.budget,
            tolerance=Rebalancing().tolerance * scale,
        )
        planner = Planner(filters=(suits,))
        return rebalance(snapshot, cluster, settings, planner=planner, independent=True)

    def decision(self, vm: int, host: int) -> Decision:
        return Decision(Operation.MIGRATE, vm, host, self._demands[str(vm)].datastores[0])

    def _bound_by_rules(self, vms: list[OneVM]) -> Iterator[int]:
        """The VMs that stay because the planner cannot be told a rule that concerns them."""
        # oned judged CURRENT_VMS by where the VMs are now.
        requirements = {vm.id: vm.requirement for vm in vms} | {
            vm: xml.text(remains, "USER_TEMPLATE/SCHED_REQUIREMENTS")
            for vm, remains in self._request.vms.remains.items()
        }
        for vm, requirement in requirements.items():
            for named in _NEIGHBOUR.findall(requirement):
                yield from (vm, int(named))
        # The planner would not see a member whose host is left out or set aside.
        homes = self._request.homes(self._members)
        split = {self._members[vm].together for vm in homes if homes[vm] not in self._hosts}
        for vm, member in self._members.items():
            if member.together is not None and member.together in split:
                yield vm
        for group in self._request.groups.values():
            members = [member for role in group.roles for member in role.vms]
            if any(len(self._rules(member)) > MAX_RULES for member in members):
                yield from members

    def _enter(self, host: OneHost, residents: list[OneVM]) -> None:
        made = {vm.id: self._vm(vm) for vm in residents}
        # A locked or unreadable VM is on its host's list alone, and one that migrates is on two.
        # Each holds its host against `pack` and against its rivals; its size is in `occupied`.
        for other in sorted(host.vms - made.keys()):
            rules = self._rules(other)[:MAX_RULES]
            made[other] = VM(f"{other} on {host.id}", {"vms": 1}, groups=rules, movable=False)
        # Which node or device a second arrival would find depends on whether the first has come.
        room = {"hardware": 1} | {
            f"datastore {store}": bounded(host.space(store).free - 1) for store in self._local
        }
        for name in room:
            held = sum(vm.resources.get(name, 0) for vm in made.values())
            room[name] = bounded(room[name] + int(held))
        base = host_of(host, residents)
        measured = {"cpu_usage": base.resources["cpu"], "disk": _PLENTY, "net": _PLENTY}
        resources = {**base.resources, **measured, **room, "vms": _PLENTY}
        # With no record there is no monitoring, so such a VM is taken to use all that it asks for.
        occupied = dict(base.occupied)
        if "cpu_usage" in self._drs.weights:
            occupied["cpu_usage"] = occupied.get("cpu", 0)
        self._inventory.add_hosts(
            [Host(base.id, resources, cluster=base.cluster, occupied=occupied)]
        )
        self._inventory.adopt(made.values(), base.id, 0)

    def _vm(self, vm: OneVM) -> VM:
        resources = resources_of(vm) | {"vms": 1}
        for name in self._drs.weights.keys() & vm.usage.keys():
            used = self._usage(vm, name)
            if name in _TRAFFIC:
                resources[name] = int(_PLENTY * used / (self._traffic[name] or 1))
            else:
                resources[name] = round(used / 100, 3)
        if vm.datastore in self._local:
            resources[f"datastore {vm.datastore}"] = vm.system_disk
        if vm.devices or vm.topology:
            resources["hardware"] = 1
        if not self._may_move(vm):
            return VM(str(vm.id), resources, groups=self._rules(vm.id)[:MAX_RULES], movable=False)
        demand = demand_of(vm, self._request.candidates[vm.id], _CONF, lambda _: None)
        self._demands[str(vm.id)] = demand
        hosts, member = demand.hosts, self._members.get(vm.id, NO_GROUP)
        if member.only_hosts or member.never_hosts:
            hosts = tuple(member.allowed(hosts))
        return VM(str(vm.id), resources, hosts=self._names(hosts), groups=self._rules(vm.id))

    def _may_move(self, vm: OneVM) -> bool:
        candidates = self._request.candidates.get(vm.id)
        if candidates is None or not candidates.hosts or vm.datastore not in candidates.datastores:
            return False
        if vm.id in self._bound or vm.id in self._request.unreadable:
            return False
        # `place` is about to move one that is flagged for resched.
        if vm.resched or vm.blocked or vm.datastore in self.uncounted:
            return False
        # Whether oned would migrate a running VM with a PCI device is in oned.conf, out of sight.
        return vm.state == POWEROFF or (vm.running and not vm.devices)

    def _usage(self, vm: OneVM, name: str) -> float:
        now, forecast = vm.usage.get(name, (0, 0)) if vm.running else (0, 0)
        return now + (forecast - now) * self._drs.predictive if forecast else now

    def _rules(self, vm: int) -> tuple[Group, ...]:
        member = self._members.get(vm, NO_GROUP)
        return (*filter(None, [member.together]), *member.apart)

    def _name_hosts(self, hosts: IDs) -> tuple[str, ...] | None:
        names = tuple(str(host) for host in hosts if host in self._hosts)
        return None if len(names) == len(self._hosts) else names
