"""What has changed between two snapshots, as far as an N+1 search could notice."""

import itertools
from collections.abc import Mapping, Set
from operator import is_not
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Floats, Mask
from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.affinity_index import Route, Term
from vmplan.collector import untrack
from vmplan.planners.losses.rehoming import most_hosts_of_a_vm
from vmplan.planners.losses.roster import as_bits, in_transit
from vmplan.planners.snapshot import Snapshot
from vmplan.planners.survival import room_of

_MOST_CHANGES = 2_000
"""Once this many VMs have changed, tracing their effects would hold up the event loop."""


class Difference(NamedTuple):
    guests: Set[str]
    """The hosts that have other VMs, or a VM with another record or other affinity terms."""
    subjects: Set[str]
    """The groups, patterns and VMs that rules between VMs would now judge otherwise."""
    touched: int
    """As bits, the hosts that have other `guests` or other room."""
    shrunk: int
    """As bits, the hosts that have less of something free."""


class SearchInputs(NamedTuple):
    """The parts of a snapshot that the searches read. Only trials may change it afterwards."""

    rows: Mapping[str, int]
    schedulable: Mask
    most_hosts: int
    usable: Floats
    room: Floats
    vms: Mapping[str, VMRecord]
    in_transit: Set[tuple[str, str]]
    terms: Mapping[str, tuple[Term, ...]]
    routes: Mapping[str, Route]

    @classmethod
    def of(cls, snapshot: Snapshot) -> "SearchInputs":
        hosts, index = snapshot.hosts, snapshot.affinity
        for records in snapshot.vms, index.terms, index.routes:  # They are large, and long kept.
            untrack(records)
        return cls(
            hosts.rows, hosts.schedulable, most_hosts_of_a_vm(index), hosts.usable_table,
            room_of(hosts), snapshot.vms, set(in_transit(snapshot)), index.terms, index.routes,
        )  # fmt: skip

    def since(self, old: "SearchInputs") -> Difference | None:
        """None if any search may be affected, as after a cordon, or if too much has changed."""
        same_hosts = old.rows is self.rows and np.array_equal(old.schedulable, self.schedulable)
        if not same_hosts or old.most_hosts != self.most_hosts:
            return None
        vms = _changed(old.vms, self.vms)
        subjects = _changed(old.terms, self.terms) | _changed(old.routes, self.routes)
        if len(vms := vms | subjects) >= _MOST_CHANGES:
            return None
        hosts = {host for _, host in old.in_transit ^ self.in_transit}
        hosts.update(host for vm, host in self.in_transit if vm in vms)
        for side in old, self:
            hosts.update(record.host or "" for record in filter(None, map(side.vms.get, vms)))
        terms = [side.terms.get(vm, ()) for side in (old, self) for vm in subjects]
        subjects.update(term[1] for term in itertools.chain.from_iterable(terms))
        touched = (old.room != self.room).any(axis=0) | (old.usable != self.usable).any(axis=0)
        touched[[self.rows[host] for host in hosts if host]] = True
        shrunk = np.asarray((self.room < old.room).any(axis=0))
        return Difference(hosts, subjects, as_bits(touched), as_bits(shrunk))


def _changed(old: Mapping[str, object], new: Mapping[str, object]) -> set[str]:
    """The keys that were added or removed, or have another object. It may stop at `_MOST_CHANGES`.

    No Python code runs for each key.
    """
    differing = itertools.compress(new, map(is_not, new.values(), map(old.get, new)))
    found = set(itertools.islice(differing, _MOST_CHANGES))
    if len(found) < _MOST_CHANGES:
        removed = len(old) + len(found) - sum(map(old.__contains__, found)) - len(new)
        gone = itertools.filterfalse(new.__contains__, old)
        found.update(itertools.islice(gone, min(removed, _MOST_CHANGES)))
    return found
