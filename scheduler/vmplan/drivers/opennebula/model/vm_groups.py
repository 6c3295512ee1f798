"""oned's VM_GROUP records, and their translation into vmplan's affinity groups."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from xml.etree.ElementTree import Element

import attrs

from vmplan import values
from vmplan.cluster.group import Group
from vmplan.drivers.opennebula.model.fields import (
    leading_int,
    read_id,
    read_ids,
)
from vmplan.drivers.opennebula.model.pool import RecordPool
from vmplan.drivers.opennebula.model.records import OneVM
from vmplan.errors import InputError
from vmplan.formats import xml

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_.-]{1,60}")
_POLICIES = ("", "NONE", "AFFINED", "ANTI_AFFINED")


@attrs.frozen(kw_only=True, eq=False)
class Role:
    name: str
    policy: str
    vms: frozenset[int]
    only_hosts: frozenset[int]
    """HOST_AFFINED. Empty means any host."""
    never_hosts: frozenset[int]
    fault: str
    """Why one of the role's rules cannot be read. Its VMs are then neither placed nor moved."""


@attrs.frozen(kw_only=True, eq=False)
class VMGroup:
    id: int
    roles: tuple[Role, ...]
    affined: tuple[frozenset[str], ...]
    """Each rule, here and in `anti_affined`, is a set of role names."""
    anti_affined: tuple[frozenset[str], ...]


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
        return (self.together, *self.apart) if self.together else self.apart

    def allowed(self, hosts: tuple[int, ...]) -> tuple[int, ...]:
        """The hosts that the role's host affinity allows."""
        only, never = self.only_hosts, self.never_hosts
        if not (only or never):
            return hosts
        return tuple(host for host in hosts if (not only or host in only) and host not in never)


NO_GROUP = Membership()


def read_group(element: Element) -> VMGroup:
    roles = tuple(map(_role, element.iterfind("ROLES/ROLE")))
    names = {role.name for role in roles}
    if len(names) < len(roles):
        raise InputError("two of its roles have one name")
    return VMGroup(
        id=read_id(element),
        roles=roles,
        affined=_rules(element, "AFFINED", names),
        anti_affined=_rules(element, "ANTI_AFFINED", names),
    )


def memberships(groups: Iterable[VMGroup], vms: Iterable[OneVM] = ()) -> dict[int, Membership]:
    """Each VM's rules. If two groups list one of `vms`, the group that its template names wins."""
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


def _role(element: Element) -> Role:
    """Parse a role, and record a malformed rule as the role's `fault`.

    oned stores a rule as typed, and skips the parts that it cannot read. Obeying half a rule could
    send a VM to a host that its owner forbade, or move it off a host that its owner listed.
    """
    policy = xml.text(element, "POLICY")
    only, unread_only = _hosts(element, "HOST_AFFINED")
    never, unread_never = _hosts(element, "HOST_ANTI_AFFINED")
    fault = ""
    if policy.upper() not in _POLICIES:
        fault = f"POLICY must be AFFINED, ANTI_AFFINED or NONE, not {values.shown(policy)}"
    elif unread_only:
        fault = f"HOST_AFFINED must list host IDs, not {values.shown(unread_only[0])}"
    elif unread_never:
        fault = f"HOST_ANTI_AFFINED must list host IDs, not {values.shown(unread_never[0])}"
    return Role(
        name=xml.text(element, "NAME"),
        policy=policy.upper(),
        vms=read_ids(element, "VMS"),
        only_hosts=only,
        never_hosts=never,
        fault=fault,
    )


def _hosts(role: Element, path: str) -> tuple[frozenset[int], list[str]]:
    """The host IDs in a list, and the items that are not plain IDs."""
    items = _items(xml.text(role, path))
    ids = frozenset(host for host in map(leading_int, items) if host is not None)
    return ids, [item for item in items if not (item.isascii() and item.isdecimal())]


def _rules(element: Element, kind: str, roles: set[str]) -> tuple[frozenset[str], ...]:
    rules = [frozenset(_items(rule.text or "")) for rule in element.iterfind(f"TEMPLATE/{kind}")]
    if unknown := frozenset[str]().union(*rules) - roles:
        raise InputError(
            f"{kind} names {values.shown(min(unknown))}, which is not one of its roles"
        )
    return tuple(rules)


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _together(group: VMGroup) -> Iterator[tuple[str, Group]]:
    """Each role's affinity group. Rules that share a role are merged into one group."""
    labels = _labels(group.roles)
    rules = [{role.name} for role in group.roles if role.policy == "AFFINED"]
    merged: dict[str, set[str]] = {}
    for rule in *rules, *group.affined:
        roles = {name for role in rule if role in labels for name in merged.get(role, [role])}
        merged.update(dict.fromkeys(roles, roles))
    for role, roles in merged.items():
        yield role, Group.together(f"{group.id} (affined to {labels[min(roles)]})")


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
    """A short, printable and unique label for each role, whatever its name."""
    return {
        role.name: role.name if _PLAIN_NAME.fullmatch(role.name) else f"#{index}"
        for index, role in enumerate(roles)
    }
