"""A keyed timer heap. Its cost and memory follow the entries that are still set."""

import heapq
import math
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

K = TypeVar("K", int, str, tuple[int, str])


class Deadlines(Generic[K]):
    def __init__(self) -> None:
        self._times: dict[K, float] = {}
        self._heap: list[tuple[float, K]] = []

    def set(self, key: K, time: float) -> None:
        if self._times.get(key) == time:
            return
        self._times[key] = time
        heapq.heappush(self._heap, (time, key))
        if len(self._heap) > 2 * len(self._times) + 64:
            self._heap = sorted((time, key) for key, time in self._times.items())

    def clear(self, key: K) -> None:
        self._times.pop(key, None)

    def items(self) -> Iterable[tuple[K, float]]:
        return self._times.items()

    def first(self) -> float:
        """The earliest time that is set."""
        heap = self._heap
        while heap and self._times.get(heap[0][1]) != heap[0][0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else math.inf

    def first_key(self) -> K:
        """The key with the earliest time, and the lowest among equals. Some key must be set."""
        self.first()
        return self._heap[0][1]

    def __len__(self) -> int:
        return len(self._times)

    def count_due(self, now: float, enough: int) -> int:
        """Roughly how many keys are due. Counting stops soon after `enough`."""
        heap = self._heap
        found = [0] if heap and heap[0][0] <= now else []
        for index in found:  # The list grows as we go: children are no earlier than their parent.
            if len(found) > enough:
                break
            children = range(2 * index + 1, min(2 * index + 3, len(heap)))
            found += [child for child in children if heap[child][0] <= now]
        return len(found)

    def due(self, now: float) -> Iterator[K]:
        """Remove and yield the keys whose time has come, earliest first."""
        while self._heap and self._heap[0][0] <= now:
            time, key = heapq.heappop(self._heap)
            if self._times.get(key) == time:
                del self._times[key]
                yield key
