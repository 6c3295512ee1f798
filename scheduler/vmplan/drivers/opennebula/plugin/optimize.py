"""oned's `optimize` action: builds an inventory of one cluster, and rebalances it.

oned starts a plan's migrations without waiting for earlier ones, continues after a failure, and
checks neither CPU nor memory. So no move may depend on another: any subset of the plan must be safe
in any order. Load metrics, local disk space and hardware are all modelled as resources, so that the
planner counts them.
"""

import re
from collections import Counter
from collections.abc import Iterator

from vmplan import values
from vmplan.cluster.columns import HostColumns, Mask
from vmplan.cluster.group import Group
from vmplan.cluster.host import Host
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.vm import MAX_RULES, VM
from vmplan.drivers.opennebula.model.demand import OneDemand
from vmplan.drivers.opennebula.model.rank_conf import RankConf
from vmplan.drivers.opennebula.model.records import POWEROFF, OneHost, OneVM
from vmplan.drivers.opennebula.model.request import SchedulerRequest
from vmplan.drivers.opennebula.model.tracker import Decision, ResourceTracker
from vmplan.drivers.opennebula.model.translate import bounded, host_names, host_of, resources_of
from vmplan.drivers.opennebula.model.vm_groups import NO_GROUP, memberships
from vmplan.drivers.opennebula.plugin.drs import DRS
from vmplan.drivers.opennebula.plugin.plan_xml import Answer, Message, round_robin
from vmplan.errors import InputError, at
from vmplan.formats import xml
from vmplan.plan.action import Operation
from vmplan.planners.planner import Planner
from vmplan.planners.rebalance.planner import rebalance
from vmplan.planners.rebalance.preview import Preview
from vmplan.planners.rebalance.settings import Rebalancing
from vmplan.planners.snapshot import Snapshot

MAX_LOCAL = 50
"""Each local datastore in use becomes a resource, and a host can have only so many resources."""

_TRAFFIC = ("disk", "net")
"""Hosts have no known capacity for these, so a host's load is its share of the cluster's total."""
_UNLIMITED = 10**9
_CURRENT_VMS = re.compile(r"CURRENT_VMS\W*+([0-9]{1,10})", re.IGNORECASE)
_CONF = RankConf()
"""The ranks do not matter here, because every VM keeps its datastore and its networks."""


def optimize(request: SchedulerRequest, cluster: int) -> Answer:
    if cluster in request.clusters.unreadable:
        raise InputError(request.clusters.fault(cluster))
    if cluster not in request.clusters:
        listed = values.some(map(str, sorted(request.clusters))) or "none"
        raise InputError(f"the request has no cluster {cluster}; it has {listed}")
    with at(f"ONE_DRS of cluster {cluster}"):
        drs = DRS(request.clusters[cluster])
    messages = [Message("WARN", None, f"In ONE_DRS, {text}") for text in drs.warnings]
    messages += [Message("WARN", None, text) for text in request.faults()]
    messages += [Message("WARN", vm, f"It stays: {why}") for vm, why in request.unreadable.items()]
    hosts = [host for host in request.hosts.values() if host.usable and host.cluster_id == cluster]
    if not hosts:
        return Answer([], messages)
    model = _ClusterModel(request, hosts, drs)
    if model.uncounted:
        listed = values.some(map(str, sorted(model.uncounted)))
        text = f"VMs on datastores {listed} stay: the limit is {MAX_LOCAL} local ones in a cluster"
        messages.append(Message("WARN", None, text))
    preview = model.rebalance(str(cluster))
    decisions = []
    for move in preview.moves:
        datastore = model.demands[move.vm].datastores[0]
        decisions.append(Decision(Operation.MIGRATE, int(move.vm), int(move.host), datastore))
        text = f"Moves from host {move.source} to host {move.host}: {move.reason}"
        messages.append(Message("INFO", int(move.vm), text))
    if preview.note:
        messages.append(Message("INFO", None, f"In cluster {cluster}, {preview.note}"))
    return Answer(round_robin(decisions), messages)


class _ClusterModel:
    def __init__(self, request: SchedulerRequest, hosts: list[OneHost], drs: DRS) -> None:
        self._request, self._drs = request, drs
        self._hosts = {host.id: host for host in hosts}
        self._members = memberships(request.groups.values(), request.vms.values())
        self._names = host_names(self._hosts)
        self.demands: dict[str, OneDemand] = {}
        """Only for the VMs that may move."""

        vms = [vm for vm in request.vms.values() if vm.resident and vm.host in self._hosts]
        local = {store.id for store in request.datastores.values() if not store.shared}
        in_use = Counter(vm.datastore for vm in vms if vm.datastore in local)
        self._local = local.intersection(store for store, _ in in_use.most_common(MAX_LOCAL))
        self.uncounted = local.intersection(in_use) - self._local
        self._pinned = set(self._pinned_by_rules(vms))
        self._traffic = {name: sum(self._usage(vm, name) for vm in vms) for name in _TRAFFIC}
        residents: dict[int | None, list[OneVM]] = {host: [] for host in self._hosts}
        for vm in vms:
            residents[vm.host].append(vm)
        self._inventory = Inventory()
        for host in hosts:
            self._add_host(host, residents[host.id])

    def rebalance(self, cluster: str) -> Preview:
        snapshot, weights = Snapshot(self._inventory), self._drs.weights
        hosts = [self._hosts[int(host)] for host in snapshot.hosts.ids]
        tracker = ResourceTracker(self._request, hosts, _CONF)

        def feasible(vm: VM, _: HostColumns) -> Mask:
            return tracker.allows([self.demands[vm.id]])

        # Traffic counts in multiples of the mean, as a host's share shrinks in a large cluster.
        scaled = {n: w * len(self._hosts) if n in _TRAFFIC else w for n, w in weights.items()}
        settings = Rebalancing(
            goal=self._drs.goal,
            weights=scaled,
            budget=self._drs.budget,
            tolerance=Rebalancing().tolerance * max(weights.values()) / max(scaled.values()),
        )
        planner = Planner(filters=(feasible,))
        return rebalance(snapshot, cluster, settings, planner=planner, independent=True)

    def _pinned_by_rules(self, vms: list[OneVM]) -> Iterator[int]:
        """The VMs that must stay because a rule on them cannot be expressed to the planner."""
        # oned evaluated CURRENT_VMS against the present placement, so neither VM may move.
        requirements = {vm.id: vm.requirement for vm in vms} | {
            vm: xml.text(partial_xml, "USER_TEMPLATE/SCHED_REQUIREMENTS")
            for vm, partial_xml in self._request.vms.partial_xml.items()
        }
        for vm, requirement in requirements.items():
            for named in _CURRENT_VMS.findall(requirement):
                yield from (vm, int(named))
        # The planner cannot see a group member whose host is missing or unreadable.
        placed = self._request.current_hosts(self._members).items()
        split = {self._members[vm].together for vm, host in placed if host not in self._hosts}
        for vm, member in self._members.items():
            if member.together is not None and member.together in split:
                yield vm
        for group in self._request.groups.values():
            members = [member for role in group.roles for member in role.vms]
            if any(len(self._groups(member)) > MAX_RULES for member in members):
                yield from members

    def _add_host(self, host: OneHost, residents: list[OneVM]) -> None:
        vms = {vm.id: self._vm(vm) for vm in residents}
        # A locked or unreadable VM appears only in its host's list, and a migrating VM in two.
        # Add a placeholder, so that `pack` and anti-affinity see it. Its size is in `occupied`.
        for other in sorted(host.vms - vms.keys()):
            rules = self._groups(other)[:MAX_RULES]
            vms[other] = VM(f"{other} on {host.id}", {"vms": 1}, groups=rules, movable=False)
        # Allow one incoming VM with PCI or NUMA needs: a second one would depend on the order.
        room = {"hardware": 1} | {
            f"datastore {store}": bounded(host.space(store).free - 1) for store in self._local
        }
        for name in room:
            held = sum(vm.resources.get(name, 0) for vm in vms.values())
            room[name] = bounded(room[name] + int(held))
        base = host_of(host, residents)
        measured = {"cpu_usage": base.resources["cpu"], "disk": _UNLIMITED, "net": _UNLIMITED}
        resources = {**base.resources, **measured, **room, "vms": _UNLIMITED}
        # A VM without a record has no monitoring data, so assume that it uses all it requests.
        occupied = dict(base.occupied)
        if "cpu_usage" in self._drs.weights:
            occupied["cpu_usage"] = occupied.get("cpu", 0)
        described = Host(base.id, resources, cluster=base.cluster, occupied=occupied)
        self._inventory.add_hosts([described])
        self._inventory.adopt(vms.values(), base.id, 0)

    def _vm(self, vm: OneVM) -> VM:
        resources = resources_of(vm) | {"vms": 1}
        for name in self._drs.weights.keys() & vm.usage.keys():
            used = self._usage(vm, name)
            if name in _TRAFFIC:
                resources[name] = int(_UNLIMITED * used / (self._traffic[name] or 1))
            else:
                resources[name] = round(used / 100, 3)
        if vm.datastore in self._local:
            resources[f"datastore {vm.datastore}"] = vm.system_disk
        if vm.devices or vm.topology:
            resources["hardware"] = 1
        if not self._may_move(vm):
            return VM(str(vm.id), resources, groups=self._groups(vm.id)[:MAX_RULES], movable=False)
        demand = OneDemand(vm, self._request.candidates[vm.id], _CONF, lambda _: None)
        self.demands[str(vm.id)] = demand
        hosts = self._members.get(vm.id, NO_GROUP).allowed(demand.hosts)
        return VM(str(vm.id), resources, hosts=self._names(hosts), groups=self._groups(vm.id))

    def _may_move(self, vm: OneVM) -> bool:
        candidates = self._request.candidates.get(vm.id)
        if candidates is None or not candidates.hosts or vm.datastore not in candidates.datastores:
            return False
        if vm.id in self._pinned or vm.id in self._request.unreadable:
            return False
        # A VM that is flagged `resched` is left to `place`.
        if vm.resched or vm.blocked or vm.datastore in self.uncounted:
            return False
        # Only oned.conf says whether a running VM with PCI devices can migrate, so assume not.
        return vm.state == POWEROFF or (vm.running and not vm.devices)

    def _usage(self, vm: OneVM, name: str) -> float:
        now, forecast = vm.usage.get(name, (0, 0)) if vm.running else (0, 0)
        return now + (forecast - now) * self._drs.predictive if forecast else now

    def _groups(self, vm: int) -> tuple[Group, ...]:
        return self._members.get(vm, NO_GROUP).groups
