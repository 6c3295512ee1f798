"""An index of which VMs have each affinity term, and on which hosts they are.

A *term* is what an affinity rule is about: being matched by a pattern, declaring a pattern, or
belonging to a group. A VM with no terms is not in the index, and costs it nothing.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from vmplan.cluster.columns import Columns, Floats
from vmplan.cluster.snapshot_cache import SnapshotCache
from vmplan.collector import untrack

V = TypeVar("V")

Term = tuple[str, ...]
"""A kind, and then a pattern, a leader or a group."""
GROUP = "in group"
"""The kind of a group's term. `terms.py` has the others."""

_DENSE = 16
"""A term that is on more than one host in this many has its counts kept as a numpy column."""


class Layer(IntEnum):
    """The four answers to "where is this VM?" while it has open actions."""

    PLANNED = 0
    """Its host, and every host that it has a claim on. For keeping apart, when planning."""
    PRESENT = 1
    """Its host, and the target of an action that was sent. For keeping apart, when sending."""
    FINAL = 2
    """The host where its open actions leave it. For keeping together."""
    STAYING = 3
    """As FINAL, but nowhere while the action that takes it there is unsent. For breaches."""


class Route(NamedTuple):
    """A VM's hosts in each layer. While a planner looks for its next host, `final` is empty."""

    planned: tuple[str, ...] = ()
    present: tuple[str, ...] = ()
    final: tuple[str, ...] = ()

    @property
    def layers(self) -> tuple[tuple[str, ...], ...]:
        planned, present, final = self
        staying = final if final and final[0] in present else ()
        return planned, present, final, staying

    def to(self, host: str) -> "Route":
        """The route once the VM has a claim on one more host."""
        return Route((*self.planned, host), self.present, (host,))

    def past(self, host: str) -> "Route":
        """The route once the VM has left a host."""
        if host not in self.planned:
            return self
        rest = self.planned[self.planned.index(host) + 1 :]
        return Route(rest, rest[:1], self.final if rest else ())


NOWHERE = Route()


class _CopyOnWrite(Generic[V]):
    """A dictionary for each term. A copy shares each dictionary until either side writes to it."""

    def __init__(self) -> None:
        self.read: dict[Term, dict[str, V]] = {}
        self._own: set[Term] = set()

    def copy(self) -> "_CopyOnWrite[V]":
        other = _CopyOnWrite[V]()
        other.read, self._own = self.read.copy(), set()
        return other

    def put(self, term: Term, key: str, value: V) -> None:
        """A false value deletes the key."""
        if term not in self._own:
            self.read[term] = dict(self.read.get(term, ()))
            self._own.add(term)
        entries = self.read[term]
        if value:
            entries[key] = value
        else:
            del entries[key]
            if not entries:
                del self.read[term]
                self._own.remove(term)


class AffinityIndex:
    def __init__(self) -> None:
        self.terms: dict[str, tuple[Term, ...]] = {}
        """Each VM's terms."""
        self.routes: dict[str, Route] = {}
        """The route of each VM in `terms`."""
        self.migrating: set[str] = set()
        """The VMs in `terms` that are planned on more than one host."""
        self._members = _CopyOnWrite[bool]()
        self._by_host = [_CopyOnWrite[tuple[str, ...]]() for _ in Layer]
        self._dense: list[dict[Term, Floats]] = [{} for _ in Layer]
        self._dense_rows: Mapping[str, int] = {}
        self._terms_cache = SnapshotCache(self.terms)
        self._routes_cache = SnapshotCache(self.routes)
        self._route_changed: Callable[[str], None] = self._routes_cache.touch

    def copy(self, *, recycled: bool = False) -> "AffinityIndex":
        """An index in which a planner may move VMs, on any thread.

        A `recycled` copy is cheap, but is valid only until the next recycled copy is made.
        """
        other = copy.copy(self)
        if recycled:
            other.terms, other.routes = self._terms_cache.lend(), self._routes_cache.lend()
            other._route_changed = self._routes_cache.overwritten.add
        else:
            other.terms, other.routes = self.terms.copy(), self.routes.copy()
            other._route_changed = lambda vm: None
        other.migrating = self.migrating.copy()
        other._members = self._members.copy()
        other._by_host = [layer.copy() for layer in self._by_host]
        other._dense = [{} for _ in Layer]
        return other

    def members(self, term: Term) -> Mapping[str, bool]:
        """The VMs that have a term, as keys."""
        return self._members.read.get(term, {})

    def has_others(self, term: Term, layer: Layer, vm: str) -> bool:
        """Whether a member of a term, other than `vm`, is on any host."""
        by_host = self._by_host[layer].read.get(term, {})
        return any(member != vm for members in by_host.values() for member in members)

    def has_a_host(self, group: str, *, but: str) -> bool:
        """Whether a member of a group, other than one VM, has a host or is to get one."""
        return self.has_others((GROUP, group), Layer.FINAL, but)

    def others_on(
        self, term: Term, layer: Layer, vm: str, hosts: Iterable[str]
    ) -> Iterator[tuple[str, str]]:
        """The members other than `vm` on some hosts, each with its host."""
        by_host = self._by_host[layer].read.get(term, {})
        return ((other, host) for host in hosts for other in by_host.get(host, ()) if other != vm)

    def has_pairwise_terms(self, vm: str) -> bool:
        """Whether a VM names other VMs or is named by them. Being in groups does not count."""
        for term in self.terms.get(vm, ()):  # noqa: SIM110 - `any` takes twice as long
            if term[0] != GROUP:
                return True
        return False

    def count_others(
        self, term: Term, layer: Layer, vm: str, hosts: Columns, by: str | None = None
    ) -> Floats:
        """For each host, the members other than `vm` on it, or on hosts with its label `by`."""
        by_host, places = self._by_host[layer].read.get(term, {}), hosts.places(by)
        if len(by_host) * _DENSE > len(places):
            column = self._dense_counts(term, layer, hosts)
            counts = np.asarray(np.bincount(places, column, len(places)), np.float64)
        else:
            counts = _count(by_host, hosts, by)
        if vm in self.members(term):
            for host in self.routes[vm].layers[layer]:
                counts[places[hosts.rows[host]]] -= 1
        return counts if by is None else counts[places]

    def add(self, vm: str, term: Term, route: Route) -> None:
        """Give a VM one more term. `route` is used only if the VM is new to the index."""
        if vm in self.members(term):
            return
        if vm not in self.terms:
            self._set_route(vm, route)
        self.terms[vm] = (*self.terms.get(vm, ()), term)
        self._terms_cache.touch(vm)
        self._members.put(term, vm, True)
        self._relocate(vm, (term,), NOWHERE, self.routes[vm])

    def remove(self, vm: str, term: Term) -> None:
        self._relocate(vm, (term,), self.routes[vm], NOWHERE)
        self._members.put(term, vm, False)
        self._terms_cache.touch(vm)
        self.terms[vm] = tuple(other for other in self.terms[vm] if other != term)
        if not self.terms[vm]:
            self._set_route(vm, NOWHERE)
            del self.terms[vm], self.routes[vm]

    def move(self, vm: str, route: Route) -> Route:
        """Give a VM a new route. Returns the old one."""
        old = self.routes[vm]
        if route != old:
            self._set_route(vm, route)
            self._relocate(vm, self.terms[vm], old, route)
        return old

    def _set_route(self, vm: str, route: Route) -> None:
        self.routes[vm] = untrack(route)
        self._route_changed(vm)
        if len(route.planned) > 1:
            self.migrating.add(vm)
        else:
            self.migrating.discard(vm)

    def _relocate(self, vm: str, terms: tuple[Term, ...], old: Route, new: Route) -> None:
        layers = zip(self._by_host, self._dense, old.layers, new.layers, strict=True)
        for by_host, dense, before, after in layers:
            if before == after:
                continue
            for term, host in itertools.product(terms, {*before, *after}):
                members = by_host.read.get(term, {}).get(host, ())
                if vm in members:
                    members = tuple([member for member in members if member != vm])
                members += (vm,) * after.count(host)
                by_host.put(term, host, members)
                if term in dense:
                    if host in self._dense_rows and term in by_host.read:
                        dense[term][self._dense_rows[host]] = len(members)
                    else:
                        del dense[term]

    def _dense_counts(self, term: Term, layer: Layer, hosts: Columns) -> Floats:
        """A column that `_relocate` keeps current, so that a large group is not counted anew."""
        if self._dense_rows is not hosts.rows:
            self._dense, self._dense_rows = [{} for _ in Layer], hosts.rows
        if term not in self._dense[layer]:
            self._dense[layer][term] = _count(self._by_host[layer].read[term], hosts, None)
        return self._dense[layer][term]


def _count(by_host: Mapping[str, tuple[str, ...]], hosts: Columns, by: str | None) -> Floats:
    """The number of VMs in each place, by the place's number."""
    places, rows = hosts.places(by), hosts.rows
    counts = np.zeros(len(places))
    for host, members in by_host.items():
        place = places.item(rows[host])
        counts[place] = counts.item(place) + len(members)  # `item` makes no numpy scalar.
    return counts
