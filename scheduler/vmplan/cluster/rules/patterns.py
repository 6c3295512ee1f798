"""Matches VMs' IDs against the patterns in their rules, indexed by each pattern's prefix.

Only a pattern that starts with a wildcard is tried on every name.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from vmplan.cluster.rules.globs import glob
from vmplan.cluster.vm import VM
from vmplan.errors import Conflict


class Patterns:
    """A reference-counted set of patterns."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()
        self._by_prefix: dict[str, dict[str, None]] = {}
        self._lengths: Counter[int] = Counter()

    def __bool__(self) -> bool:
        return bool(self._uses)

    def add(self, pattern: str) -> bool:
        """Returns whether this is the first use of the pattern."""
        self._uses[pattern] += 1
        new = self._uses[pattern] == 1
        if new:
            prefix = glob(pattern).prefix
            self._by_prefix.setdefault(prefix, {})[pattern] = None
            self._lengths[len(prefix)] += 1
        return new

    def remove(self, pattern: str) -> bool:
        """Returns whether that was the last use of the pattern."""
        self._uses[pattern] -= 1
        gone = not self._uses[pattern]
        if gone:
            prefix = glob(pattern).prefix
            del self._uses[pattern], self._by_prefix[prefix][pattern]
            if not self._by_prefix[prefix]:
                del self._by_prefix[prefix]
            self._lengths -= Counter([len(prefix)])
        return gone

    def matching(self, name: str) -> list[str]:
        return sorted(
            pattern
            for length in self._lengths
            if length <= len(name)
            for pattern in self._by_prefix.get(name[:length], ())
            if glob(pattern).matches(name)
        )


def matched(pattern: str, names: Sequence[str]) -> Iterator[str]:
    """The `names` that a pattern matches. They must be sorted."""
    found = glob(pattern)
    for index in range(bisect.bisect_left(names, found.prefix), len(names)):
        if not names[index].startswith(found.prefix):
            return
        if found.matches(names[index]):
            yield names[index]
        if found.literal:
            return


def refuse_cycles(new: Sequence[VM], known: Mapping[str, VM]) -> None:
    """Refuse new VMs whose `replaces` rules form a cycle, alone or with the known VMs."""
    replacers = {**known, **{vm.id: vm for vm in new if vm.replaces}}
    names = sorted(replacers)

    def targets(name: str) -> Iterator[tuple[int, str]]:
        for index, pattern in enumerate(replacers[name].replaces):
            yield from ((index, other) for other in matched(pattern, names) if other != name)

    cleared: set[str] = set()
    for start in (vm.id for vm in new if vm.replaces):
        path = {start: targets(start)}
        used: dict[str, int] = {}
        while path:
            name = next(reversed(path))
            used[name], target = next(path[name], (0, ""))
            if not target:
                cleared.add(path.popitem()[0])
            elif target in path:
                cycle = list(itertools.dropwhile(target.__ne__, path))
                if len(cycle) > 6:
                    cycle[6:] = ["..."]
                raise Conflict(
                    f"VM {target}: replaces[{used[target]}] makes a cycle: "
                    + " replaces ".join([*cycle, target])
                )
            elif target not in cleared:
                path[target] = targets(target)
