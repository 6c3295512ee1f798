"""Where a domain can go with all its state, by migration or by a restart from the database.

Whatever holds a domain back is a `Tie` to some hosts. It can go to those that every tie allows.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Self

import attrs

from vmplan import values
from vmplan.cluster.facts import Facts
from vmplan.drivers.libvirt import definitions
from vmplan.drivers.libvirt.settings import Settings
from vmplan.drivers.libvirt.sightings import Domain, Look, Phase
from vmplan.drivers.libvirt.storage import (
    USUAL_NVRAM,
    USUAL_TPM,
    Kind,
    Part,
    Pool,
    Store,
    stores_of,
)
from vmplan.errors import InputError


@attrs.frozen(kw_only=True)
class Stored:
    """What the database keeps of a domain, as its VM's `Facts.data`."""

    uuid: str
    host: str
    """Where it last was, and so where its local state is."""
    xml: str = attrs.field(repr=False)
    resources: Mapping[str, float]
    autostart: bool = False
    extras: tuple[str, ...] = ()
    """As for a `Domain`."""
    backing: tuple[str, ...] = ()
    """The backing files that it last ran with."""
    stores: frozenset[Store] = frozenset()
    """The shared storage that it used there."""
    fault: str = ""
    """Why `xml` is missing or out of date."""
    undefined: bool = False
    """We took it off that host ourselves, as after a preemption."""

    @classmethod
    def of(cls, facts: Facts | None) -> Self | None:
        if facts is None or facts.data is None:
            return None
        data: dict[str, Any] = dict(facts.data)
        data["extras"], data["backing"] = tuple(data["extras"]), tuple(data["backing"])
        data["stores"] = frozenset(Store(*store) for store in data["stores"])
        return cls(**data)

    def backing_parts(self) -> list[Part]:
        return [Part("backing file", Kind.BACKING, path) for path in self.backing]

    def data(self) -> dict[str, Any]:
        stores = sorted(list(attrs.astuple(store)) for store in self.stores)
        return attrs.asdict(self, recurse=False) | {"stores": stores}


@attrs.frozen
class Tie:
    hosts: Collection[str]
    why: str


def obstacle(ties: Iterable[Tie], host: str) -> str:
    """Why a domain cannot go to a host; empty if it can."""
    return next((tie.why for tie in ties if host not in tie.hosts), "")


class Fleet:
    """The hosts' storage and domains, as they were last seen."""

    def __init__(self, settings: Settings, looks: Mapping[str, Look]) -> None:
        self._settings = settings
        self._looks = looks
        self._shared = {host.id: [*settings.shared, *host.shared] for host in settings.hosts}
        self._hosts = frozenset(self._shared)
        self._stores: dict[str, set[Store]] = {}
        self._sharers: dict[Store, set[str]] = defaultdict(set)
        for host, shared in self._shared.items():
            self._stores[host] = stores_of(self._pools(host), shared)
            for store in self._stores[host]:
                self._sharers[store].add(host)

    def move_ties(self, domain: Domain, stored: Stored) -> list[Tie]:
        host = stored.host
        if domain.definition is None:
            return [Tie({host}, f"its definition cannot be read: {domain.fault}")]
        ties = [Tie({host}, f"its {extra} cannot leave {host}") for extra in domain.extras]
        copied = self.copied(host, domain)
        in_use = domain.live_parts if domain.active else stored.backing_parts()
        for part in dict.fromkeys((*domain.definition.parts, *in_use)):
            if part not in copied and not _sent_with_memory(part, domain):
                ties.append(self._tie(part, host, self._stores[host], self._advice(part, domain)))
            elif part.path not in (USUAL_NVRAM, USUAL_TPM) and not self.shares(host, part):
                ties += self._overwrites(host, domain, part)
        return [*ties, *self._namesakes(domain.name, domain.uuid, host)]

    def restart_ties(self, name: str, stored: Stored) -> list[Tie]:
        host = stored.host
        if stored.fault:
            ties = [Tie({host}, f"its definition on {host} could not be read: {stored.fault}")]
        else:
            ties = [Tie({host}, f"its {extra} would stay on {host}") for extra in stored.extras]
            # A path may have been added to `shared` since the host was lost.
            shared = self._shared.get(host, self._settings.shared)
            stores = stored.stores | stores_of(self._pools(host), shared)
            parts = *definitions.parse(stored.xml).parts, *stored.backing_parts()
            ties += [self._tie(part, host, stores) for part in parts]
        if host in self._looks and not stored.undefined and any(len(t.hosts) == 1 for t in ties):
            # It was reinstalled, or the domain had moved on: what is there is blank or stale.
            there = self._looks[host].domains.get(name)
            if there is None or there.uuid != stored.uuid:
                ties.insert(0, Tie((), f"its state was on {host}, which no longer has the domain"))
        return [*ties, *self._namesakes(name, stored.uuid, host)]

    def copied(self, host: str, domain: Domain) -> list[Part]:
        """The disks that a migration copies."""
        if not self._settings.copies_disks(domain.name):
            return []
        disks = [part for part in domain.live_parts if part.kind is Kind.DISK]
        return [part for part in disks if not self.shares(host, part)]

    def shares(self, host: str, part: Part) -> bool:
        return any(store.holds(part) for store in self._stores[host])

    def stored(self, host: str, domain: Domain, before: Stored | None = None) -> Stored:
        definition = domain.definition
        if before is not None and before.uuid != domain.uuid:
            before = None
        backing = _backing(domain, before)
        parts = [*(definition.parts if definition else ()), *backing]
        return Stored(
            uuid=domain.uuid,
            host=host,
            xml=definition.xml if definition else before.xml if before else "",
            resources=dict(domain.resources),
            autostart=domain.autostart,
            extras=domain.extras,
            backing=tuple(part.path for part in backing),
            stores=frozenset(s for s in self._stores[host] if any(map(s.holds, parts))),
            fault=domain.fault,
        )

    def facts(self, host: str, domain: Domain, before: Stored | None = None) -> Facts:
        """Of a domain on a host that answers."""
        stored = self.stored(host, domain, before)
        hosts, why = self._allowed(self.move_ties(domain, stored))
        try:
            return Facts(
                data=stored.data(),
                resources=domain.resources,
                hosts=hosts,
                reason=why,
                immovable=why if hosts == [host] else "",
                rebalance=not self.copied(host, domain),
            )
        except InputError as error:  # As JSON, a definition is longer, and may pass the limit.
            if domain.definition is None:
                raise
            return self.facts(host, attrs.evolve(domain, definition=None, fault=str(error)), before)

    def restart_facts(self, name: str, stored: Stored) -> Facts:
        """Of a domain that has no host, or whose host does not answer."""
        hosts, why = self._allowed(self.restart_ties(name, stored))
        return Facts(data=stored.data(), resources=stored.resources, hosts=hosts, reason=why)

    def _allowed(self, ties: list[Tie]) -> tuple[list[str] | None, str]:
        binding = [tie for tie in ties if not self._hosts.issubset(tie.hosts)]
        if not binding:
            return None, ""
        hosts = self._hosts.intersection(*(tie.hosts for tie in binding))
        return sorted(hosts), values.remark("; ".join(dict.fromkeys(t.why for t in binding)))

    def _tie(self, part: Part, host: str, stores: Iterable[Store], advice: str = "") -> Tie:
        hosts = {host}.union(*(self._sharers[store] for store in stores if store.holds(part)))
        if len(hosts) == 1:
            return Tie(hosts, f"its {part} is local to {host}{advice}")
        return Tie(hosts, f"its {part} is shared only by {values.some(sorted(hosts))}")

    def _advice(self, part: Part, domain: Domain) -> str:
        copies = part.kind is Kind.DISK and self._settings.copies_disks(domain.name)
        if copies or part.kind in (Kind.NVRAM, Kind.TPM):
            return ", and moves only while the guest runs with it"
        if part.kind is Kind.DISK:
            return ", and no entry of `shared` or `copy_disks` covers it"
        return ", and no entry of `shared` covers it" if part.path else ""

    def _namesakes(self, name: str, uuid: str, host: str) -> Iterator[Tie]:
        for other, domain in self._by_name.get(name, ()):
            if other == host:
                continue
            if domain.uuid != uuid:
                yield Tie(self._hosts - {other}, f"{other} has another domain of that name")
            elif domain.extras:
                # A start there would put that old memory over a newer disk.
                why = f"{other} has an old copy of it, with its {domain.extras[0]}"
                yield Tie(self._hosts - {other}, why)

    def _overwrites(self, host: str, domain: Domain, part: Part) -> Iterator[Tie]:
        """A migration writes a local part to the same path on the target, whatever is there."""
        for other, user in self._by_path.get((part.pool, part.path), ()):
            if other != host and user.uuid != domain.uuid:
                why = f"its {part} would overwrite that of {user.name} on {other}"
                yield Tie(self._hosts - {other}, why)
        for store, others in self._sharers.items():
            if others and store.holds(part):
                why = f"its {part} is local to {host}, but shared on {values.some(sorted(others))}"
                yield Tie(self._hosts - others, why)

    def _pools(self, host: str) -> list[Pool]:
        return list(self._looks[host].pools) if host in self._looks else []

    @functools.cached_property
    def _by_name(self) -> dict[str, list[tuple[str, Domain]]]:
        index = defaultdict(list)
        for host, look in self._looks.items():
            for domain in look.domains.values():
                index[domain.name].append((host, domain))
        return index

    @functools.cached_property
    def _by_path(self) -> dict[tuple[str, str], list[tuple[str, Domain]]]:
        index = defaultdict(list)
        for copies in self._by_name.values():
            for host, domain in copies:
                defined = domain.definition.parts if domain.definition else ()
                for key in {(part.pool, part.path) for part in (*defined, *domain.live_parts)}:
                    index[key].append((host, domain))
        return index


def _backing(domain: Domain, before: Stored | None) -> list[Part]:
    """Those of a domain that is off are the ones that it last ran with, if its disks still are."""
    if domain.active or domain.definition is None or before is None or not before.backing:
        return [part for part in domain.live_parts if part.kind is Kind.BACKING and not part.pool]
    disks = {part for part in definitions.parse(before.xml).parts if part.device}
    return before.backing_parts() if disks.issubset(domain.definition.parts) else []


def _sent_with_memory(part: Part, domain: Domain) -> bool:
    """The target writes them to its files when the guest runs on, so a paused one will not do."""
    if part.kind not in (Kind.NVRAM, Kind.TPM) or domain.phase not in (Phase.RUNNING, Phase.MOVING):
        return False
    if part.path == USUAL_NVRAM:  # Only the running domain's XML has the real path.
        return any(live.kind is Kind.NVRAM for live in domain.live_parts)
    return part in domain.live_parts
