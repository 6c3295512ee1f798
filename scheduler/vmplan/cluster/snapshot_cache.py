"""A reusable copy of a large dictionary, lent to one snapshot at a time.

Bringing the copy up to date costs only what has changed, so a cycle for one VM does not pay to copy
all the others.
"""

from typing import Generic, TypeVar

from vmplan.collector import untrack

V = TypeVar("V")


class SnapshotCache(Generic[V]):
    def __init__(self, source: dict[str, V]) -> None:
        self.overwritten: set[str] = set()
        """The keys that the borrower has written to. It may add to this on its own thread."""
        self._source = source
        self._copy: dict[str, V] | None = None
        self._stale: dict[str, None] = {}

    def touch(self, key: str) -> None:
        """Note that a key of the source has changed."""
        if self._copy is not None:
            self._stale[key] = None
            if len(self._stale) > len(self._source):
                self._copy = None

    def lend(self) -> dict[str, V]:
        """A dictionary equal to the source. The previous borrower must be done with it."""
        if self._copy is None:
            self._copy = self._source.copy()
        else:
            for key in (*self._stale, *self.overwritten):
                if key in self._source:
                    self._copy[key] = self._source[key]
                else:
                    self._copy.pop(key, None)
        self._stale.clear()
        self.overwritten.clear()
        return untrack(self._copy)
