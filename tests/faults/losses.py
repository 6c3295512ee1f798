"""Whether a lost host's VMs could all restart, found by trying every host, cell and device."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from tests.faults.hardware import allocations, load_of, overloaded
from vmplan.cluster.host import Host
from vmplan.cluster.vm import VM

Amounts = frozenset[tuple[str, float]]
"""By resource, and by part of a host's cells and devices."""


class Guest(NamedTuple):
    vm: VM
    """In the greatest size that is booked for it."""
    host: str
    parts: Amounts
    """What it has of its host's cells and devices."""
    allowed: frozenset[str]
    """The hosts of its cluster that its own rules and its facts allow."""
    restarts: bool


def _placements(guest: Guest, host: Host, used: Mapping[str, float]) -> Iterator[Amounts]:
    """Each way to put a VM on a host that is in use so far, as the cells and devices it takes."""
    size = guest.vm.resources
    fits = all(used.get(r, 0) + n <= host.resources.get(r, 0) + 1e-6 for r, n in size.items() if n)
    if fits and host.id in guest.allowed:
        for allocation in allocations(host, guest.vm):
            if not overloaded(host, load := load_of(host, size, allocation), [used]):
                yield frozenset(load.items())


def _with(used: Amounts, guest: Guest, parts: Amounts) -> Amounts:
    sums = Counter(dict(used))
    sums.update({**guest.vm.resources, **dict(parts)})
    return frozenset(sums.items())


class Layout:
    """Some guests on their hosts. `others` is each host's load that belongs to no guest."""

    def __init__(
        self,
        hosts: Mapping[str, Host],
        guests: Iterable[Guest],
        others: Mapping[str, Mapping[str, float]],
    ) -> None:
        self._hosts = hosts
        self._guests = list(guests)
        self._used = {host: frozenset(others.get(host, {}).items()) for host in hosts}
        for guest in self._guests:
            self._used[guest.host] = _with(self._used[guest.host], guest, guest.parts)

    def placements(self, guest: Guest) -> list[Guest]:
        """A new guest with each allocation that its host has room for."""
        host, used = self._hosts[guest.host], dict(self._used[guest.host])
        return [guest._replace(parts=parts) for parts in _placements(guest, host, used)]

    def is_stranded(self, guest: Guest, targets: Iterable[str]) -> bool:
        """Whether none of some hosts but its own could take a VM, even if it were empty."""
        others = (self._hosts[host] for host in targets if host != guest.host)
        return all(next(_placements(guest, host, {}), None) is None for host in others)

    def restarting(self, lost: str) -> list[Guest]:
        return [guest for guest in self._guests if guest.host == lost and guest.restarts]

    def protects(self, lost: str, targets: Iterable[str]) -> bool:
        """Whether all the VMs of a host could restart on some others."""
        return self._fit(self.restarting(lost), sorted({*targets} - {lost}))

    def absorbs(self, lost: str, targets: Iterable[str], able: Iterable[str]) -> bool:
        """The same, leaving out the VMs that are stranded with only the hosts of `able`."""
        guests = [guest for guest in self.restarting(lost) if not self.is_stranded(guest, able)]
        return self._fit(guests, sorted({*targets} - {lost}))

    def _fit(self, guests: list[Guest], targets: list[str]) -> bool:
        guests = sorted(guests, key=lambda guest: -guest.vm.resources["cpu"])

        @functools.cache
        def fit(placed: int, used: tuple[Amounts, ...]) -> bool:
            return placed == len(guests) or any(
                fit(placed + 1, (*used[:i], _with(used[i], guests[placed], parts), *used[i + 1 :]))
                for i, host in enumerate(targets)
                for parts in _placements(guests[placed], self._hosts[host], dict(used[i]))
            )

        return fit(0, tuple(self._used[host] for host in targets))
