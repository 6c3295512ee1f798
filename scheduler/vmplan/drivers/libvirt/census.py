"""The hosts' last looks as one inventory. Every domain that runs is in it, as a VM or not."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import attrs

from vmplan import values
from vmplan.cluster.facts import Unmanaged
from vmplan.cluster.vm import VM
from vmplan.drivers.libvirt.settings import Settings
from vmplan.drivers.libvirt.sightings import Domain, Look, Phase
from vmplan.drivers.libvirt.stored import Stored
from vmplan.errors import InputError

_RANKS = {Phase.OFF: 0, Phase.MOVING: 1}


@attrs.frozen(kw_only=True)
class Books:
    """What the controller has on record."""

    stored: Mapping[str, Stored | None]
    """For each known VM."""
    homes: Mapping[str, str]
    """The host of each VM that is confirmed on one."""
    parked: Collection[str] = ()
    fenced: Collection[str] = ()
    decommissioned: Collection[str] = ()


class Census:
    def __init__(self, looks: Mapping[str, Look], books: Books, settings: Settings) -> None:
        self._books = books
        hosts = [host for host in looks if host not in books.decommissioned]
        self._in_sight = set(hosts).difference(books.fenced)
        self.running: dict[str, list[VM]] = {host: [] for host in hosts}
        self.off: dict[str, list[VM]] = {host: [] for host in hosts}
        self.unmanaged: dict[str, list[Unmanaged]] = {host: [] for host in hosts}
        self.found: dict[str, tuple[str, Domain]] = {}
        """The copy that is each VM, with its host."""
        self.copies: list[dict[str, Domain]] = []
        """By host, the copies of each UUID that is on several, unless it is excluded."""

        by_name: dict[str, dict[str, Domain]] = defaultdict(dict)
        by_uuid: dict[str, dict[str, Domain]] = defaultdict(dict)
        for host, look in looks.items():
            for domain in look.domains.values():
                if not settings.excludes(domain.name):
                    by_uuid[domain.uuid][host] = domain
        owners = {stored.uuid: vm for vm, stored in books.stored.items() if stored}
        # One that was renamed may be on record under its old name too, without a host.
        owners |= {s.uuid: vm for vm, s in books.stored.items() if s and vm in books.homes}
        for host in hosts:
            for domain in looks[host].domains.values():
                if settings.excludes(domain.name):
                    if domain.active:
                        why = "it runs there, and the settings exclude it"
                        self._leave(host, domain, why, excluded=True)
                    elif host in self._in_sight:
                        why = "it is off there, and the settings exclude it (move it by hand)"
                        self._leave(host, attrs.evolve(domain, resources={}), why, excluded=True)
                    continue
                owner = owners.get(domain.uuid)
                name = self._name_of(by_uuid[domain.uuid], owner)
                booked = books.homes.get(domain.name) == host
                if why := _unfit(domain):
                    self._leave(host, domain, why)
                elif booked or name in (None, domain.name) or (domain.active and owner is None):
                    by_name[domain.name][host] = domain
                elif domain.active:
                    self._leave(host, domain, f"it is a copy of {name}, with the same UUID")
                elif host in self._in_sight:
                    why = f"it is a stopped copy of {name}, with the same UUID"
                    self._leave(host, attrs.evolve(domain, resources={}), why)
        self.copies.extend(copies for copies in by_uuid.values() if len(copies) > 1)
        for name, copies in by_name.items():
            self._count(name, copies)

    def _name_of(self, copies: Mapping[str, Domain], owner: str | None) -> str | None:
        """The one VM that a UUID can be, whatever its copies are called. `owner` is on record."""
        home = self._books.homes.get(owner or "")
        if owner is not None and home not in self._in_sight:
            return owner
        hosts = sorted(self._in_sight.intersection(copies))
        best = max(hosts, key=lambda host: (host == home, copies[host].active), default=None)
        return None if best is None else copies[best].name

    def _count(self, name: str, copies: Mapping[str, Domain]) -> None:
        stored = self._books.stored.get(name)
        uuid = stored and stored.uuid
        if (home := self._choose(name, copies)) is not None:
            self.found[name] = home, copies[home]
            uuid = copies[home].uuid
        for host, domain in copies.items():
            if uuid is not None and domain.uuid != uuid:
                if domain.active or host in self._in_sight:
                    self._leave(host, domain, "another domain has its name; rename one of them")
            elif host == home or domain.phase is Phase.RUNNING:
                listed = self.running if domain.active else self.off
                listed[host].append(VM(name, domain.resources))
            elif domain.phase is Phase.PAUSED:
                # As a second copy it would become the VM when that one's host is lost.
                self._leave(host, domain, "a copy that is paused")

    def _choose(self, name: str, copies: Mapping[str, Domain]) -> str | None:
        """The host whose copy is the VM: one that is active, or else the one on record."""
        books = self._books
        stored, home = books.stored.get(name), books.homes.get(name)
        candidates = {h: d for h, d in copies.items() if h in self._in_sight}
        own = {h: d for h, d in candidates.items() if stored is None or d.uuid == stored.uuid}
        if home in self._in_sight:
            candidates = own or candidates  # If its own is gone, it was replaced by hand.
        elif name in books.stored:
            # A leftover definition must not pass for a VM that waits, or whose host is out of
            # sight. But one that was off when its host was fenced is back with that host.
            last = stored.host if stored and name in books.parked else None
            candidates = {h: d for h, d in own.items() if d.phase is Phase.RUNNING or h == last}

        def rank(host: str) -> tuple[int, bool, bool, bool]:
            domain = candidates[host]
            return _RANKS.get(domain.phase, 2), host == home, bool(domain.extras), domain.autostart

        return max(sorted(candidates), key=rank, default=None)

    def _leave(self, host: str, domain: Domain, why: str, *, excluded: bool = False) -> None:
        name = domain.name
        # Under a VM's ID, it would keep that VM in the books, and bar it from starting or moving.
        # That is wanted only of a namesake that runs.
        clashes = name in self._books.homes if excluded else not domain.active
        if clashes or _bad_name(name) or (not excluded and _unfit(domain)):
            name = f"{values.printable(name)[:200]} ({domain.uuid})"
        self.unmanaged[host].append(
            Unmanaged(name, domain.resources, reason=why, excluded=excluded)
        )


def _unfit(domain: Domain) -> str:
    """Why a domain cannot be a VM; empty if it can."""
    no_size = "" if any(domain.resources.values()) else f"{domain.name} has no size"
    return _bad_name(domain.name) or no_size


def _bad_name(name: str) -> str:
    try:
        values.name(name, "its name")
    except InputError as error:
        return str(error)
    return ""
