"""oned's DATASTORE, VNET and VM_GROUP records, as much of them as placement needs."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element

import attrs

from vmplan.drivers.opennebula.records import figure, read_attributes, read_id, read_ids
from vmplan.errors import at
from vmplan.formats import xml

_SYSTEM, _ENABLED = 1, 0


@attrs.frozen(kw_only=True, eq=False)
class Datastore:
    id: int
    runs_vms: bool
    """It is a system datastore, enabled, and monitored if it is shared."""
    shared: bool
    clusters: frozenset[int]
    free: int
    """In MiB, within LIMIT_MB. The space of one that is not shared is each host's own."""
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


@attrs.frozen(kw_only=True, eq=False)
class VMGroup:
    id: int
    roles: tuple[Role, ...]
    affined: tuple[frozenset[str], ...]
    """Rules between roles, by their names. So is `anti_affined`."""
    anti_affined: tuple[frozenset[str], ...]


def read_datastore(element: Element) -> Datastore:
    datastore_id = read_id(element)
    with at(f"DATASTORE {datastore_id}"):
        total, used, free = (figure(element, f"{kind}_MB") for kind in ("TOTAL", "USED", "FREE"))
        shared = xml.text(element, "TEMPLATE/SHARED", "YES").upper() == "YES"
        kind = xml.integer(element, "TYPE"), xml.integer(element, "STATE", _ENABLED)
        monitored = any((total, used, free))
        # A limit is typed by hand, and one that oned cannot read is none.
        if (limit := xml.text(element, "TEMPLATE/LIMIT_MB")).isdecimal() and len(limit) < 16:
            free = min(free, int(limit) - used)
        return Datastore(
            id=datastore_id,
            runs_vms=kind == (_SYSTEM, _ENABLED) and (monitored or not shared),
            shared=shared,
            clusters=read_ids(element, "CLUSTERS"),
            free=free,
            attributes=read_attributes(element, ["TEMPLATE"]),
        )


def read_network(element: Element) -> Network:
    network_id = read_id(element)
    with at(f"VNET {network_id}"):
        size = sum(xml.integer(ar, "SIZE", 0) for ar in element.iterfind("AR_POOL/AR"))
        return Network(
            id=network_id,
            clusters=read_ids(element, "CLUSTERS"),
            free=size - figure(element, "USED_LEASES"),
            attributes=read_attributes(element, ["TEMPLATE"]),
        )


def read_group(element: Element) -> VMGroup:
    group_id = read_id(element)
    with at(f"VM_GROUP {group_id}"):
        roles = tuple(
            Role(
                name=xml.text(role, "NAME"),
                policy=xml.text(role, "POLICY").upper(),
                vms=read_ids(role, "VMS"),
                only_hosts=read_ids(role, "HOST_AFFINED"),
                never_hosts=read_ids(role, "HOST_ANTI_AFFINED"),
            )
            for role in element.iterfind("ROLES/ROLE")
        )
        return VMGroup(
            id=group_id,
            roles=roles,
            affined=_rules(element, "AFFINED"),
            anti_affined=_rules(element, "ANTI_AFFINED"),
        )


def _rules(element: Element, kind: str) -> tuple[frozenset[str], ...]:
    return tuple(
        frozenset(name.strip() for name in (rule.text or "").split(","))
        for rule in element.iterfind(f"TEMPLATE/{kind}")
    )
