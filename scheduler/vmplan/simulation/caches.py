"""The images on the simulated hosts. A host downloads one at a time, and keeps what it has fetched.

A VM's own `download` is the exception: it starts at once, whatever else its host is fetching.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

import attrs

from vmplan.formats.scenario import VERSION_MARK, Image, Scenario, ScenarioVM
from vmplan.simulation.checker import Checker
from vmplan.simulation.clock import RESOLUTION, now
from vmplan.simulation.draws import Draws


@attrs.define(kw_only=True, eq=False)
class ImageDownload:
    """One download. Its times and outcome are fixed when it is requested, unless it is stopped."""

    host: str
    image: str | None
    """None for a VM that has a `download`, but names no image."""
    start: float
    end: float
    failed: bool = False

    @property
    def over(self) -> bool:
        return self.end <= now() + RESOLUTION

    @property
    def progress(self) -> float:
        """How much of it is done, from 0 to 1."""
        if self.over or self.start >= now():
            return float(self.over)
        return (now() - self.start) / (self.end - self.start)


class ImageCaches:
    def __init__(self, scenario: Scenario, checker: Checker) -> None:
        self.downloads: list[ImageDownload] = []
        self._checker = checker
        self._draws = Draws(scenario.seed)
        self._described = scenario.images
        self._plain = {
            guest.vm.image: Image(id=guest.vm.image, download=guest.download)
            for guest in reversed(scenario.guests)
            if guest.vm.image is not None and guest.download.high
        }
        """A prefetch of an image that is not described takes the `download` of its first VM."""
        self._caches: defaultdict[str, dict[str, ImageDownload | None]] = defaultdict(dict)
        """Each host's images with the downloads that bring them, the least recently used first."""
        self._attempts: Counter[tuple[str, str]] = Counter()
        for host in scenario.hosts:
            self._caches[host.id] = dict.fromkeys(sorted(host.images))

    def images(self, host: str) -> list[str]:
        """The images that a host has, or is fetching."""
        return list(self._cache(host))

    def in_use(self, host: str) -> set[str]:
        return {vm.image for vm in self._checker.present[host].values() if vm.image is not None}

    def has_room(self, host: str, image: str) -> bool:
        cache, most = self._cache(host), self._checker.hosts[host].max_images
        return image in cache or most is None or len(cache) < most

    def add(self, host: str, image: str) -> None:
        """Record that a VM runs on a host, which therefore has its image."""
        self._caches[host][image] = self._cache(host).pop(image, None)

    def delete(self, host: str, images: Iterable[str]) -> None:
        for image in images:
            self._caches[host].pop(image, None)

    def fetch(self, host: str, image: str) -> ImageDownload | None:
        """The download that brings an image to a host. None if the host has it."""
        cache = self._cache(host)
        if image in cache:
            return _if_unfinished(cache[image])
        source = self._described.get(image.partition(VERSION_MARK)[0]) or self._plain.get(image)
        if source is None:  # It takes no time.
            cache[image] = None
            return None
        self._attempts[host, image] += 1
        occasion = f"download {self._attempts[host, image]} on {host}"
        start = max([now(), *(other.end for other in cache.values() if other is not None)])
        seconds = self._draws.time_in(source.download, image, occasion)
        failed = self._draws.happens(image, f"failure of {occasion}", source.failure_rate)
        return self._begin(
            ImageDownload(host=host, image=image, start=start, end=start + seconds, failed=failed)
        )

    def fetch_for(self, guest: ScenarioVM, host: str) -> ImageDownload | None:
        """The download that a deploy waits for. A full host first drops images that are unused."""
        image = guest.vm.image
        if image is not None:
            self._make_room(host, image)
            if guest.images:
                return self.fetch(host, image)
        if not (seconds := self._draws.download(guest)):
            return None
        if image is not None and image in self._cache(host):
            return _if_unfinished(self._caches[host][image])
        return self._begin(ImageDownload(host=host, image=image, start=now(), end=now() + seconds))

    def stop(self, download: ImageDownload) -> None:
        """End a download that nothing waits for. Those queued behind it keep their times."""
        if not download.over:
            download.start, download.end, download.failed = min(download.start, now()), now(), True

    def _begin(self, download: ImageDownload) -> ImageDownload:
        self.downloads.append(download)
        if download.image is not None:
            self._caches[download.host][download.image] = download
        return download

    def _make_room(self, host: str, image: str) -> None:
        if self.has_room(host, image):
            return
        cache, needed = self._caches[host], self.in_use(host)
        for old in [old for old in cache if old not in needed and not _if_unfinished(cache[old])]:
            if not self.has_room(host, image):
                del cache[old]

    def _cache(self, host: str) -> dict[str, ImageDownload | None]:
        """A host's cache, cleared of the downloads that have failed."""
        cache = self._caches[host]
        self.delete(host, [name for name, d in cache.items() if d and d.failed and d.over])
        return cache


def _if_unfinished(download: ImageDownload | None) -> ImageDownload | None:
    return None if download is None or download.over else download
