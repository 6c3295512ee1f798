"""What the database keeps about a domain, in its VM's `Facts.data`."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import attrs

from vmplan.cluster.facts import Facts
from vmplan.drivers.libvirt import definitions
from vmplan.drivers.libvirt.definitions import Definition
from vmplan.drivers.libvirt.storage import SharedStorage

ANY_HOST = ""


class MigrationRefusal(NamedTuple):
    why: str
    basis: str
    """A checksum of the domain and the hosts at the time. Once it changes, vmplan retries."""


@attrs.frozen(kw_only=True)
class StoredDomain:
    uuid: str
    host: str
    """The domain's last host, which has its local state."""
    xml: str = attrs.field(repr=False)
    resources: Mapping[str, float]
    autostart: bool = False
    extras: tuple[str, ...] = ()
    plugged: tuple[str, ...] = attrs.field(default=(), repr=False)
    """`autostart`, `extras` and `plugged` are as in `Domain`."""
    backing: Mapping[str, str] = attrs.Factory(dict)
    """The backing chains of its images, as libvirt last reported them."""
    stores: frozenset[SharedStorage] = frozenset()
    """The shared storage that the domain used on `host`."""
    fault: str = ""
    """Why `xml` is missing or out of date."""
    undefined: bool = False
    """vmplan itself removed the domain from `host`, as in a preemption."""
    left: Mapping[str, str] = attrs.Factory(dict)
    """The hosts that may have a leftover definition, each with that definition's checksum."""
    refusals: Mapping[str, MigrationRefusal] = attrs.Factory(dict)
    """The migrations that libvirt refused permanently, by target host or `ANY_HOST`."""

    @classmethod
    def of(cls, facts: Facts | None) -> Self | None:
        if facts is None or facts.data is None:
            return None
        data: dict[str, Any] = dict(facts.data)
        data["extras"], data["plugged"] = tuple(data["extras"]), tuple(data["plugged"])
        data["refusals"] = {host: MigrationRefusal(*row) for host, row in data["refusals"].items()}
        data["stores"] = frozenset(SharedStorage(*store) for store in data["stores"])
        return cls(**data)

    @staticmethod
    def uuid_in(facts: Facts | None) -> str | None:
        """Only the UUID. Faster than `of`, for a search through all VMs."""
        return None if facts is None or facts.data is None else str(facts.data["uuid"])

    def as_it_ran(self) -> Definition:
        return definitions.parse(self.xml).with_devices(self.plugged)

    def data(self) -> dict[str, Any]:
        stores = sorted(list(attrs.astuple(store)) for store in self.stores)
        refusals = {host: list(refusal) for host, refusal in self.refusals.items()}
        return attrs.asdict(self, recurse=False) | {"stores": stores, "refusals": refusals}
