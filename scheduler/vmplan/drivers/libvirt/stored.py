"""What the database keeps of a domain, as its VM's `Facts.data`."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import attrs

from vmplan.cluster.facts import Facts
from vmplan.drivers.libvirt import definitions
from vmplan.drivers.libvirt.definitions import Definition
from vmplan.drivers.libvirt.storage import Store

ANY_HOST = ""


class Refusal(NamedTuple):
    why: str
    basis: str
    """A checksum of the domain and the hosts as they were. With another, it may be tried again."""


@attrs.frozen(kw_only=True)
class Stored:
    uuid: str
    host: str
    """Where it last was, and so where its local state is."""
    xml: str = attrs.field(repr=False)
    resources: Mapping[str, float]
    autostart: bool = False
    extras: tuple[str, ...] = ()
    plugged: tuple[str, ...] = attrs.field(default=(), repr=False)
    """These three are as for a `Domain`."""
    backing: Mapping[str, str] = attrs.Factory(dict)
    """The chains under its images, as libvirt last told them."""
    stores: frozenset[Store] = frozenset()
    """The shared storage that it used there."""
    fault: str = ""
    """Why `xml` is missing or out of date."""
    undefined: bool = False
    """We took it off that host ourselves, as after a preemption."""
    left: Mapping[str, str] = attrs.Factory(dict)
    """The hosts that may have a leftover of it, each with that definition's checksum."""
    refusals: Mapping[str, Refusal] = attrs.Factory(dict)
    """The migrations that libvirt has refused for good, by target or `ANY_HOST`."""

    @classmethod
    def of(cls, facts: Facts | None) -> Self | None:
        if facts is None or facts.data is None:
            return None
        data: dict[str, Any] = dict(facts.data)
        data["extras"], data["plugged"] = tuple(data["extras"]), tuple(data["plugged"])
        data["refusals"] = {host: Refusal(*each) for host, each in data["refusals"].items()}
        data["stores"] = frozenset(Store(*store) for store in data["stores"])
        return cls(**data)

    @staticmethod
    def uuid_in(facts: Facts | None) -> str | None:
        """Quicker than `of`, for a search through all VMs."""
        return None if facts is None or facts.data is None else str(facts.data["uuid"])

    def as_it_ran(self) -> Definition:
        return definitions.parse(self.xml).with_devices(self.plugged)

    def data(self) -> dict[str, Any]:
        stores = sorted(list(attrs.astuple(store)) for store in self.stores)
        refusals = {host: list(refusal) for host, refusal in self.refusals.items()}
        return attrs.asdict(self, recurse=False) | {"stores": stores, "refusals": refusals}
