"""Where a domain can go with all its state, by migration or by a restart from the database.

Whatever holds a domain back is a `Tie` to some hosts. It can go to those that every tie allows.
"""

import functools
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

import attrs

from vmplan import values
from vmplan.cluster.facts import Facts
from vmplan.drivers.libvirt import images
from vmplan.drivers.libvirt.archive import digest
from vmplan.drivers.libvirt.definitions import Definition
from vmplan.drivers.libvirt.old_copies import OldCopy, Place
from vmplan.drivers.libvirt.settings import Settings
from vmplan.drivers.libvirt.sightings import Domain, Extra, Look, Phase
from vmplan.drivers.libvirt.storage import (
    USUAL_NVRAM,
    USUAL_TPM,
    Kind,
    Part,
    Pool,
    Store,
    stores_of,
)
from vmplan.drivers.libvirt.stored import ANY_HOST, Stored
from vmplan.errors import InputError

_REMEDIES: Mapping[str, str] = {
    Extra.SAVE: "start it first, or discard that memory with `virsh managedsave-remove`",
    Extra.SNAPSHOTS: "`virsh snapshot-delete` removes one for good",
    Extra.CHECKPOINTS: "`virsh checkpoint-delete` removes one, which ends its backup chain",
}
_TELL_CHAIN = " (start it once, put the folder in a storage pool, or list the chain in its XML)"


@attrs.frozen
class Tie:
    hosts: Collection[str]
    why: str


def obstacle(ties: Iterable[Tie], host: str) -> str:
    """Why a domain cannot go to a host; empty if it can."""
    return next((tie.why for tie in ties if host not in tie.hosts), "")


class Fleet:
    """The hosts' storage and domains, as they were last seen."""

    def __init__(
        self,
        settings: Settings,
        looks: Mapping[str, Look],
        old_copies: Mapping[Place, OldCopy] | None = None,
    ) -> None:
        self._settings = settings
        self._old_copies = old_copies or {}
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
        host, definition = stored.host, domain.definition
        if definition is None:
            return [Tie({host}, f"its definition cannot be read: {domain.fault}")]
        ties = [
            Tie({host}, f"its {extra} cannot leave {host} ({_REMEDIES[extra]})")
            for extra in domain.extras
        ]
        copied = self.copied(host, domain)
        shown = *definition.parts, *domain.live_parts
        for part in dict.fromkeys((*shown, *_backing_parts(stored.backing, shown))):
            if part not in copied and not _sent_with_memory(part, domain):
                ties.append(self._tie(part, host, self._stores[host], self._advice(part, domain)))
            elif part.path not in (USUAL_NVRAM, USUAL_TPM) and not self.shares(host, part):
                ties += self._overwrites(host, domain, part)
        if not any(set(tie.hosts) == {host} for tie in ties):  # Else the remedy would not help.
            ties += _untold(definition, stored, _TELL_CHAIN)
        for target, refusal in stored.refusals.items():
            ties.append(Tie({host} if target == ANY_HOST else self._hosts - {target}, refusal.why))
        ties += self._namesakes(domain.name, domain.uuid, host)
        for other, copy in self._by_name.get(domain.name, ()):
            if other != host and copy.uuid == domain.uuid and not (copy.active or copy.extras):
                ties.append(Tie(self._hosts - {other}, f"{other} has a stopped copy of it"))
        return ties

    def restart_ties(self, name: str, stored: Stored) -> list[Tie]:
        host = stored.host
        if stored.fault:
            ties = [Tie({host}, f"its definition on {host} could not be read: {stored.fault}")]
        else:
            ties = [Tie({host}, f"its {extra} would stay on {host}") for extra in stored.extras]
            # A path may have been added to `shared` since the host was lost.
            shared = self._shared.get(host, self._settings.shared)
            stores = stored.stores | stores_of(self._pools(host), shared)
            definition = stored.as_it_ran()
            parts = *definition.parts, *_backing_parts(stored.backing, definition.parts)
            ties += [self._tie(part, host, stores) for part in parts]
            ties += _untold(definition, stored)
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
        backing = dict(before.backing) if before else {}
        parts = list(domain.live_parts)
        if definition is not None:
            ends = *definition.open_ends, *definition.with_devices(domain.plugged).open_ends
            backing, _ = images.follow(ends, {**backing, **domain.backing})
            parts += definition.parts
        parts += _backing_parts(backing, ())
        return Stored(
            uuid=domain.uuid,
            host=host,
            xml=definition.xml if definition else before.xml if before else "",
            resources=dict(domain.resources),
            autostart=domain.autostart,
            extras=domain.extras,
            plugged=domain.plugged if definition else (),
            backing=backing,
            stores=frozenset(s for s in self._stores[host] if any(map(s.holds, parts))),
            fault=domain.fault,
            left=self._left(host, domain, before) if before else {},
            refusals={
                target: refusal
                for target, refusal in (before.refusals if before else {}).items()
                if refusal.basis == self.basis(host, domain, target)
            },
        )

    def basis(self, host: str, domain: Domain, target: str) -> str:
        """A checksum of what libvirt's refusal of a migration may rest on."""
        looks = [self._looks[each] for each in (host, target) if each in self._looks]
        hosts = [(look.connection, sorted(map(repr, look.pools))) for look in looks]
        xml = domain.definition and domain.definition.xml
        return digest(repr((host, hosts, xml, domain.active, domain.live_parts, domain.plugged)))

    def other_user(self, place: Place, uuid: str) -> Domain | None:
        """A domain with another UUID that uses a file on a host."""
        host, location = place
        users = self._by_location.get(location, ())
        return next((user for at, user in users if at == host and user.uuid != uuid), None)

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
            return ", and moves only while the guest runs with it (start or resume it)"
        if part.kind is Kind.DISK:
            return ", and no entry of `shared` or `copy_disks` covers it"
        return ", and no entry of `shared` covers it" if part.path else " (detach it first)"

    def _left(self, host: str, domain: Domain, before: Stored) -> dict[str, str]:
        left = {**before.left, before.host: digest(before.xml)}
        return {
            other: checksum
            for other, checksum in left.items()
            if other != host
            and (other not in self._looks or domain.name in self._looks[other].domains)
        }

    def _namesakes(self, name: str, uuid: str, host: str) -> Iterator[Tie]:
        for other, domain in self._by_name.get(name, ()):
            if other == host:
                continue
            if domain.uuid != uuid:
                yield Tie(
                    self._hosts - {other}, f"{other} has another domain of that name (rename one)"
                )
            elif domain.extras:
                # A start there would put that old memory over a newer disk.
                why = f"{other} has an old copy of it, with its {domain.extras[0]}"
                yield Tie(self._hosts - {other}, why)

    def _overwrites(self, host: str, domain: Domain, part: Part) -> Iterator[Tie]:
        """A migration writes a local part to the same path on the target, whatever is there."""
        for other in sorted(self._looks.keys() - {host}):
            if user := self.other_user((other, part.location), domain.uuid):
                why = f"its {part} would overwrite that of {user.name} on {other}"
                yield Tie(self._hosts - {other}, why)
            elif part.kind is Kind.DISK and (why := self._no_place(other, domain, part)):
                yield Tie(self._hosts - {other}, why)
        for store, others in self._sharers.items():
            if others and store.holds(part):
                why = f"its {part} is local to {host}, but shared on {values.some(sorted(others))}"
                yield Tie(self._hosts - others, why)

    def _no_place(self, target: str, domain: Domain, disk: Part) -> str:
        """Why a disk may not be copied to a host; empty if nothing there can be lost."""
        look, location = self._looks[target], disk.location
        if images.pool_of(location, look.pools) is None:
            folder = posixpath.dirname(location)
            return f"{target} has no active storage pool {folder} to copy its disk to (start one)"
        if location not in look.volumes:
            return ""  # The look just before a move always asks.
        if (volume := look.volumes[location]) is None:
            return f"{target} cannot tell whether it has {location} (try `virsh pool-refresh`)"
        if not volume.exists or volume.blank:
            return ""
        old = self._old_copies.get((target, location))
        if old and old.uuid == domain.uuid and old.untouched(volume):
            # A guest whose chain is not known may have been built on it.
            others = [each for each in look.domains.values() if each.uuid != domain.uuid]
            if all(_chain_is_known(each) for each in others):
                return ""
        return f"a copy of its disk would overwrite {location} on {target} (move that file away)"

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
    def _by_location(self) -> dict[str, list[tuple[str, Domain]]]:
        index = defaultdict(list)
        for copies in self._by_name.values():
            for host, domain in copies:
                defined = domain.definition.parts if domain.definition else ()
                used = {part.location for part in (*defined, *domain.live_parts)}
                for location in used.union(domain.backing.values()):
                    for alias in _aliases(location, self._pools(host)):
                        index[alias].append((host, domain))
        return index


def _aliases(location: str, pools: list[Pool]) -> set[str]:
    """A volume can be named by its path, or by its pool."""
    if (pool := images.pool_of(location, pools)) is None:
        return {location}
    name = posixpath.basename(location)
    return {location, posixpath.join(pool.path, name), posixpath.join(pool.name, name)}


def _backing_parts(backing: Mapping[str, str], shown: Iterable[Part]) -> list[Part]:
    """The backing files that are not among some parts already."""
    paths = set(backing.values()) - {"", *(part.location for part in shown)}
    return [Part("backing file", Kind.BACKING, path) for path in sorted(paths)]


def _untold(definition: Definition, stored: Stored, advice: str = "") -> list[Tie]:
    _, lost = images.follow(definition.open_ends, stored.backing)
    why = "libvirt cannot tell whether {} has a backing file on {}{}"
    return [Tie({stored.host}, why.format(image, stored.host, advice)) for image in lost]


def _chain_is_known(domain: Domain) -> bool:
    definition = domain.definition
    return definition is not None and not images.follow(definition.open_ends, domain.backing)[1]


def _sent_with_memory(part: Part, domain: Domain) -> bool:
    """The target writes them to its files when the guest runs on, so a paused one will not do."""
    if part.kind not in (Kind.NVRAM, Kind.TPM) or domain.phase not in (Phase.RUNNING, Phase.MOVING):
        return False
    if part.path == USUAL_NVRAM:  # Only the running domain's XML has the real path.
        return any(live.kind is Kind.NVRAM for live in domain.live_parts)
    return part in domain.live_parts
