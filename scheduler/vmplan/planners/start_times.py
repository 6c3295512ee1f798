"""When a VM would start to boot on each host: once it has a slot there, and its image.

With a driver that prefetches, a VM waits for both at once. With any other, the download begins when
the deploy has its slot, and holds that slot.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Columns, Floats, Mask, preferring
from vmplan.cluster.durations import ExpectedTimes
from vmplan.cluster.images import ImageOnHost
from vmplan.plan.action import Operation
from vmplan.plan.ledger import Ledger
from vmplan.plan.slots import Scope
from vmplan.planners.slot_queues import SlotQueues


class Download(NamedTuple):
    host: str
    image: str
    prefetch: bool
    """False if a deploy does it."""
    left: float | None
    """The seconds until it ends. None if it is unsent."""
    awaited_by: int = 0
    """How many deploys wait for this prefetch."""


class Outlook(NamedTuple):
    """What is under way when a cycle begins, and how long it should take."""

    times: ExpectedTimes = ExpectedTimes()
    next_free: Mapping[str, float] = {}
    """For each host that has no free slot, the seconds until one of its actions ends."""
    full_clusters: Set[str] = frozenset()
    downloads: Sequence[Download] = ()
    """Those in flight come first."""
    failing: Sequence[ImageOnHost] = ()
    """The images and hosts whose prefetches are paused after failures."""
    demand: Mapping[str, float] = {}
    """By image, how much it is worth keeping. That is divided among its copies."""


class StartTimes:
    def __init__(self, hosts: Columns, ledger: Ledger | None, outlook: Outlook) -> None:
        self.times = outlook.times
        self.slots = SlotQueues(
            hosts, ledger, self.times.boot(), outlook.next_free, outlook.full_clusters
        )
        self.fetch_waits = np.zeros(len(hosts.ids))
        """The seconds until a new prefetch would have a slot on each host."""
        self.fetches: Counter[str] = Counter()
        """How many prefetches each cluster has, in flight or needed."""
        self._hosts, self._outlook = hosts, outlook
        self._fetch_caps: dict[str, float] = {}
        self._per_host = 1
        self._coming: dict[str, dict[int, float]] = {}
        """By image and row, the seconds until a download ends."""
        self._awaiting: Counter[tuple[str, int]] = Counter()
        """By image and row, how many deploys wait for a prefetch."""
        self._warm: dict[str, Mask] = {}
        self._kept: dict[frozenset[str], Floats] = {}
        """For a set of images, how many unused copies of them each host has."""
        self._paused = {image for image, host in outlook.failing if host is None}
        if ledger is not None and self.times.prefetches:
            self._per_host = ledger.limits.operations[Operation.PREFETCH]
            for name in hosts.clusters()[0]:
                self._fetch_caps[name] = ledger.caps.get(
                    Scope.CLUSTER, name, Operation.PREFETCH
                ).limit
        for download in outlook.downloads:
            self._read(download)

    def prefetches(self, image: str) -> bool:
        """Whether a host that lacks an image would get it by a prefetch."""
        return self.times.prefetches and image not in self._paused

    def fetch_cap(self, cluster: str) -> float:
        return self._fetch_caps.get(cluster, math.inf)

    def warm(self, image: str) -> Mask:
        """The hosts that have an image."""
        if image not in self._warm:
            self._warm[image] = self._hosts.images.cached(image)
        return self._warm[image]

    def served(self, image: str) -> Mask:
        """The hosts that have an image, or are getting it."""
        mask = self.warm(image).copy()
        mask[list(self._coming.get(image, ()))] = True
        return mask

    def may_get(self, image: str) -> Mask:
        """The hosts that have or are getting an image, or could fetch it."""
        return self._could_hold(image, self._hosts.images.room)

    def may_get_cheaply(self, image: str) -> Mask:
        """As `may_get`, but dropping only a copy that is worth far less than the new one."""
        caches, demand = self._hosts.images, self._outlook.demand
        if not caches.bounded:
            return self.may_get(image)
        least = demand.get(image, 0) / (np.count_nonzero(self.served(image)) + 1) / 2
        kept = frozenset(other for other in demand if caches.worth(other, demand) > least)
        if kept not in self._kept:
            self._kept[kept] = np.sum([caches.unused(other) for other in kept], axis=0)
        return self._could_hold(image, caches.room - self._kept[kept])

    def dropping_least(self, image: str, mask: Mask) -> Mask:
        """The hosts of `mask` that have room for an image, or else need evict none in demand."""
        if not self._hosts.images.bounded:
            return mask
        if (best := mask & self._could_hold(image, self._hosts.images.empty)).any():
            return best
        return preferring(mask, self.may_get_cheaply(image))

    def delays(self, image: str | None) -> Floats:
        """`SlotQueues.delays`, with the wait for an image."""
        slots = self.slots.delays()
        if image is None:
            return slots
        if self.prefetches(image):
            cold = np.maximum(slots, self._fetch_starts() + self.times.download(image))
        else:
            cold = slots + self.times.download(image)
        boot = self.times.boot(image)
        for row, left in self._coming.get(image, {}).items():
            queued = self._awaiting[image, row] * boot * self.slots.share.item(row)
            cold[row] = max(slots.item(row), left + queued)
        return np.where(self.warm(image), slots, cold)

    def in_good_time(self, image: str) -> Mask:
        """The hosts that would have an image after no more than one download before its own."""
        mask = self.warm(image) | (self.fetch_waits <= (seconds := self.times.download(image)))
        for row, left in self._coming.get(image, {}).items():
            mask[row] = left <= 2 * seconds or not self.prefetches(image)
        return mask

    def image_wait(self, image: str | None, row: int) -> float:
        """The seconds until a host has an image that a deploy on it needs."""
        if image is None or self.warm(image)[row]:
            return 0
        return self._coming.get(image, {}).get(row) or self.times.download(image)

    def deploy(self, image: str | None, row: int) -> None:
        """Count a new deploy and its download. One that awaits a prefetch queues for no slot."""
        if image is not None and not self.warm(image)[row]:
            if self.prefetches(image):
                self.prefetch(image, row)
                self._awaiting[image, row] += 1
                return
            self._download_in_deploy(image, row)
        self.slots.add_deploy(row)

    def prefetch(self, image: str, row: int) -> None:
        """Count a prefetch, unless the host is getting the image anyway."""
        if row not in self._coming.get(image, ()):
            start = max(self.fetch_waits.item(row), self._cluster_wait(self._cluster(row)))
            self._add_prefetch(image, row, start, self.times.download(image))

    def _could_hold(self, image: str, room: Floats) -> Mask:
        failed = self._hosts.only(h for i, h in self._outlook.failing if i in (image, None) and h)
        fits = (room > 0) | self._hosts.images.in_use(image)
        return np.asarray((fits & ~failed) | self.served(image))

    def _read(self, download: Download) -> None:
        host, image, prefetch, left, awaited_by = download
        row = self._hosts.rows[host]
        self._awaiting[image, row] += awaited_by
        if left is None and prefetch:
            self.prefetch(image, row)
        elif left is None:
            self._download_in_deploy(image, row)
        elif prefetch:
            self._add_prefetch(image, row, 0, left)
        else:
            self._add_coming(image, row, left)

    def _add_prefetch(self, image: str, row: int, start: float, seconds: float) -> None:
        self._add_coming(image, row, start + seconds)
        self.fetches[self._cluster(row)] += 1
        downloads = 1 if self._per_host == 1 else sum(row in r for r in self._coming.values())
        if downloads >= self._per_host:
            self.fetch_waits[row] += seconds / self._per_host

    def _download_in_deploy(self, image: str, row: int) -> None:
        if row not in self._coming.get(image, ()):
            seconds = self.times.download(image)
            self._add_coming(image, row, self.slots.host_wait(row) + seconds)
            self.slots.first_wait[row] += seconds * self.slots.share.item(row)

    def _add_coming(self, image: str, row: int, seconds: float) -> None:
        self._coming.setdefault(image, {}).setdefault(row, seconds)
        self._hosts.images.use(image, row)

    def _cluster(self, row: int) -> str:
        return self._hosts.hosts[row].cluster

    def _cluster_wait(self, cluster: str) -> float:
        """A full cluster's prefetches are taken to be half done."""
        excess = self.fetches[cluster] - (cap := self.fetch_cap(cluster))
        return 0 if excess < 0 else (0.5 + excess / cap) * self.times.download(None)

    def _fetch_starts(self) -> Floats:
        names, positions = self._hosts.clusters()
        waits = np.array([self._cluster_wait(name) for name in names])
        return np.asarray(np.maximum(self.fetch_waits, waits[positions]))
