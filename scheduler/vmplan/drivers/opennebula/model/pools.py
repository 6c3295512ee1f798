"""oned's DATASTORE, VNET and VM_GROUP records, as much of them as placement needs."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element

import attrs

from vmplan import values
from vmplan.drivers.opennebula.model.fields import (
    leading,
    read_attributes,
    read_id,
    read_ids,
    typed,
)
from vmplan.errors import InputError
from vmplan.formats import xml

_SYSTEM, _ENABLED = 1, 0
_POLICIES = ("", "NONE", "AFFINED", "ANTI_AFFINED")


@attrs.frozen(kw_only=True, eq=False)
class Datastore:
    id: int
    runs_vms: bool
    """It is a system datastore, enabled, and monitored if it is shared."""
    shared: bool
    clusters: frozenset[int]
    free: int
    """In MiB, within LIMIT_MB. The space of one that is not shared is each host's own."""
    withheld: int
    """What more would be free without LIMIT_MB."""
    attributes: Mapping[str, str]


@attrs.frozen(kw_only=True, eq=False)
class Network:
    id: int
    clusters: frozenset[int]
    free: int
    attributes: Mapping[str, str]


@attrs.frozen(kw_only=True, eq=False)
class Role:
    name: str
    policy: str
    vms: frozenset[int]
    only_hosts: frozenset[int]
    """Empty allows any."""
    never_hosts: frozenset[int]
    fault: str
    """Why a rule of its own cannot be read. None of its VMs is then placed or moved."""


@attrs.frozen(kw_only=True, eq=False)
class VMGroup:
    id: int
    roles: tuple[Role, ...]
    affined: tuple[frozenset[str], ...]
    """Rules between roles, by their names. So is `anti_affined`."""
    anti_affined: tuple[frozenset[str], ...]


def read_datastore(element: Element) -> Datastore:
    total, used, free = (
        xml.integer(element, f"{kind}_MB", 0) for kind in ("TOTAL", "USED", "FREE")
    )
    shared = xml.text(element, "TEMPLATE/SHARED", "YES").upper() == "YES"
    kind = xml.integer(element, "TYPE"), xml.integer(element, "STATE", _ENABLED)
    monitored = any((total, used, free))
    # A limit is typed by hand, and one that oned cannot read is none.
    limit = leading(xml.text(element, "TEMPLATE/LIMIT_MB"))
    allowed = free if limit is None else min(free, limit - used)
    return Datastore(
        id=read_id(element),
        runs_vms=kind == (_SYSTEM, _ENABLED) and (monitored or not shared),
        shared=shared,
        clusters=read_ids(element, "CLUSTERS"),
        free=allowed,
        withheld=free - allowed,
        attributes=read_attributes(element, ["TEMPLATE"]),
    )


def read_network(element: Element) -> Network:
    size = sum(typed(ar, "SIZE") for ar in element.iterfind("AR_POOL/AR"))
    return Network(
        id=read_id(element),
        clusters=read_ids(element, "CLUSTERS"),
        free=size - xml.integer(element, "USED_LEASES", 0),
        attributes=read_attributes(element, ["TEMPLATE"]),
    )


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


def _role(element: Element) -> Role:
    """oned stores a rule as it was typed, and passes over what it cannot read.

    Half a rule would send a VM where its owner forbade, or take it off a host that the owner
    listed, so that is the role's `fault`.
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
    """The IDs in a list, and the items that are more or less than an ID."""
    items = _items(xml.text(role, path))
    ids = frozenset(host for host in map(leading, items) if host is not None)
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
