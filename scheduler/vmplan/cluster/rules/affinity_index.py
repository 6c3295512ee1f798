"""Who is where, for the rules that tie one VM to another.

Each such rule is about the VMs that wear a *tag*: those that a pattern matches, those that declare
it, the members of a group. The census counts each tag's wearers by host. A VM that wears no tag is
not in it, and costs nothing.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

from vmplan.cluster.snapshot_cache import SnapshotCache

K = TypeVar("K")
V = TypeVar("V")

Term = tuple[str, ...]
"""A kind, and then a pattern, a leader or a group."""


class Layer(IntEnum):
    PLANNED = 0
    """Where a VM is, and every host that it has a claim on."""
    PRESENT = 1
    """Where it is, and where an action that was sent may be putting it."""
    FINAL = 2
    """Where it is once its actions are done."""
    STAYING = 3
    """The same, unless the action that takes it there is unsent, and so can still be called off."""


class Route(NamedTuple):
    """A VM's hosts. While a planner looks for its next host, `final` is empty."""

    planned: tuple[str, ...] = ()
    present: tuple[str, ...] = ()
    final: tuple[str, ...] = ()

    @property
    def layers(self) -> tuple[tuple[str, ...], ...]:
        planned, present, final = self
        return planned, present, final, final if final and final[0] in present else ()

    def to(self, host: str) -> "Route":
        return Route((*self.planned, host), self.present, (host,))

    def past(self, host: str) -> "Route":
        """The route once the VM has left a host."""
        if host not in self.planned:
            return self
        rest = self.planned[self.planned.index(host) + 1 :]
        return Route(rest, rest[:1], self.final if rest else ())


NOWHERE = Route()


class _CopyOnWrite(Generic[K, V]):
    """Dictionaries by key. A copy shares each one until either side writes to it."""

    def __init__(self) -> None:
        self.read: dict[K, dict[str, V]] = {}
        self._own: set[K] = set()

    def copy(self) -> "_CopyOnWrite[K, V]":
        twin = _CopyOnWrite[K, V]()
        twin.read, self._own = self.read.copy(), set()
        return twin

    def put(self, key: K, name: str, value: V) -> None:
        """A value that is false takes the name off the shelf."""
        if key not in self._own:
            self.read[key] = dict(self.read.get(key, ()))
            self._own.add(key)
        shelf = self.read[key]
        if value:
            shelf[name] = value
        else:
            del shelf[name]
            if not shelf:
                del self.read[key]
                self._own.remove(key)


class AffinityIndex:
    def __init__(self) -> None:
        self.terms: dict[str, tuple[Term, ...]] = {}
        self.routes: dict[str, Route] = {}
        """Of each VM in `tags`."""
        self._members = _CopyOnWrite[Term, bool]()
        self._counts = [_CopyOnWrite[Term, int]() for _ in Layer]
        self._terms_cache, self._routes_cache = (
            SnapshotCache(self.terms),
            SnapshotCache(self.routes),
        )
        self._moved: Callable[[str], None] = self._routes_cache.touch

    def copy(self, *, recycled: bool = False) -> "AffinityIndex":
        """A census in which a planner may move VMs, on any thread.

        A `recycled` one is cheap, and is good only until the next such is made.
        """
        twin = copy.copy(self)
        if recycled:
            twin.terms, twin.routes = self._terms_cache.lend(), self._routes_cache.lend()
        else:
            twin.terms, twin.routes = self.terms.copy(), self.routes.copy()
        twin._moved = (self._routes_cache.spoiled if recycled else set()).add
        twin._members = self._members.copy()
        twin._counts = [layer.copy() for layer in self._counts]
        return twin

    def members(self, term: Term) -> Mapping[str, bool]:
        return self._members.read.get(term, {})

    def others(self, term: Term, layer: Layer, vm: str) -> Mapping[str, int]:
        """How many wearers but `vm` each host has."""
        counts = self._counts[layer].read.get(term, {})
        if counts and vm in self.members(term) and (own := self.routes[vm].layers[layer]):
            counts = counts.copy()
            for host in own:
                counts[host] -= 1
                if not counts[host]:
                    del counts[host]
        return counts

    def located(self, term: Term, layer: Layer, vm: str) -> Iterator[tuple[str, str]]:
        """Each wearer but `vm`, with each of its hosts."""
        for other in sorted(self.members(term)):
            if other != vm:
                yield from ((other, host) for host in self.routes[other].layers[layer])

    def add(self, vm: str, term: Term, route: Route) -> None:
        """Give a VM one more tag. `route` counts only for its first."""
        if vm not in self.members(term):
            self.terms[vm] = (*self.terms.get(vm, ()), term)
            self._terms_cache.touch(vm)
            self._moved(vm)
            self._members.put(term, vm, True)
            self._count(term, NOWHERE, self.routes.setdefault(vm, route))

    def remove(self, vm: str, term: Term) -> None:
        self._count(term, self.routes[vm], NOWHERE)
        self._members.put(term, vm, False)
        self._terms_cache.touch(vm)
        self._moved(vm)
        self.terms[vm] = tuple(other for other in self.terms[vm] if other != term)
        if not self.terms[vm]:
            del self.terms[vm], self.routes[vm]

    def move(self, vm: str, route: Route) -> None:
        old, self.routes[vm] = self.routes[vm], route
        self._moved(vm)
        for term in self.terms[vm]:
            self._count(term, old, route)

    def _count(self, term: Term, old: Route, new: Route) -> None:
        for counts, before, after in zip(self._counts, old.layers, new.layers, strict=True):
            if before != after:
                for hosts, step in (after, +1), (before, -1):
                    for host in hosts:
                        counts.put(term, host, counts.read.get(term, {}).get(host, 0) + step)
