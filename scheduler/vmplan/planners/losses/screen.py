"""A quick N+1 test that looks at no single VM. Only the hosts that fail it need a search.

A host passes if its VMs have no rules, and the other hosts of its cluster could take them even if
each were as large as the largest. In a large cluster with some room, nearly all hosts pass.
"""

import itertools

import numpy as np

from vmplan.cluster.columns import Columns, Floats, Ints, Mask
from vmplan.cluster.placed import PlacedVMs
from vmplan.cluster.rules.ruleset import RULES
from vmplan.planners.snapshot import Snapshot


def fit_at_largest(hosts: Columns, plain: Mask, counts: Ints, largest: Floats) -> Mask:
    """The hosts that pass, among the `plain` ones, whose VMs need nothing but room.

    `counts` has each host's number of VMs, and `largest` the most that one of them needs, by
    `[resource, row]`. Both may be too high.
    """
    names, clusters = hosts.clusters()
    copies = np.where(hosts.schedulable, float(counts.max()), 0)
    for sizes, free in zip(largest, hosts.free_table, strict=False):
        if (sizes := sizes * plain).any():
            most = np.zeros(len(names))
            np.maximum.at(most, clusters, sizes)
            size = most[clusters]
            fitting = np.floor(free.clip(0) / np.maximum(size, 1))
            np.minimum(copies, fitting, out=copies, where=size > 0)
    return np.asarray(plain & (np.bincount(clusters, copies)[clusters] - copies >= counts))


def hosts_to_search(snapshot: Snapshot, placed: PlacedVMs) -> Mask:
    """The hosts that do not pass."""
    hosts, most = snapshot.hosts, dict[str, int]()
    for name, units in itertools.chain.from_iterable(placed.shapes):
        if units > most.get(name, 0):
            most[name] = units
    if not hosts.ids or RULES.always_asked_beyond_basic or most.keys() - set(hosts.resources):
        return ~hosts.only(())
    # A pattern may have come to match a VM since it was placed.
    matched = itertools.filterfalse(placed.special.__contains__, snapshot.affinity.terms)
    special = *placed.special_on, *{snapshot.vms[vm].host or "" for vm in matched}
    misplaced = (
        h for h, name in placed.bound_to_cluster if hosts.hosts[hosts.rows[h]].cluster != name
    )
    plain = ~hosts.only([*special, *misplaced, *(host for _, host in snapshot.inbound)])
    for name in hosts.parts.devices:
        plain &= hosts.free[name] >= hosts.usable[name]
    # No VM is larger than all that its host has in use.
    largest = np.minimum(hosts.tabulate([most]), hosts.usable_table - hosts.free_table)
    return ~fit_at_largest(hosts, plain, hosts.vms, largest)
