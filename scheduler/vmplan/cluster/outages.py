"""Tells the failure of a few hosts from an *outage*, whose cause is probably not in the hosts.

Hosts count together if they became unreachable at about the same time. A fenced host still counts,
so that an outage cannot be fenced one host at a time.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from vmplan.cluster.host import HostBook
from vmplan.cluster.host_status import Hold

TOGETHER = 600.0
"""A host counts with those that vanish up to this many seconds after it vanished or was fenced."""


class Outage(NamedTuple):
    cluster: str | None
    """None if it is spread over several clusters, none of which has an outage by itself."""
    lost: int
    hosts: int
    """The number of hosts that are lost, plus those that answer."""

    def __str__(self) -> str:
        where = "" if self.cluster is None else f" in cluster {self.cluster}"
        return f"{self.lost:,} of {self.hosts:,} hosts{where} are out of reach"


def most_lost(hosts: int) -> int:
    """The most hosts that may be lost without it being an outage. One must still answer."""
    return min(max(1, min(hosts // 3, math.isqrt(hosts))), hosts - 1)


def outages(books: Iterable[HostBook], to_fence: Collection[str]) -> dict[str, Outage]:
    """The outage of each cluster that has one. `to_fence` is the lost hosts that have VMs."""
    clusters: defaultdict[str, list[HostBook]] = defaultdict(list)
    for book in books:
        # An operator who has emptied a host and taken it out of service may well switch it off.
        parked = book.status.hold in (Hold.CORDONED, Hold.DRAINED) and not book.vms
        if not (parked and book.status.lost) or book.host.id in to_fence:
            clusters[book.host.cluster].append(book)
    found = {}
    for name, members in clusters.items():
        if outage := _outage(name, members, to_fence):
            found[name] = outage
    others = [name for name in clusters if name not in found]
    if outage := _outage(None, [book for name in others for book in clusters[name]], to_fence):
        found |= dict.fromkeys(others, outage)
    return found


def _outage(cluster: str | None, books: list[HostBook], to_fence: Collection[str]) -> Outage | None:
    lost = {book.host.id: book.status for book in books if book.status.lost}
    times = {
        host: status.lost_at
        for host, status in lost.items()
        if status.unreachable and status.hold != Hold.FENCED and status.lost_at is not None
    }
    if not times:
        return None
    # Count from the hosts that await a fence, and not from now, so that an outage never ages out.
    first = min((times[host] for host in times if host in to_fence), default=max(times.values()))
    count = sum(
        any(time is not None and time >= first - TOGETHER for time in (s.lost_at, s.fenced_at))
        for s in lost.values()
    )
    hosts = count + len(books) - len(lost)
    return Outage(cluster, count, hosts) if count > most_lost(hosts) else None
