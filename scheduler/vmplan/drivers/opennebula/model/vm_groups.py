"""oned's VM_GROUP records, and their translation into vmplan's affinity groups."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from xml.etree.ElementTree import Element

import attrs

from vmplan import values
from vmplan.cluster.group import Group
from vmplan.drivers.opennebula.model.fields import leading_int, read_id, read_ids
from vmplan.drivers.opennebula.model.pool import RecordPool
from vmplan.drivers.opennebula.model.records import OneVM
from vmplan.errors import InputError
from vmplan.formats import xml

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_.-]{1,60}")
_POLICIES = ("", "NONE", "AFFINED", "ANTI_AFFINED")


class Role:
    def __init__(self, element: Element, index: int) -> None:
        self.name = xml.text(element, "NAME")
        self.label = self.name if _PLAIN_NAME.fullmatch(self.name) else f"#{index}"
        """Short, printable and unique, whatever the name."""
        self.policy = xml.text(element, "POLICY").upper()
        self.vms = read_ids(element, "VMS")
        self.only_hosts = _hosts(element, "HOST_AFFINED")
        self.never_hosts = _hosts(element, "HOST_ANTI_AFFINED")
        self.fault = _malformed_rule(element)
        """Why one of the role's rules cannot be read. Its VMs are then neither placed nor moved."""


class VMGroup:
    def __init__(self, element: Element) -> None:
        self.id = read_id(element)
        self.roles = [Role(role, n) for n, role in enumerate(element.iterfind("ROLES/ROLE"))]
        self.labels = {role.name: role.label for role in self.roles}
        if len(self.labels) < len(self.roles):
            raise InputError("two of its roles have one name")
        self.affined = _rules(element, "AFFINED", self.labels)
        """Each rule, here and in `anti_affined`, is a set of role names."""
        self.anti_affined = _rules(element, "ANTI_AFFINED", self.labels)


@attrs.frozen
class Membership:
    """The placement rules that a VM gets from its role in a VM group."""

    together: Group | None = None
    apart: tuple[Group, ...] = ()
    only_hosts: frozenset[int] = frozenset()
    """Empty means any host."""
    never_hosts: frozenset[int] = frozenset()

    @property
    def groups(self) -> tuple[Group, ...]:
        return (*self.apart, self.together) if self.together else self.apart

    def allowed(self, hosts: tuple[int, ...]) -> tuple[int, ...]:
        """The hosts that the role's host affinity allows."""
        only, never = self.only_hosts, self.never_hosts
        if not (only or never):
            return hosts
        return tuple(host for host in hosts if (not only or host in only) and host not in never)


NO_GROUP = Membership()


def memberships(groups: Iterable[VMGroup], vms: Iterable[OneVM] = ()) -> dict[int, Membership]:
    """Each VM's rules. If two groups list one of `vms`, the group that its template names wins."""
    named = {vm.id: vm.group for vm in vms}
    found: dict[int, Membership] = {}
    for group in groups:
        together, apart = _together(group), _apart(group)
        for role in group.roles:
            rules = tuple(dict.fromkeys(apart[role.name]))
            member = Membership(together.get(role.name), rules, role.only_hosts, role.never_hosts)
            for vm in role.vms:
                if vm not in found or named.get(vm) == group.id:
                    found[vm] = member
    return found


def broken_roles(groups: Iterable[VMGroup]) -> Iterator[tuple[Role, str]]:
    """Each role that has an unreadable rule, with a message that names the role and the cause."""
    for group in groups:
        for role in group.roles:
            if role.fault:
                where = f"in role {values.shown(role.name)} of VM group {group.id}"
                yield role, f"{where}, {role.fault}"


def blocked_by_groups(groups: RecordPool[VMGroup], vms: Iterable[OneVM]) -> dict[int, str]:
    """The VMs that must be neither placed nor moved because a group rule is unreadable, and why."""
    blocked: dict[int, str] = {}
    for role, why in broken_roles(groups.values()):
        blocked |= dict.fromkeys(role.vms, why)
    # A bad group may have lost its member list, so also check the group that each VM names.
    for group_id, partial_xml in groups.partial_xml.items():
        for role_xml in partial_xml.iterfind("ROLES/ROLE"):
            with contextlib.suppress(InputError):
                blocked |= dict.fromkeys(read_ids(role_xml, "VMS"), groups.fault(group_id))
    for vm in vms:
        if vm.group in groups.unreadable:
            blocked[vm.id] = groups.fault(vm.group)
        elif vm.group is not None and vm.group not in groups and groups.unidentified:
            blocked[vm.id] = f"its VM group {vm.group} is missing; {groups.unidentified[0]}"
    return blocked


def _malformed_rule(role: Element) -> str:
    """What is wrong with a role's rules, or empty if nothing is.

    oned stores a rule as typed, and skips the parts that it cannot read. Obeying half a rule could
    send a VM to a host that its owner forbade, or move it off a host that its owner listed.
    """
    if (policy := xml.text(role, "POLICY")).upper() not in _POLICIES:
        return f"POLICY must be AFFINED, ANTI_AFFINED or NONE, not {values.shown(policy)}"
    for path in ("HOST_AFFINED", "HOST_ANTI_AFFINED"):
        for item in _items(xml.text(role, path)):
            if not (item.isascii() and item.isdecimal()):
                return f"{path} must list host IDs, not {values.shown(item)}"
    return ""


def _hosts(role: Element, path: str) -> frozenset[int]:
    ids = map(leading_int, _items(xml.text(role, path)))
    return frozenset(host for host in ids if host is not None)


def _rules(element: Element, kind: str, roles: Iterable[str]) -> list[frozenset[str]]:
    rules = [frozenset(_items(rule.text or "")) for rule in element.iterfind(f"TEMPLATE/{kind}")]
    if unknown := frozenset[str]().union(*rules).difference(roles):
        first = values.shown(min(unknown))
        raise InputError(f"{kind} names {first}, which is not one of its roles")
    return rules


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _together(group: VMGroup) -> Mapping[str, Group]:
    """Each role's affinity group. Rules that share a role are merged into one group."""
    rules = [{role.name} for role in group.roles if role.policy == "AFFINED"]
    merged: dict[str, set[str]] = {}
    for rule in *rules, *group.affined:
        roles = {name for role in rule for name in merged.get(role, [role])}
        merged.update(dict.fromkeys(roles, roles))
    firsts = {role: group.labels[min(roles)] for role, roles in merged.items()}
    return {role: Group.together(f"{group.id} (affined to {firsts[role]})") for role in merged}


def _apart(group: VMGroup) -> Mapping[str, list[Group]]:
    found = defaultdict(list)
    for role in group.roles:
        if role.policy == "ANTI_AFFINED":
            found[role.name].append(Group.apart(f"{group.id} (role {role.label})"))
    for number, rule in enumerate(dict.fromkeys(group.anti_affined), 1):
        for name in rule:
            label = group.labels[name]
            found[name].append(Group.apart(f"{group.id} (rule {number})", domain=label))
    return found
