"""How much each image is asked for. That decides what is fetched ahead, and what is evicted.

Demand is a count of requests that fades with time, so an image's old versions drop out by
themselves. It is not stored: a few minutes of requests rebuild it.
"""

import heapq
import math
from typing import NamedTuple

from vmplan.cluster.vm import VM

_DECAY_SECONDS = 300.0
"""Seconds after which a request counts about a third."""
_SHORTEST_PERIOD = 120.0
"""The shortest period over which a rate is taken, so that one burst does not inflate it."""
_FORGOTTEN = 0.1
"""Once its faded count of requests is below this, an image counts as new again."""
_LEAST_TO_FETCH = 1.2
"""The count needed for a prefetch. It is above 1, since one request may never be repeated."""
_MOST_TO_FETCH = 32
_MAX_IMAGES = 256
_ANNOUNCED_FOR = 3600.0


class Wanted(NamedTuple):
    """The demand for one image in one cluster."""

    requests: float
    counted_at: float
    first_at: float
    vm: VM
    """The largest VM that asked recently. Its size and rules represent all that asked."""
    vm_at: float

    @property
    def rate(self) -> float:
        """Requests a second, corrected for a new image whose count is still building up."""
        age = max(self.counted_at - self.first_at, _SHORTEST_PERIOD)
        return self.requests / (_DECAY_SECONDS * (1 - math.exp(-age / _DECAY_SECONDS)))

    def at(self, now: float) -> "Wanted":
        faded = self.requests * math.exp(min(self.counted_at - now, 0) / _DECAY_SECONDS)
        return self._replace(requests=faded, counted_at=now)

    def with_request(self, vm: VM, now: float) -> "Wanted":
        requests = self.at(now).requests
        first_at = self.first_at if requests > _FORGOTTEN else now
        smaller = any(vm.resources.get(name, 0) < n for name, n in self.vm.resources.items())
        if smaller and now < self.vm_at + _DECAY_SECONDS:
            return Wanted(requests + 1, now, first_at, self.vm, self.vm_at)
        return Wanted(requests + 1, now, first_at, vm, now)


class Demand:
    def __init__(self) -> None:
        self.changed = False
        """Whether something has happened since the last cycle that may call for a download."""
        self._wanted: dict[str, dict[str | None, Wanted]] = {}
        """By image, the most recently requested last, and then by the VMs' cluster."""
        self._announced_at: dict[str, float] = {}

    def requested(self, vm: VM, now: float) -> None:
        # A VM that is bound to one host gains nothing from a copy on any other.
        if vm.image is None or vm.pin is not None or vm.beside:
            return
        wanted = self._wanted[vm.image] = self._wanted.pop(vm.image, {})
        before = wanted.get(vm.cluster) or Wanted(0, now, now, vm, now)
        wanted[vm.cluster] = before.with_request(vm, now)
        self.changed = True
        if len(self._wanted) > _MAX_IMAGES:
            del self._wanted[next(iter(self._wanted))]

    def announced(self, image: str, now: float) -> None:
        self._announced_at.pop(image, None)
        self._announced_at[image] = now
        if len(self._announced_at) > _MAX_IMAGES:
            del self._announced_at[next(iter(self._announced_at))]

    def worth_fetching(self, now: float) -> list[Wanted]:
        every = (wanted.at(now) for each in self._wanted.values() for wanted in each.values())
        enough = [wanted for wanted in every if wanted.requests >= _LEAST_TO_FETCH]
        return heapq.nlargest(_MOST_TO_FETCH, enough, key=lambda wanted: wanted.requests)

    def by_image(self, now: float) -> dict[str, float]:
        """The value of keeping each image cached. A recently announced one has the highest."""
        worth = {
            image: sum(wanted.at(now).requests for wanted in each.values())
            for image, each in self._wanted.items()
        }
        return worth | dict.fromkeys(sorted(self.announcements(now)), math.inf)

    def announcements(self, now: float) -> set[str]:
        """The images that were announced lately."""
        return {image for image, at in self._announced_at.items() if now < at + _ANNOUNCED_FOR}
