"""The hosts' last looks as one inventory. Every domain that runs is in it, as a VM or not."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import attrs

from vmplan import values
from vmplan.cluster.facts import Unmanaged
from vmplan.cluster.vm import VM
from vmplan.drivers.libvirt.mobility import Stored
from vmplan.drivers.libvirt.settings import Settings
from vmplan.drivers.libvirt.sightings import Domain, Look, Phase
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
                excluded = settings.excludes(domain.name)
                if not excluded:
                    by_uuid[domain.uuid][host] = domain
                if host in books.decommissioned:
                    continue
                if excluded:
                    if domain.active:
                        why = "it runs there, and the settings exclude it"
                        self._leave(host, domain, why, excluded=True)
                elif why := _unfit(domain):
                    self._leave(host, domain, why)
                else:
                    by_name[domain.name][host] = domain
        self.copies.extend(copies for copies in by_uuid.values() if len(copies) > 1)
        for name, copies in by_name.items():
            self._count(name, copies)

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
        if _unfit(domain) or not domain.active or (excluded and name in self._books.homes):
            name = f"{values.printable(name)[:200]} ({domain.uuid})"
        self.unmanaged[host].append(
            Unmanaged(name, domain.resources, reason=why, excluded=excluded)
        )


def _unfit(domain: Domain) -> str:
    """Why a domain cannot be a VM; empty if it can."""
    try:
        values.name(domain.name, "its name")
    except InputError as error:
        return str(error)
    return "" if any(domain.resources.values()) else f"{domain.name} has no size"
