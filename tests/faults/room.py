"""Where a VM could go once the fleet is at rest, found by trying every host.

A VM that has room may rightly wait in four cases: the rest of its regrouped hard gang has none,
the VMs that are tied to it could never follow it, the room is held for another request, or
`headroom` keeps it.
"""

import copy
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tests.faults.cloud import tied, together
from tests.faults.hardware import Load, all_fit
from tests.faults.world import World
from vmplan.cluster.facts import Facts
from vmplan.cluster.vm import VM
from vmplan.simulation.checker import Checker, Resources, capacity_violation
from vmplan.state.persistence.tables import APPLICATIONS, VMS


class _Held(NamedTuple):
    """Room that is kept for a waiting VM, or for one member of its gang."""

    vm: str
    size: Resources
    host: str | None
    limit: str
    """Without a host: the outermost limit under which it is kept."""
    parts: Load


def is_stray(world: World, name: str) -> bool:
    """Whether a guest is one that the controller cannot adopt."""
    if world.db.row(VMS, name):
        return False
    if (application := world.cloud.vms[name].application) is None:
        return name in world.cloud.unmanaged
    state = world.db.row(APPLICATIONS, application).get("state")
    return state in (None, "completed", "failed")


def facts_of(world: World, vm: str) -> Facts:
    """The VM's facts as the controller has stored them, which may not be the newest."""
    facts = world.cloud.facts[vm][world.dispatch.revision(vm) or 0]
    return facts or Facts()


def size_of(world: World, vm: str) -> Mapping[str, float]:
    cloud, db = world.cloud, world.db
    if not db.row(VMS, vm):
        return cloud.size(vm, None if vm in cloud.unmanaged else cloud.facts[vm][-1])
    # Only its facts could tell the controller the size of a guest that it has found.
    if vm in world.fleet.drifted and vm in cloud.resizes:
        return db.size(vm)
    stored = facts_of(world, vm)
    replaced = vm in cloud.resizes and not db.facts(vm).get("resources")
    return cloud.size(vm, None if replaced else stored)


def is_abandoned(world: World, name: str) -> bool:
    """Whether a VM belongs to a hard gang that has timed out."""
    gang = world.cloud.gang_of(name)
    if gang is None or not world.cloud.gang(gang).hard:
        return False
    return bool(world.db.row(APPLICATIONS, gang)["state"] == "failed")


class Room:
    def __init__(self, world: World) -> None:
        self._world = world
        self._cloud = world.cloud
        self._db = world.db
        self._guests = world.fleet.presence()
        self._present = [place for place in self._guests if not is_stray(world, place[0])]
        self._homes = dict(self._present)
        self._waiting = [row["id"] for row in world.db.rows(VMS) if row["state"] == "waiting"]

    def host_for(self, name: str) -> str | None:
        """A host that the controller should have given the VM, if there is one."""
        if name not in self._homes and (
            "deploy" not in self._cloud.operations or is_abandoned(self._world, name)
        ):
            return None
        return self._search(name, ()) and self._search(name, self._rightly_held)

    def way_for(self, name: str, others: Iterable[str]) -> str | None:
        """How a placed VM could leave its host once one of some other VMs has moved, if it can."""
        vm = self._sized(name)
        for other in map(self._sized, sorted(self._homes.keys() & {*others} - {name})):
            room = copy.copy(self)
            room._guests = [place for place in self._guests if place[0] != other.id]
            room._present = [place for place in self._present if place[0] != other.id]
            for target, host in itertools.product(self._open_hosts(other), self._open_hosts(vm)):
                moves = target != self._homes[other.id]
                if moves and room._allows([(other, target), (vm, host)], ()):
                    return f"{host} once {other.id} has gone to {target}"
        return None

    def _search(self, name: str, held: Sequence[_Held]) -> str | None:
        vms = self._starting_with(name)
        held = [each for each in held if each.vm not in vms]
        if name not in self._homes and self._is_over_a_limit(list(vms.values()), held):
            return None
        choices = [self._open_hosts(vm) for vm in vms.values()]
        if (len(vms) == 1 or name in self._cloud.rings) and name not in self._homes:
            choices[0] = self._where_tied_vms_fit(name) or choices[0]
        for hosts in itertools.product(*choices):
            if self._allows(list(zip(vms.values(), hosts, strict=True)), held):
                host = hosts[list(vms).index(name)]
                if not self._world.headroom.may_hold_back(name, host):
                    return host
        return None

    def _starting_with(self, name: str) -> dict[str, VM]:
        """A VM and those that it cannot start without, each in the size that it needs."""
        cloud = self._cloud
        if name in self._waiting and (other := cloud.rings.get(name, "")) in self._waiting:
            return {vm: self._sized(vm) for vm in (name, other)}
        if (gang := cloud.gang_of(name)) is None or not self._regroups(gang):
            return {name: self._sized(name)}
        members = [vm for vm in self._waiting if cloud.gang_of(vm) == gang]
        return {vm: cloud.sized(vm, self._seat(vm)) for vm in dict.fromkeys([name, *members])}

    def _regroups(self, gang: str) -> bool:
        """Whether a hard gang has no member on a host, and several that have run wait.

        Any other gang that waits has a timeout, so it needs no excuse.
        """
        cloud, db = self._cloud, self._db
        if not cloud.gang(gang).hard or gang in map(cloud.gang_of, self._homes):
            return False
        ran = [vm for vm in self._waiting if db.row(VMS, vm)["started_at"] is not None]
        return sum(cloud.gang_of(vm) == gang for vm in ran) > 1

    def _sized(self, name: str) -> VM:
        return self._cloud.sized(name, size_of(self._world, name))

    def _seat(self, name: str) -> Resources:
        """A member needs the size that its gang names, if it is smaller itself."""
        size = size_of(self._world, name)
        gang = self._cloud.gang(self._cloud.gang_of(name) or "")
        return {r: max(n, gang.resources.get(r, 0)) for r, n in size.items()}

    def _checker(self) -> Checker:
        return self._cloud.checker(self._present, functools.partial(size_of, self._world))

    def _open_hosts(self, vm: VM) -> list[str]:
        """The hosts that are in service, and that its own rules, facts and cluster allow."""
        hosts, allowed = self._cloud.hosts, facts_of(self._world, vm.id).hosts
        home, empty = self._homes.get(vm.id), Checker(hosts.values())
        cluster = hosts[home].cluster if home else self._db.row(VMS, vm.id)["last_cluster"]
        return [
            host
            for host in (hosts if allowed is None else allowed)
            if not self._db.host_status(host).get("hold")
            and cluster in (None, hosts[host].cluster)
            and not empty.placement_violation(vm, host)
            and all_fit(hosts[host], [vm], [])
        ]

    def _allows(self, arrivals: list[tuple[VM, str]], held: Sequence[_Held]) -> bool:
        cloud, checker = self._cloud, self._checker()
        homes = self._homes | {vm.id: host for vm, host in arrivals}
        for index, (vm, host) in enumerate(arrivals):
            sizes = [size_of(self._world, other) for other, at in self._guests if at == host]
            sizes += [other.resources for other, at in arrivals[:index] if at == host]
            sizes += [each.size for each in held if each.host == host]
            sizes.append(cloud.occupied.get(host, {}))
            mates = [other for other in homes if together(vm, cloud.vms[other])]
            if (
                capacity_violation(cloud.hosts[host], vm.resources, sizes)
                or not self._hardware_allows(host, [v for v, at in arrivals if at == host], held)
                or any(homes.get(leader) != host for leader in (*vm.beside, *mates))
                or checker.rule_violation(vm, host)
            ):
                return False
            checker.add(vm, host)
        return True

    def _hardware_allows(self, host: str, vms: list[VM], held: Sequence[_Held]) -> bool:
        loads = [self._db.parts(vm) for vm, at in self._present if at == host]
        loads += [each.parts for each in held if each.host == host]
        for _, shape, *_, parts in self._db.host_status(host).get("strays", ()):
            loads.append({part: units / 1000 for part, units in parts})
            if "gpu" in dict(shape) and not parts:  # Nobody knows which one it has.
                loads.append({"gpu\tdevice 0": 1, "gpu\tdevice 1": 1})
        return all_fit(self._cloud.hosts[host], vms, loads)

    def _where_tied_vms_fit(self, name: str) -> list[str]:
        """The hosts that would hold a VM and the waiting ones tied to it, if no other VM ran."""
        cloud, world = self._cloud, self._world
        hosts = {vm: self._open_hosts(self._sized(vm)) for vm in {name, *self._waiting}}
        for member in (members := [name]):  # It grows as more are found.
            others = [vm for vm in self._waiting if vm not in members and hosts[vm]]
            members += [vm for vm in others if tied(cloud.vms[vm], cloud.vms[member])]
        found = []
        for host in hosts[name]:
            sizes = [size_of(world, vm) for vm in members[1:]] + [cloud.occupied.get(host, {})]
            sizes += [
                size_of(world, vm) for vm, at in self._guests if at == host and is_stray(world, vm)
            ]
            fits = not capacity_violation(cloud.hosts[host], size_of(world, name), sizes)
            if fits and all(host in hosts[vm] for vm in members):
                found.append(host)
        return found

    def _is_over_a_limit(self, vms: list[VM], held: Sequence[_Held]) -> bool:
        applications, checker = self._cloud.applications, self._checker()
        if (application := vms[0].application) is None:
            return False
        if self._at_application_quota(application) or checker.quota_violation(vms[0]):
            return True
        for index, each in enumerate(held):
            if (owner := self._cloud.vms[each.vm].application) is None:
                continue
            # One that waits under its user's quota keeps nothing from other users.
            same_user = applications[owner].user == applications[application].user
            if same_user or not each.limit.startswith("user"):
                checker.add(VM(f"held.{index}", each.size, application=owner), "")
        for vm in vms:
            if checker.quota_violation(vm, uncounted=applications.keys()):
                return True
            checker.add(vm, "")
        return False

    def _at_application_quota(self, application: str) -> bool:
        """Whether its user already has as many other running applications as the quota allows."""
        applications = self._cloud.applications
        user = applications[application].user
        begun = [
            row["id"]
            for row in self._db.rows(APPLICATIONS)
            if row["id"] != application
            and (other := applications[row["id"]]).user == user
            and (row["state"] == "running" or (row["state"] == "accepted" and other.gang))
        ]
        return any(q.user == user and 0 < q.applications <= len(begun) for q in self._cloud.quotas)

    @functools.cached_property
    def _rightly_held(self) -> list[_Held]:
        """The room of requests that cannot start. Two may not be each other's only reason."""
        found: list[_Held] = []
        rest = self._held()
        while blocked := [each for each in rest if not self._search(each.vm, found)]:
            found += blocked
            rest = [each for each in rest if each not in blocked]
        return found

    def _held(self) -> list[_Held]:
        db, found = self._db, []
        for vm in self._waiting:
            if (row := db.row(VMS, vm))["reserved"] or row["reserved_limit"]:
                where = row["reserved"], row["reserved_limit"] or ""
                found.append(_Held(vm, db.size(vm), *where, db.parts(vm)))
                if (other := self._cloud.rings.get(vm, "")) in self._waiting:
                    found.append(_Held(vm, db.size(other), *where, {}))
        gangs = [name for name in db.keys(APPLICATIONS) if self._cloud.applications[name].gang]
        for gang in filter(self._regroups, gangs):
            vm = next(vm for vm in self._waiting if self._cloud.gang_of(vm) == gang)
            limit, described = db.progress(gang)["reserved_limit"], self._cloud.gang(gang)
            for each in db.placeholders(gang):
                if (host := each.host or each.reserved) or limit:
                    size = {name: units / 1000 for name, units in each.grown}
                    parts = {name: units / 1000 for name, units in each.parts}
                    found.append(_Held(vm, size or described.resources, host, limit, parts))
        return found
