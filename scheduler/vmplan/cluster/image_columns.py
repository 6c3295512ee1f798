"""The hosts' image caches as columns, in the rows of `Columns`."""

import math
from collections.abc import Mapping, Set

import numpy as np
from numpy.typing import NDArray

from vmplan.cluster.host import HostBook, cached_images

_NONE: Set[str] = frozenset()


class ImageColumns:
    """Sets of hosts are kept as the bits of an integer, so that a copy for a planner is cheap."""

    def __init__(self, hosts: int) -> None:
        self.room = np.full(hosts, math.inf)
        """How many more images each host could hold, if it dropped all that it does not use."""
        self.empty = np.full(hosts, math.inf)
        """How many more images each host could hold without dropping any."""
        self.counts = np.zeros(hosts)
        """How many images each host has."""
        self.bounded = False
        """Whether any host has, or has had, a `max_images`."""
        self._cached: dict[str, int] = {}
        """By image, the hosts that have it."""
        self._in_use: dict[str, int] = {}
        """By image, the hosts that cannot drop it. Only those with a `max_images` are tracked."""
        self._rows = [(_NONE, _NONE)] * hosts

    def refresh(self, row: int, book: HostBook) -> None:
        most = book.host.max_images
        cached = set(cached_images(book.host, book.status))
        in_use = set(book.images_in_use) if most else _NONE
        for index, old, new in zip(
            (self._cached, self._in_use), self._rows[row], (cached, in_use), strict=True
        ):
            for image in old ^ new:
                if rows := index.pop(image, 0) ^ (1 << row):
                    index[image] = rows
        self._rows[row] = cached, in_use
        self.room[row] = (most or math.inf) - len(in_use)
        self.empty[row] = (most or math.inf) - len(cached | in_use)
        self.counts[row] = len(cached)
        self.bounded |= most is not None

    def copy(self) -> "ImageColumns":
        """Columns that a planner may change, but not refresh."""
        other = object.__new__(ImageColumns)
        other.room, other.empty, other.bounded = self.room.copy(), self.empty.copy(), self.bounded
        other.counts = self.counts.copy()
        other._cached, other._in_use = self._cached.copy(), self._in_use.copy()
        return other

    def cached(self, image: str) -> NDArray[np.bool_]:
        return self._mask(self._cached.get(image, 0))

    def in_use(self, image: str) -> NDArray[np.bool_]:
        return self._mask(self._in_use.get(image, 0))

    def unused(self, image: str) -> NDArray[np.bool_]:
        """The hosts that have an image and could drop it."""
        return self._mask(self._cached.get(image, 0) & ~self._in_use.get(image, 0))

    def use(self, image: str, row: int) -> None:
        """Count an image that a host is to fetch."""
        rows, bit = self._in_use.get(image, 0), 1 << row
        if self.bounded and not rows & bit:
            self._in_use[image] = rows | bit
            self.room[row] -= 1
            self.empty[row] -= 1

    def worth(self, image: str, demand: Mapping[str, float]) -> float:
        """What one copy of an image is worth keeping: its share of the image's demand."""
        return demand.get(image, 0) / max(self._cached.get(image, 0).bit_count(), 1)

    def _mask(self, rows: int) -> NDArray[np.bool_]:
        packed = np.frombuffer(rows.to_bytes(len(self.room) // 8 + 1, "little"), np.uint8)
        return np.unpackbits(packed, bitorder="little")[: len(self.room)].view(np.bool_)
