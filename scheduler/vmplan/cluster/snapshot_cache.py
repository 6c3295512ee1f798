"""A second copy of a large dictionary, for one borrower at a time.

Bringing it up to date costs what has changed, so a cycle for one VM does not pay for the rest.
"""

from typing import Generic, TypeVar

V = TypeVar("V")


class SnapshotCache(Generic[V]):
    def __init__(self, source: dict[str, V]) -> None:
        self.spoiled: set[str] = set()
        """The keys that the borrower has written to. It may add to this on its own thread."""
        self._source = source
        self._copy: dict[str, V] | None = None
        self._stale: dict[str, None] = {}

    def touch(self, key: str) -> None:
        """Hear of a change to the source."""
        if self._copy is not None:
            self._stale[key] = None
            if len(self._stale) > len(self._source):
                self._copy = None

    def lend(self) -> dict[str, V]:
        """A dictionary equal to the source. Whoever had it before must be done with it."""
        if self._copy is None:
            self._copy = self._source.copy()
        else:
            for key in (*self._stale, *self.spoiled):
                if key in self._source:
                    self._copy[key] = self._source[key]
                else:
                    self._copy.pop(key, None)
        self._stale.clear()
        self.spoiled.clear()
        return self._copy
