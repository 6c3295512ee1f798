"""oned's records in our own model.

An ID is oned's number as text, and so is a cluster. `cpu` is in cores and `memory` in MiB.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import attrs

from vmplan import values
from vmplan.cluster.group import Group
from vmplan.cluster.host import Host
from vmplan.drivers.opennebula.model.fields import read_ids
from vmplan.drivers.opennebula.model.pool import Pool
from vmplan.drivers.opennebula.model.pools import Role, VMGroup
from vmplan.drivers.opennebula.model.records import OneHost, OneVM
from vmplan.errors import InputError

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_.-]{1,60}")


@attrs.frozen
class Membership:
    """What a VM group means for each VM of one role."""

    together: Group | None = None
    apart: tuple[Group, ...] = ()
    only_hosts: frozenset[int] = frozenset()
    """Empty allows any."""
    never_hosts: frozenset[int] = frozenset()

    def allowed(self, hosts: Iterable[int]) -> list[int]:
        only, never = self.only_hosts, self.never_hosts
        return [host for host in hosts if (not only or host in only) and host not in never]


NO_GROUP = Membership()


def host_of(host: OneHost, known: Iterable[OneVM] = ()) -> Host:
    """All that oned counts as used is `occupied`, but for the VMs that the caller will adopt."""
    known = list(known)
    free_cpu = host.max_cpu - host.cpu_usage + sum(vm.cpu for vm in known)
    # What is free is rounded down, so a VM fits here exactly when it does for oned.
    free_memory = (host.max_mem - host.mem_usage) // 1024 + sum(vm.memory for vm in known)
    cpu, memory = bounded(host.max_cpu), bounded(host.max_mem // 1024)
    return Host(
        str(host.id),
        {"cpu": cpu / 100, "memory": memory},
        cluster=str(host.cluster_id),
        occupied={"cpu": bounded(cpu - free_cpu) / 100, "memory": bounded(memory - free_memory)},
    )


def bounded(amount: int) -> int:
    """One of oned's sums, which may be negative or fill 64 bits, as an amount of ours."""
    return min(max(amount, 0), values.MAX_NUMBER)


def resources_of(vm: OneVM) -> dict[str, float]:
    return {"cpu": vm.cpu / 100, "memory": vm.memory}


def memberships(groups: Iterable[VMGroup], vms: Iterable[OneVM] = ()) -> dict[int, Membership]:
    """By VM. If two groups list one of `vms`, it is in the one that its own template names."""
    named = {vm.id: vm.group for vm in vms}
    found: dict[int, Membership] = {}
    for group in groups:
        together = dict(_together(group))
        apart = _apart(group)
        for role in group.roles:
            rules = tuple(dict.fromkeys(apart[role.name]))
            member = Membership(together.get(role.name), rules, role.only_hosts, role.never_hosts)
            for vm in role.vms:
                if vm not in found or named.get(vm) == group.id:
                    found[vm] = member
    return found


def broken_roles(groups: Iterable[VMGroup]) -> Iterator[tuple[Role, str]]:
    """Each role with a rule that cannot be read, and a message that names it and the cause."""
    for group in groups:
        for role in group.roles:
            if role.fault:
                yield (
                    role,
                    f"in role {values.shown(role.name)} of VM group {group.id}, {role.fault}",
                )


def held_by_groups(groups: Pool[VMGroup], vms: Iterable[OneVM]) -> dict[int, str]:
    """Why each VM must be neither placed nor moved: a rule that binds it cannot be read."""
    held: dict[int, str] = {}
    for role, why in broken_roles(groups.values()):
        held |= dict.fromkeys(role.vms, why)
    # A bad group may have lost its list of members, so each VM's own word counts too.
    for group_id, remains in groups.remains.items():
        for role_remains in remains.iterfind("ROLES/ROLE"):
            with contextlib.suppress(InputError):
                held |= dict.fromkeys(read_ids(role_remains, "VMS"), groups.fault(group_id))
    for vm in vms:
        if vm.group in groups.unreadable:
            held[vm.id] = groups.fault(vm.group)
        elif vm.group is not None and vm.group not in groups and groups.nameless:
            held[vm.id] = f"its VM group {vm.group} is missing; {groups.nameless[0]}"
    return held


def _together(group: VMGroup) -> Iterator[tuple[str, Group]]:
    """Rules that share a role are one rule."""
    labels = _labels(group.roles)
    rules = [{role.name} for role in group.roles if role.policy == "AFFINED"]
    circles: dict[str, set[str]] = {}
    for rule in *rules, *group.affined:
        circle = {name for role in rule if role in labels for name in circles.get(role, [role])}
        circles.update(dict.fromkeys(circle, circle))
    for role, circle in circles.items():
        yield role, Group.together(f"{group.id} (affined to {labels[min(circle)]})")


def _apart(group: VMGroup) -> Mapping[str, list[Group]]:
    labels = _labels(group.roles)
    found = defaultdict(list)
    for role in group.roles:
        if role.policy == "ANTI_AFFINED":
            found[role.name].append(Group.apart(f"{group.id} (role {labels[role.name]})"))
    for number, rule in enumerate(dict.fromkeys(group.anti_affined), 1):
        for name in rule & labels.keys():
            found[name].append(Group.apart(f"{group.id} (rule {number})", domain=labels[name]))
    return found


def _labels(roles: Iterable[Role]) -> dict[str, str]:
    """A short, printable and distinct name for each role, whatever its owner called it."""
    return {
        role.name: role.name if _PLAIN_NAME.fullmatch(role.name) else f"#{index}"
        for index, role in enumerate(roles)
    }
