"""Decides which hosts a domain can reach with all its state, by migration or by a restart.

Each thing that limits a domain, such as a local disk, is a `Constraint`. The domain can go to the
hosts that every constraint allows.
"""

import functools
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

import attrs

from vmplan import values
from vmplan.cluster.facts import Facts
from vmplan.cluster.hardware import CELLS
from vmplan.drivers.libvirt import images
from vmplan.drivers.libvirt.archive import digest
from vmplan.drivers.libvirt.definitions import Definition
from vmplan.drivers.libvirt.observation import Domain, Extra, HostInfo, Phase
from vmplan.drivers.libvirt.old_copies import OldCopy, Place
from vmplan.drivers.libvirt.settings import LibvirtSettings
from vmplan.drivers.libvirt.storage import Part, PartKind, SharedStorage, StoragePool, stores_of
from vmplan.drivers.libvirt.stored import ANY_HOST, StoredDomain
from vmplan.errors import InputError

_REMEDIES: Mapping[str, str] = {
    Extra.SAVE: "start it first, or discard that memory with `virsh managedsave-remove`",
    Extra.SNAPSHOTS: "`virsh snapshot-delete` removes one for good",
    Extra.CHECKPOINTS: "`virsh checkpoint-delete` removes one, which ends its backup chain",
}
_CHAIN_ADVICE = " (start it once, put the folder in a storage pool, or list the chain in its XML)"


@attrs.frozen
class Constraint:
    hosts: Collection[str]
    why: str


def obstacle(constraints: Iterable[Constraint], host: str) -> str:
    """Why a domain cannot go to `host`, or empty if it can."""
    return next((constraint.why for constraint in constraints if host not in constraint.hosts), "")


class Mobility:
    """Answers where domains can move, from the hosts' storage and domains as last polled."""

    def __init__(
        self,
        settings: LibvirtSettings,
        infos: Mapping[str, HostInfo],
        old_copies: Mapping[Place, OldCopy] | None = None,
    ) -> None:
        self._settings = settings
        self._old_copies = old_copies or {}
        self._infos = infos
        self._shared = {host.id: [*settings.shared, *host.shared] for host in settings.hosts}
        self._hosts = frozenset(self._shared)
        self._stores: dict[str, set[SharedStorage]] = {}
        self._hosts_sharing: dict[SharedStorage, set[str]] = defaultdict(set)
        for host, shared in self._shared.items():
            self._stores[host] = stores_of(self._pools(host), shared)
            for store in self._stores[host]:
                self._hosts_sharing[store].add(host)

    def move_constraints(self, domain: Domain, stored: StoredDomain) -> list[Constraint]:
        """What limits a migration of the domain from `stored.host`."""
        host, definition = stored.host, domain.definition
        if definition is None:
            return [Constraint({host}, f"its definition cannot be read: {domain.fault}")]
        found = [
            Constraint({host}, f"its {extra} cannot leave {host} ({_REMEDIES[extra]})")
            for extra in domain.extras
        ]
        copied = self.copied(host, domain)
        shown = *definition.parts, *domain.live_parts
        for part in dict.fromkeys((*shown, *_backing_parts(stored.backing, shown))):
            if part not in copied and not _sent_with_memory(part, domain):
                advice = self._advice(part, domain)
                found.append(self._storage_constraint(part, host, self._stores[host], advice))
            elif not part.at_default_path and not self.shares(host, part):
                found += self._overwrites(host, domain, part)
        # Advice on backing chains is useless if the domain cannot leave anyway.
        if not any(set(each.hosts) == {host} for each in found):
            found += _unknown_chains(definition, stored, _CHAIN_ADVICE)
        for target, refusal in stored.refusals.items():
            allowed = {host} if target == ANY_HOST else self._hosts - {target}
            found.append(Constraint(allowed, refusal.why))
        found += self._name_conflicts(domain.name, domain.uuid, host)
        for other, copy in self._by_name.get(domain.name, ()):
            if other != host and copy.uuid == domain.uuid and not (copy.active or copy.extras):
                found.append(self._avoid(other, f"{other} has a stopped copy of it"))
        return found

    def restart_constraints(self, name: str, stored: StoredDomain) -> list[Constraint]:
        """What limits a restart of the domain from its stored definition."""
        host = stored.host
        if stored.fault:
            why = f"its definition on {host} could not be read: {stored.fault}"
            found = [Constraint({host}, why)]
        else:
            found = [Constraint({host}, f"its {e} would stay on {host}") for e in stored.extras]
            # A path may have been added to `shared` since the host was lost.
            shared = self._shared.get(host, self._settings.shared)
            stores = stored.stores | stores_of(self._pools(host), shared)
            definition = stored.as_it_ran()
            parts = *definition.parts, *_backing_parts(stored.backing, definition.parts)
            found += [self._storage_constraint(part, host, stores) for part in parts]
            found += _unknown_chains(definition, stored)
        has_local_state = any(len(each.hosts) == 1 for each in found)
        if has_local_state and host in self._infos and not stored.undefined:
            # If the host lacks the domain, it was reinstalled or the domain moved away. The
            # files there are then blank or stale.
            existing = self._infos[host].domains.get(name)
            if existing is None or existing.uuid != stored.uuid:
                why = f"its state was on {host}, which no longer has the domain"
                found.insert(0, Constraint((), why))
        return [*found, *self._name_conflicts(name, stored.uuid, host)]

    def copied(self, host: str, domain: Domain) -> list[Part]:
        """The local disks that a live migration would copy."""
        if not self._settings.copies_disks(domain.name):
            return []
        disks = [part for part in domain.live_parts if part.kind is PartKind.DISK]
        return [part for part in disks if not self.shares(host, part)]

    def shares(self, host: str, part: Part) -> bool:
        return any(store.holds(part) for store in self._stores[host])

    def stored(self, host: str, domain: Domain, before: StoredDomain | None = None) -> StoredDomain:
        definition = domain.definition
        if before is not None and before.uuid != domain.uuid:
            before = None
        backing = dict(before.backing) if before else {}
        parts = list(domain.live_parts)
        xml = before.xml if before else ""
        if definition is not None:
            xml = definition.xml
            ends = *definition.open_ends, *definition.with_devices(domain.plugged).open_ends
            backing, _ = images.follow(ends, {**backing, **domain.backing})
            parts += definition.parts
        parts += _backing_parts(backing, ())
        return StoredDomain(
            uuid=domain.uuid,
            host=host,
            xml=xml,
            resources=dict(domain.resources),
            autostart=domain.autostart,
            extras=domain.extras,
            plugged=domain.plugged if definition else (),
            backing=backing,
            stores=frozenset(s for s in self._stores[host] if any(map(s.holds, parts))),
            fault=domain.fault,
            left=self._leftovers(host, domain, before) if before else {},
            refusals={
                target: refusal
                for target, refusal in (before.refusals if before else {}).items()
                if refusal.basis == self.basis(host, domain, target)
            },
        )

    def basis(self, host: str, domain: Domain, target: str) -> str:
        """A checksum of everything that libvirt's refusal of a migration may depend on."""
        infos = [self._infos[each] for each in (host, target) if each in self._infos]
        hosts = [(info.connection, sorted(map(repr, info.pools))) for info in infos]
        xml = domain.definition and domain.definition.xml
        return digest(repr((host, hosts, xml, domain.active, domain.live_parts, domain.plugged)))

    def other_user(self, place: Place, uuid: str) -> Domain | None:
        """A domain with a different UUID that uses this file on this host."""
        host, location = place
        users = self._by_location.get(location, ())
        return next((user for at, user in users if at == host and user.uuid != uuid), None)

    def facts(self, host: str, domain: Domain, before: StoredDomain | None = None) -> Facts:
        """The facts of a domain on a reachable host."""
        stored = self.stored(host, domain, before)
        hosts, why = self._allowed(self.move_constraints(domain, stored))
        try:
            return Facts(
                data=stored.data(),
                resources=domain.resources,
                hosts=hosts,
                reason=why,
                immovable=why if hosts == [host] else "",
                rebalance=not self.copied(host, domain),
                allocation={CELLS: domain.cells},
            )
        except InputError as error:  # Escaped as JSON, the XML may exceed the size limit.
            if domain.definition is None:
                raise
            return self.facts(host, attrs.evolve(domain, definition=None, fault=str(error)), before)

    def restart_facts(self, name: str, stored: StoredDomain) -> Facts:
        """The facts of a domain that has no host, or whose host is unreachable."""
        hosts, why = self._allowed(self.restart_constraints(name, stored))
        return Facts(data=stored.data(), resources=stored.resources, hosts=hosts, reason=why)

    def _allowed(self, constraints: list[Constraint]) -> tuple[list[str] | None, str]:
        binding = [each for each in constraints if not self._hosts.issubset(each.hosts)]
        if not binding:
            return None, ""
        hosts = self._hosts.intersection(*(each.hosts for each in binding))
        return sorted(hosts), values.remark("; ".join(dict.fromkeys(each.why for each in binding)))

    def _avoid(self, host: str, why: str) -> Constraint:
        return Constraint(self._hosts - {host}, why)

    def _storage_constraint(
        self, part: Part, host: str, stores: Iterable[SharedStorage], advice: str = ""
    ) -> Constraint:
        hosts = {host}.union(*(self._hosts_sharing[store] for store in stores if store.holds(part)))
        if len(hosts) == 1:
            return Constraint(hosts, f"its {part} is local to {host}{advice}")
        return Constraint(hosts, f"its {part} is shared only by {values.some(sorted(hosts))}")

    def _advice(self, part: Part, domain: Domain) -> str:
        copies = part.kind is PartKind.DISK and self._settings.copies_disks(domain.name)
        if copies or part.kind in (PartKind.NVRAM, PartKind.TPM):
            return ", and moves only while the guest runs with it (start or resume it)"
        if part.kind is PartKind.DISK:
            return ", and no entry of `shared` or `copy_disks` covers it"
        return ", and no entry of `shared` covers it" if part.path else " (detach it first)"

    def _leftovers(self, host: str, domain: Domain, before: StoredDomain) -> dict[str, str]:
        left = {**before.left, before.host: digest(before.xml)}
        return {
            other: checksum
            for other, checksum in left.items()
            if other != host
            and (other not in self._infos or domain.name in self._infos[other].domains)
        }

    def _name_conflicts(self, name: str, uuid: str, host: str) -> Iterator[Constraint]:
        for other, domain in self._by_name.get(name, ()):
            if other == host:
                continue
            if domain.uuid != uuid:
                yield self._avoid(other, f"{other} has another domain of that name (rename one)")
            elif domain.extras:
                # Starting there would restore old memory on top of a newer disk.
                why = f"{other} has an old copy of it, with its {domain.extras[0]}"
                yield self._avoid(other, why)

    def _overwrites(self, host: str, domain: Domain, part: Part) -> Iterator[Constraint]:
        """Rule out the hosts where migrating a local file would overwrite something."""
        for other in sorted(self._infos.keys() - {host}):
            if user := self.other_user((other, part.location), domain.uuid):
                why = f"its {part} would overwrite that of {user.name} on {other}"
                yield self._avoid(other, why)
            elif part.kind is PartKind.DISK and (why := self._why_no_copy(other, domain, part)):
                yield self._avoid(other, why)
        for store, others in self._hosts_sharing.items():
            if others and store.holds(part):
                why = f"its {part} is local to {host}, but shared on {values.some(sorted(others))}"
                yield Constraint(self._hosts - others, why)

    def _why_no_copy(self, target: str, domain: Domain, disk: Part) -> str:
        """Why a disk may not be copied to `target`, or empty if nothing there would be lost."""
        info, location = self._infos[target], disk.location
        if images.pool_of(location, info.pools) is None:
            folder = posixpath.dirname(location)
            return f"{target} has no active storage pool {folder} to copy its disk to (start one)"
        if location not in info.volumes:
            return ""  # Not polled yet. The poll right before a move always checks.
        if (volume := info.volumes[location]) is None:
            return f"{target} cannot tell whether it has {location} (try `virsh pool-refresh`)"
        if not volume.exists or volume.blank:
            return ""
        old = self._old_copies.get((target, location))
        if old and old.uuid == domain.uuid and old.untouched(volume):
            # A domain with an unknown backing chain might use the old copy as a backing file.
            others = [each for each in info.domains.values() if each.uuid != domain.uuid]
            if all(_chain_is_known(each) for each in others):
                return ""
        return f"a copy of its disk would overwrite {location} on {target} (move that file away)"

    def _pools(self, host: str) -> list[StoragePool]:
        return list(self._infos[host].pools) if host in self._infos else []

    @functools.cached_property
    def _by_name(self) -> dict[str, list[tuple[str, Domain]]]:
        index = defaultdict(list)
        for host, info in self._infos.items():
            for domain in info.domains.values():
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


def _aliases(location: str, pools: list[StoragePool]) -> set[str]:
    """The names of a volume: by its path, and by its pool."""
    if (pool := images.pool_of(location, pools)) is None:
        return {location}
    name = posixpath.basename(location)
    return {location, posixpath.join(pool.path, name), posixpath.join(pool.name, name)}


def _backing_parts(backing: Mapping[str, str], shown: Iterable[Part]) -> list[Part]:
    """The backing files that are not already in `shown`."""
    paths = set(backing.values()) - {"", *(part.location for part in shown)}
    return [Part("backing file", PartKind.BACKING, path) for path in sorted(paths)]


def _unknown_chains(
    definition: Definition, stored: StoredDomain, advice: str = ""
) -> list[Constraint]:
    """Keep the domain on its host if one of its images may have an unknown backing file."""
    _, lost = images.follow(definition.open_ends, stored.backing)
    unknown = f"has a backing file on {stored.host}{advice}"
    return [Constraint({stored.host}, f"libvirt cannot tell whether {i} {unknown}") for i in lost]


def _chain_is_known(domain: Domain) -> bool:
    definition = domain.definition
    return definition is not None and not images.follow(definition.open_ends, domain.backing)[1]


def _sent_with_memory(part: Part, domain: Domain) -> bool:
    """Whether a live migration carries this NVRAM or TPM along with the guest's memory.

    The target writes that state to its files only when the guest resumes, so a paused guest does
    not qualify.
    """
    if part.kind not in (PartKind.NVRAM, PartKind.TPM) or domain.phase not in (
        Phase.RUNNING,
        Phase.MOVING,
    ):
        return False
    if part.kind is PartKind.NVRAM and part.at_default_path:
        # Only the running domain's XML has the real path.
        return any(live.kind is PartKind.NVRAM for live in domain.live_parts)
    return part in domain.live_parts
