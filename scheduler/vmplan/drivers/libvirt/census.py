"""The hosts' last looks as one inventory, in which each domain has one host."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import attrs

from vmplan.cluster.vm import VM
from vmplan.drivers.libvirt.sightings import Domain, Look, Phase
from vmplan.errors import InputError

_RANKS = {Phase.OFF: 0, Phase.MOVING: 1}


@attrs.frozen
class Books:
    """What the controller has on record."""

    vm: Callable[[str], VM | None]
    homes: Mapping[str, str]
    """The host of each VM that is confirmed on one."""
    fenced: Collection[str] = ()


@attrs.frozen
class Census:
    running: dict[str, list[VM]]
    off: dict[str, list[VM]]
    twins: list[dict[str, Domain]]
    """By host, the copies of each domain that is active on more than one."""
    unusable: list[str]
    """Why each domain that cannot be a VM cannot."""


def census(looks: Mapping[str, Look], books: Books) -> Census:
    """Of several copies, an active one counts before a mere definition, then the one on record."""
    found = Census({host: [] for host in looks}, {host: [] for host in looks}, [], [])
    by_name: dict[str, dict[str, Domain]] = defaultdict(dict)
    by_uuid: dict[str, dict[str, Domain]] = defaultdict(dict)
    for host, look in looks.items():
        for domain in look.domains.values():
            if host not in books.fenced:
                by_name[domain.name][host] = domain
            if domain.active and domain.phase is not Phase.MOVING:
                by_uuid[domain.uuid][host] = domain
    found.twins.extend(copies for copies in by_uuid.values() if len(copies) > 1)
    for name, copies in by_name.items():
        host, domain = next(iter(copies.items()))
        try:
            vm = VM(name, domain.resources)
        except InputError as error:
            found.unusable.append(f"a domain on {host} is not counted: {error}")
            continue
        home = books.homes.get(name)
        if len(copies) > 1:
            ranks = {h: (_RANKS.get(d.phase, 2), h == home) for h, d in copies.items()}
            host = max(ranks, key=ranks.__getitem__)
            domain, vm = copies[host], VM(name, copies[host].resources)
            uuids = {d.uuid for h, d in copies.items() if ranks[h][0] == 2}
            if len(uuids) > 1:
                found.unusable.append(f"different domains are called {name}; only {host}'s counts")
        # A leftover definition must not pass for a VM that waits, or whose host is out of sight.
        if home in looks or domain.phase is Phase.RUNNING or books.vm(name) is None:
            (found.running if domain.active else found.off)[host].append(vm)
    return found
